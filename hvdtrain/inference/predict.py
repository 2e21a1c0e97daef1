"""Runs `hvdtrain predict`: a row for each image of a folder, in the folder's order, written as the work goes on.

The images are cut into chunks, which the workers take in turn. So none holds more than one chunk's results.
"""

import base64
import codecs
import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.config.inputs import input_paths
from hvdtrain.data import unlabelled
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.formats import shard_index
from hvdtrain.data.split import Batch, Data
from hvdtrain.data.targets.base import Answer
from hvdtrain.data.unlabelled import Unlabelled
from hvdtrain.errors import InputError
from hvdtrain.evaluation.explaining import Explainer
from hvdtrain.evaluation.loop import NumberedBatch
from hvdtrain.inference import embeddings, evaluate, heatmaps
from hvdtrain.models.modes import evaluating
from hvdtrain.models.outputs import logits
from hvdtrain.reporting.outcomes import FLIP_TTA_MARK
from hvdtrain.run import summary
from hvdtrain.run.assembly import Components
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.notices import Notices
from hvdtrain.system.outputs import Output, beginning
from hvdtrain.system.terminal import note, say

_LARGEST_CHUNK = 2048  # images
_LARGEST_CHUNK_WITH_MAPS = 128
_COLUMNS = re.compile(r"(?s)file((,labels)?,class,confidence(,class_\d+,confidence_\d+)*|,predicted_.*),error")

Row = dict[str, Any]
_MAP = "heat map"  # under this key a row carries its picture to rank 0, in base64


class Outputs(NamedTuple):
    table: Path
    top_k: int
    embeddings: Path | None = None
    heatmaps: Path | None = None


def predict(config: TrainConfig, images: str, outputs: Outputs, team: Team) -> None:
    if outputs.heatmaps and config.flip_tta:
        team.fail_together(
            "--heatmaps explains the answer for an image as it is, so it rules out --flip-tta. Leave one out."
        )
    inputs = [images, *input_paths(config)]
    team.lead(partial(_table_output(outputs.table).require_free, inputs))
    if outputs.embeddings:
        team.lead(partial(embeddings.output(outputs.embeddings).require_free, [*inputs, outputs.table]))

    storage = Storage(config.cache_size)
    shard_index.share(team, lambda: unlabelled.shard_scans(storage.existing(images, "The path")))

    def opened(of_model: Preprocessing, classes: list[str], known: Known) -> Data:
        split = Unlabelled(storage.existing(images, "The path"), storage, of_model, known)
        return Data(
            None,
            split,
            classes,
            images,
            notices=split.notices,
            passed_over=split.passed_over,
            preprocessing=split.preprocessing,
            is_numbered=True,
        )

    notices = Notices()
    components = evaluate.assemble_for_scoring(config, Overrides(open_data=opened), team, notices)
    if outputs.top_k > 1 and components.config.regression:
        team.fail_together("--top-k ranks classes, and these weights answer with numbers. Leave it out.")
    evaluate.share_model(components)
    split = components.data.val
    assert isinstance(split, Unlabelled)
    maps = team.each(lambda: _map_folder(outputs, images, split) if team.is_leader else None)
    team.lead(lambda: say("\n".join(summary.data_and_workers(components, team.cluster, names_splits=False))))
    unreadable = 0
    with contextlib.ExitStack() as cleanup, evaluate.loading(components, split, notices):
        write = team.each(lambda: cleanup.enter_context(_writing(outputs)) if team.is_leader else None)
        for rows, features in _chunks(components, split, outputs):
            unreadable += sum(bool(row["error"]) for row in rows)
            with team.guard():
                if maps:
                    for row in rows:
                        maps.add(row["file"], base64.b64decode(row.pop(_MAP, "")))
                if write:
                    write(rows, features)
        team.check()
        team.each(cleanup.close)
    if unreadable:
        notices.add(f"{summary.count(unreadable, 'image')} could not be read. The error column says why.")
    if team.is_leader:
        notices.show_with(note)
        with_tta = f" {FLIP_TTA_MARK}" if config.flip_tta else ""
        say(f"Wrote {summary.count(len(split), 'row')} to {outputs.table}{with_tta}")
        if outputs.embeddings:
            say(f"Wrote {summary.count(len(split) - unreadable, 'embedding')} to {outputs.embeddings}")
        if outputs.heatmaps:
            say(f"Wrote {summary.count(len(split) - unreadable, 'heat map')} to {outputs.heatmaps}")


def _map_folder(outputs: Outputs, images: str, split: Unlabelled) -> heatmaps.MapFolder | None:
    if not outputs.heatmaps:
        return None
    if any(path and files.is_same(path, outputs.heatmaps) for path in (outputs.table, outputs.embeddings)):
        raise InputError(f"--heatmaps {outputs.heatmaps} is the name of another output. Name a folder for the maps.")
    folder = heatmaps.MapFolder(outputs.heatmaps, images)
    folder.require_free(map(split.name, range(len(split))))
    return folder


def _chunks(components: Components, split: Unlabelled, outputs: Outputs) -> Iterator[tuple[list[Row], Tensor]]:
    """Yields the table's rows and the embeddings for one chunk of images after another, in the folder's order."""
    team, cluster, loop = components.team, components.team.cluster, components.evaluation
    numbers = range(loop.batch_count(split))
    largest = _LARGEST_CHUNK_WITH_MAPS if outputs.heatmaps else _LARGEST_CHUNK
    length = max(1, min(largest // loop.batch_size, math.ceil(len(numbers) / cluster.size)))
    chunks = [numbers[start : start + length] for start in range(0, len(numbers), length)]
    # One request for all of this worker's chunks, so that the loaders read ahead from each into the next.
    my_batches = loop.load(split, [number for chunk in chunks[cluster.rank :: cluster.size] for number in chunk])

    with contextlib.ExitStack() as cleanup, evaluating(components.model):
        last_features: list[Tensor] = []
        if outputs.embeddings:
            capturing = embeddings.capturing(components.model, len(components.data.classes))
            last_features = team.each(lambda: cleanup.enter_context(capturing))
        for first in range(0, len(chunks), cluster.size):
            in_this_round = chunks[first : first + cluster.size]
            batch_count = len(in_this_round[cluster.rank]) if cluster.rank < len(in_this_round) else 0
            batches = itertools.islice(my_batches, batch_count)
            rows, features = _predict_chunk(components, split, batches, outputs, last_features)
            for root in range(len(in_this_round)):
                text, their_features = cluster.broadcast((json.dumps(rows), features), root)
                yield json.loads(text), their_features


def _predict_chunk(
    components: Components,
    split: Unlabelled,
    batches: Iterable[NumberedBatch],
    wanted: Outputs,
    last_features: list[Tensor],
) -> tuple[list[Row], Tensor]:
    """Returns a table row for each image in the batches, and the embeddings of those that could be read."""
    classes, form = components.data.classes, components.task.form
    top_k = min(wanted.top_k, len(classes))
    explainer = Explainer(components.model, form, len(classes), split.images)
    rows: list[Row] = []
    features: list[Tensor] = []

    def predict_batch(batch: Batch, _number: int) -> None:
        found: list[Answer] = []
        if batch.size:
            outputs = components.task.in_own_units(components.task.answers(components.model, batch))
            found = form.answers(logits(outputs, len(classes)), len(classes), top_k)
        of_readable, first = iter(found), len(rows)
        for index, problem in zip(*batch.targets, strict=True):
            columns = form.answer_columns(None if problem else next(of_readable), classes, top_k)
            rows.append({"file": split.name(index), **columns, "error": problem})
        if last_features:
            features.append(last_features.pop().cpu())
        if wanted.heatmaps:
            readable = [row for row in rows[first:] if not row["error"]]
            for row, image in zip(readable, batch.inputs, strict=True):
                heartbeat.beat()
                row[_MAP] = base64.b64encode(heatmaps.encoded(explainer.picture(image))).decode()
            last_features.clear()  # which the passes for the maps have filled again

    components.evaluation.run(batches, predict_batch)
    return rows, torch.cat(features) if features else torch.empty(0)


def _table_output(path: Path) -> Output:
    return Output(path, "--output", "a table of predictions", _has_our_columns, is_often_edited=True)


def _has_our_columns(path: Path) -> bool:
    """Tells whether a file is an untouched table of predictions. A spreadsheet drops the quotes around our titles."""
    line = beginning(path).removeprefix(codecs.BOM_UTF8).partition(b"\n")[0]
    titles = json.loads(line if line.startswith(b"{") else b"[%b]" % line)
    return bool(_COLUMNS.fullmatch(",".join(titles)))


@contextlib.contextmanager
def _writing(outputs: Outputs) -> Iterator[Callable[[list[Row], Tensor], None]]:
    """Yields a function that adds rows and embeddings to the output files, which appear only once they are whole."""
    is_csv, has_header = outputs.table.suffix.lower() == ".csv", False
    with files.writing(outputs.table), contextlib.ExitStack() as cleanup:
        output = _table_output(outputs.table)
        table: Any = cleanup.enter_context(
            writing_csv(output.target.parent, output.writing) if is_csv else output.writing()
        )
        add_features = cleanup.enter_context(embeddings.writing(outputs.embeddings)) if outputs.embeddings else None

        @heartbeat.doing("working", "writing the predictions")
        def write(rows: list[Row], features: Tensor) -> None:
            nonlocal has_header
            with files.writing(outputs.table):
                if is_csv:
                    if not has_header:
                        table(list(rows[0]))
                        has_header = True
                    for row in rows:
                        table(["|".join(cell) if isinstance(cell, list) else cell for cell in row.values()])
                else:
                    table.write("".join(json.dumps(row) + "\n" for row in rows).encode())
                if add_features and len(features):
                    add_features([row["file"] for row in rows if not row["error"]], features.numpy())

        yield write
