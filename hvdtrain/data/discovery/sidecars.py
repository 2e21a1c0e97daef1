"""Reads the .json or .cls file that lies beside each image, for its label and its group."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from hvdtrain.data.formats import sample_labels
from hvdtrain.data.formats.changes import READERS
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.sample_labels import Fields, SampleLabel
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat
from hvdtrain.system.text import extension

_SAMPLED = 100
_THREADS_AT_AN_ADDRESS = 32


class Sidecars:
    def __init__(self, listing: Listing, fields: Fields) -> None:
        self._listing, self._fields = listing, fields
        self._paths: dict[int, str] = {}  # by the image's row
        start = 0
        for folder, images in listing.by_folder.items():
            if own := listing.sidecars.get(folder):
                self._paths |= {row: folder + own[name] for row, name in enumerate(images, start) if name in own}
            start += len(images)

    @property
    def are_beside_most_images(self) -> bool:
        return 2 * len(self._paths) >= len(self._listing.names)

    @property
    def example(self) -> str:
        return str(self._listing.root / next(iter(self._paths.values())))

    @cached_property
    def _sample(self) -> list[SampleLabel]:
        paths = list(self._paths.values())
        return self._read(paths[:: 1 + len(paths) // _SAMPLED], self._fields)

    @property
    def has_labels(self) -> bool:
        """Whether a sample of the files has labels under the key `label`, or under that of --label-column."""
        return any(sample.label for sample in self._sample)

    @property
    def other_label_key(self) -> str | None:
        """A key such as `class` that may hold the labels, in files that lack the one that was looked for."""
        return next((sample.other_key for sample in self._sample if sample.other_key), None)

    @property
    def number_key(self) -> str | None:
        """A key that holds numbers, in files that lack the one that --regression has looked for."""
        return next((sample.number_key for sample in self._sample if sample.number_key), None)

    @cached_property
    def _all(self) -> list[SampleLabel]:
        return self._read_all(self._fields)

    def labels(self, key: str | None = None) -> list[str | None]:
        """Returns each image's label, from the usual key or from `key`. A -1 in a .cls file is no label."""
        labels: list[str | None] = [None] * len(self._listing.names)
        samples = self._read_all(Fields(key)) if key else self._all
        for (row, path), sample in zip(self._paths.items(), samples, strict=True):
            if not (sample.label == sample_labels.WITHHELD and path.endswith(".cls")):
                labels[row] = sample.label
        return labels

    def groups(self) -> dict[str, dict[int, str]]:
        """Returns the images' groups, by the key that holds them."""
        groups: dict[str, dict[int, str]] = {}
        if any(sample.groups for sample in self._sample):
            for row, sample in zip(self._paths, self._all, strict=True):
                for key, value in (sample.groups or {}).items():
                    groups.setdefault(key, {})[row] = value
        return groups

    def _read_all(self, fields: Fields) -> list[SampleLabel]:
        for folder in self._listing.sidecars:
            self._listing.watched.add_sidecars(self._listing.root / folder)
        return self._read(list(self._paths.values()), fields)

    @heartbeat.doing("working", "reading the files beside the images")
    def _read(self, paths: list[str], fields: Fields) -> list[SampleLabel]:
        root = self._listing.root

        def read(path: str) -> SampleLabel:
            heartbeat.beat()
            try:
                with (root / path).open() as file:
                    content = file.read(sample_labels.MOST_BYTES)
            except OSError as error:
                raise InputError(f"{root / path} cannot be read: {error.strerror}.") from None
            return sample_labels.read(content, extension(path), fields)

        with ThreadPoolExecutor(READERS if root.disk_path else _THREADS_AT_AN_ADDRESS, "index") as pool:
            batches = (paths[start : start + 4096] for start in range(0, len(paths), 4096))
            return [sample for batch in batches for sample in pool.map(read, batch)]
