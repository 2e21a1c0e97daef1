"""Uses a model without training it: `Trainer.validate`, `Trainer.predict` and the `eval` command."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from hvdtrain.checkpoint import copied
from hvdtrain.cluster import rows
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig, resolve
from hvdtrain.data.own import streams
from hvdtrain.data.split import Collate, Split
from hvdtrain.errors import InputError
from hvdtrain.inference import class_order
from hvdtrain.models.outputs import as_rows
from hvdtrain.models.weights import load_state
from hvdtrain.reporting import classes, mistakes
from hvdtrain.reporting.console import scores
from hvdtrain.reporting.records import METRICS, Records
from hvdtrain.results import ValidationResult
from hvdtrain.run import summary
from hvdtrain.run.assembly import Job, assemble
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.folder import RunFolder, new_default_folder
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage import remote_tree
from hvdtrain.system.device import on_host
from hvdtrain.system.terminal import note, say


def assemble_for_scoring(config: TrainConfig, overrides: Overrides, team: Team) -> Job:
    remote_tree.begin(config.cache_size)
    configs = team.gather(config)
    team.each(lambda: resolve.require_same(configs))
    return assemble(config, overrides, team, training=False)


def share_model(job: Job) -> None:
    """Every shard is to be scored by rank 0's model."""
    if (team := job.validator.team).cluster.size > 1:
        state = team.lead(lambda: copied(job.model.state_dict()))
        team.each(lambda: load_state(job.model, state))


@contextlib.contextmanager
def loading(job: Job, split: Split) -> Iterator[None]:
    with contextlib.closing(job.prefetcher):
        job.notices += job.validator.team.each(
            lambda: job.prefetcher.start([split], must=bool(job.config.loader_workers))
        )
        yield


def _validation_split(job: Job) -> Split:
    if job.data.val is None:
        raise InputError("There is nothing to validate on. Give --val-dir, or val_data in Python.")
    return job.data.val


def validate(job: Job) -> ValidationResult:
    with loading(job, split := job.validator.team.each(lambda: _validation_split(job))):
        return job.validator.validate(split).result


def predict(job: Job, dataset: Any, collate: Collate | None) -> Any:
    team = job.validator.team
    split = team.each(lambda: streams.of_user(dataset, "The data set to predict", collate, job.config.seed))
    streams.examine([split], streams.StreamSettings(job.config.streams, exact=False), team)
    mine: list[Any] = []
    with loading(job, split):
        job.validator.each_batch(
            split, lambda batch, _: mine.append(on_host(as_rows(job.task.outputs(job.model, batch))))
        )
    batches = rows.in_order(mine, team.cluster)
    return team.each(lambda: rows.joined(batches))


def evaluate(config: TrainConfig, team: Team) -> None:
    """Scores --weights, prints the result and adds it to the folder's metrics."""
    job = assemble_for_scoring(config, Overrides(), team)
    share_model(job)
    split = team.each(lambda: _validation_split(job))
    cleanup = contextlib.ExitStack()

    @functools.cache
    def own_folder() -> RunFolder:
        path = config.output or new_default_folder(job.config.arch, team.cluster.group)
        return cleanup.enter_context(contextlib.closing(run_folder(path)))

    def announce() -> None:
        if config.output:  # a folder that cannot be had should not cost a whole pass
            own_folder().begin_scoring(config)
        say("\n".join(summary.data_and_workers(job, team.cluster)))
        for notice in job.notices + (
            [] if job.origin.classes else [class_order.assumed(job.data.classes, config.classes)]
        ):
            note(notice)

    def record() -> None:
        names, confusion = job.data.classes, scored.findings.confusion
        if not (job.origin.classes or config.classes):
            class_order.require_plausible(confusion, names)
        say(scores(scored.result))
        say(f"model_digest  {scored.model_digest}")
        if confusion and not job.origin.classes and (doubt := class_order.doubt(confusion, names)):
            note(doubt)
        if flawed := classes.worst(confusion, names, 5):
            say("worst classes  " + ", ".join(f"{one.name} ({one.correct} of {one.total})" for one in flawed))
        folder = own_folder()
        tables = folder.begin_scoring(config)
        with folder.writing():
            event = scored.event(job.origin.step, job.origin.epoch, names, command="eval")
            Records(folder.path, tables).validated(event)
        by_class, wrong = (tables.relative_to(folder.path) / name for name in (classes.TABLE, mistakes.TABLE))
        say(f"Recorded in {folder.shown / METRICS}, each class in {by_class}, and the mistakes in {wrong}")

    with cleanup, loading(job, split):
        team.lead(announce)
        scored = job.validator.validate(split)
        team.lead(record)
