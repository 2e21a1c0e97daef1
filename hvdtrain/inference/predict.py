"""`hvdtrain predict`: a row for each image of a folder, in the folder's order, written as the work goes on.

The images are cut into stretches, which the workers take in turn. So each holds one stretch's results at most.
"""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.config.inputs import input_paths
from hvdtrain.data.augmentation.transforms import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.split import Batch, Data
from hvdtrain.data.targets.base import Answer
from hvdtrain.data.unlabelled import Unlabelled
from hvdtrain.inference import embeddings, evaluate
from hvdtrain.inference.answers import answers
from hvdtrain.models import buffers
from hvdtrain.models.modes import evaluating
from hvdtrain.models.outputs import logits
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run import summary
from hvdtrain.run.assembly import Job
from hvdtrain.step.overrides import Overrides
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.outputs import Output, beginning
from hvdtrain.system.terminal import note, say

_LONGEST_STRETCH = 2048  # images
_COLUMNS = re.compile(r"file(,labels)?,class,confidence(,class_\d+,confidence_\d+)*,error")

Row = dict[str, Any]


class Outputs(NamedTuple):
    table: Path
    top_k: int
    embeddings: Path | None = None


def predict(config: TrainConfig, images: str, outputs: Outputs, team: Team) -> None:
    inputs = [images, *input_paths(config)]
    team.lead(partial(_table_output(outputs.table).require_free, inputs))
    if outputs.embeddings:
        team.lead(partial(embeddings.output(outputs.embeddings).require_free, [*inputs, outputs.table]))

    def opened(of_model: Preprocessing, classes: list[str], known: Known) -> Data:
        split = Unlabelled(images, of_model, known)
        return Data(
            None, split, classes, images, notices=split.notices, passed_over=split.passed_over, is_numbered=True
        )

    job = evaluate.assemble_for_scoring(config, Overrides(open_data=opened), team)
    evaluate.share_model(job)
    split = job.data.val
    assert isinstance(split, Unlabelled)
    team.lead(
        lambda: say("\n".join(summary.data_and_workers(job, team.cluster)).replace(" validation images", " images", 1))
    )
    unreadable = 0
    with contextlib.ExitStack() as cleanup, evaluate.loading(job, split):
        write = team.each(lambda: cleanup.enter_context(_writing(outputs)) if team.is_leader else None)
        for rows, features in _stretches(job, split, outputs, team):
            unreadable += sum(bool(row["error"]) for row in rows)
            with team.guard():
                if write:
                    write(rows, features)
        team.check()
        team.each(cleanup.close)
    if team.is_leader:
        for notice in job.notices:
            note(notice)
        if unreadable:
            note(f"{summary.count(unreadable, 'image')} could not be read. The error column says why.")
        say(f"Wrote {summary.count(len(split), 'row')} to {outputs.table}")
        if outputs.embeddings:
            say(f"Wrote {summary.count(len(split) - unreadable, 'embedding')} to {outputs.embeddings}")


def _stretches(job: Job, split: Unlabelled, outputs: Outputs, team: Team) -> Iterator[tuple[list[Row], Tensor]]:
    """All workers', in order. Batches are cut alike for any number of workers."""
    cluster, size, classes = team.cluster, job.validator.batch_size, job.data.classes
    batches, top_k = range(-(-len(split) // size)), min(outputs.top_k, len(classes))
    length = max(1, min(_LONGEST_STRETCH // size, -(-len(batches) // cluster.size)))
    starts = range(0, len(batches), length)
    mine = [batches[start : start + length] for start in starts[cluster.rank :: cluster.size]]
    requests = (BatchRequest(np.arange(n * size, min((n + 1) * size, len(split)))) for n in itertools.chain(*mine))
    loaded, own_buffers = job.prefetcher.batches(split, requests), buffers.Own(job.model, with_attributes=True)

    def answered(number: int, batch: Batch) -> tuple[list[Row], Tensor]:
        found: list[Answer] = []
        if batch.size:
            job.hardware.seed(randomness.derive("validation", number))
            with job.hardware.computing(training=False, is_usual=batch.size == size):
                scores = logits(job.model(batch.inputs), len(classes))
            own_buffers.restore()
            found = answers(job.task.form, scores, len(classes), top_k)
        readable = iter(found)
        rows = [
            _row(split.name(index), None if problem else next(readable), top_k, job) | {"error": problem}
            for index, problem in zip(*batch.targets, strict=True)
        ]
        return rows, features.pop().cpu() if features else torch.empty(0)

    def stretch(numbers: range) -> tuple[list[Row], Tensor]:
        done = [answered(number, next(loaded)) for number in numbers]
        return [row for rows, _ in done for row in rows], torch.cat([x for _, x in done] or [torch.empty(0)])

    with contextlib.ExitStack() as cleanup, torch.no_grad(), evaluating(job.model):
        catching: Any = embeddings.caught(job.model, len(classes)) if outputs.embeddings else contextlib.nullcontext([])
        features: list[Tensor] = team.each(lambda: cleanup.enter_context(catching))
        for turn, first in enumerate(range(0, len(starts), cluster.size)):
            own = team.each(partial(stretch, mine[turn] if turn < len(mine) else range(0)))
            for root in range(min(cluster.size, len(starts) - first)):
                text, values = cluster.broadcast((json.dumps(own[0]), own[1]), root)
                yield json.loads(text), values


def _row(name: str, answer: Answer | None, top_k: int, job: Job) -> Row:
    return {"file": name} | job.task.form.answer_columns(answer, job.data.classes, top_k)


def _table_output(path: Path) -> Output:
    return Output(path, "--output", "a table of predictions", _has_our_columns, is_often_edited=True)


def _has_our_columns(path: Path) -> bool:
    """A spreadsheet drops the quotes around the titles, so a table that was corrected in one is not taken for ours."""
    line = beginning(path).removeprefix(codecs.BOM_UTF8).partition(b"\n")[0]
    titles = json.loads(line if line.startswith(b"{") else b"[%b]" % line)
    return bool(_COLUMNS.fullmatch(",".join(titles)))


@contextlib.contextmanager
def _writing(outputs: Outputs) -> Iterator[Callable[[list[Row], Tensor], None]]:
    """The files appear when they are whole."""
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
                if not is_csv:
                    table.write("".join(json.dumps(row) + "\n" for row in rows).encode())
                for cells in [rows[0].keys()] * (not has_header) + [row.values() for row in rows] if is_csv else ():
                    table(["|".join(cell) if isinstance(cell, list) else cell for cell in cells])
                has_header = True
                if add_features and len(features):
                    add_features([row["file"] for row in rows if not row["error"]], features.numpy())

        yield write
