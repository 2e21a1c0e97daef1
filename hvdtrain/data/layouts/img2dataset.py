"""The files that img2dataset writes by default: 00000/KEY.jpg with KEY.json, and 00000_stats.json beside the folder.

The numbered folders are shards, and no classes. Its tar and Parquet files need no layout of their own.
"""

import re
from collections.abc import Collection

from hvdtrain.data.discovery.layout import Candidate
from hvdtrain.data.discovery.request import Conventions
from hvdtrain.data.formats.vocabulary import split_mentioned

_MOST_SPLITS = 20


def conventions_of(candidate: Candidate) -> Conventions | None:
    """The output may be the folder itself, or each of its splits' folders."""
    splits = [name for name in candidate.folders[:_MOST_SPLITS] if split_mentioned(name)]
    inner = ((candidate.tree / name).list() for name in splits)
    if _is_output(candidate.folders, candidate.files) or any(_is_output(x.folders, x.files) for x in inner):
        return Conventions(labels_in_sidecars=True, ignored=("*_stats.json", "[0-9]*.parquet"))
    return None


recognise = conventions_of


def _is_output(folders: Collection[str], files: Collection[str]) -> bool:
    numbered = [name for name in folders if re.fullmatch(r"\d{5,}", name)]
    reports = {f"{name}{ending}" for name in numbered for ending in ("_stats.json", ".parquet")}
    return not reports.isdisjoint(files)
