"""Uses a model without training it: `Trainer.validate`, `Trainer.predict` and the `eval` command."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from hvdtrain.checkpoint import copied
from hvdtrain.cluster import rows
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig, resolve
from hvdtrain.data.own import streams
from hvdtrain.data.split import Batch, Collate, Split
from hvdtrain.evaluation.validator import Scores
from hvdtrain.inference import class_order, class_subset
from hvdtrain.models.outputs import as_rows
from hvdtrain.models.state_dicts import load_state
from hvdtrain.models.weights import Origin
from hvdtrain.reporting import classes, mistakes
from hvdtrain.reporting.console import errors, scores, uncertainty
from hvdtrain.reporting.records import METRICS, Records
from hvdtrain.results import ValidationResult
from hvdtrain.run import mistake_maps, summary
from hvdtrain.run.assembly import Components, assemble
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.folder import RunFolder, new_default_folder
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system.device import on_host
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import note, say
from hvdtrain.system.text import some


def assemble_for_scoring(config: TrainConfig, overrides: Overrides, team: Team, notices: Notices) -> Components:
    """Builds the model and opens the data for a command that does not train. All workers must call it together."""
    configs = team.gather(config)
    team.each(lambda: resolve.require_same(configs))
    components = assemble(config, overrides, team, Storage(config.cache_size), notices, training=False)
    if config.flip_tta and not _may_have_learnt_flips(components.origin):
        notices.add(
            "--flip-tta averages each answer with that for the mirror image, but these weights do not record flips in "
            "training. If mirroring changes a label, as it does a digit or a position, leave out --flip-tta."
        )
    return components


def _may_have_learnt_flips(origin: Origin) -> bool:
    """Returns False if the weights' run had --hflip 0, or was of a kind that does not flip unless it is asked to."""
    run = origin.run_settings or origin.settings
    if run.get("hflip") is not None:
        return bool(run["hflip"])
    return not (run.get("small_images") or run.get("regression"))


def share_model(components: Components) -> None:
    """Copies rank 0's weights to the other workers, so that the same model scores every share of the data."""
    team, model = components.team, components.model
    if team.cluster.size > 1:
        state = team.lead(lambda: copied(model.state_dict()))
        team.each(lambda: load_state(model, state))


@contextlib.contextmanager
def loading(components: Components, split: Split, notices: Notices) -> Iterator[None]:
    """Keeps loader processes for the split running while the block lasts."""
    prefetcher, needs_loaders = components.prefetcher, bool(components.config.loader_workers)
    with contextlib.closing(prefetcher):
        components.team.each(lambda: notices.extend(prefetcher.start([split], must=needs_loaders)))
        yield


def _validation_split(components: Components) -> Split:
    if components.data.val is None:
        components.team.fail_together("There is nothing to validate on. Give --val-dir, or val_data in Python.")
    assert components.data.val is not None
    return components.data.val


def validate(components: Components, notices: Notices) -> ValidationResult:
    split = _validation_split(components)
    with loading(components, split, notices):
        return components.validator.validate(split).result


def predict(components: Components, dataset: Any, collate: Collate | None, notices: Notices) -> Any:
    """Returns the model's outputs for all samples of a user's data set, in order, on every worker."""
    team, config, loop = components.team, components.config, components.evaluation
    split = team.each(lambda: streams.of_user(dataset, "The data set to predict", collate, config.seed))
    streams.examine([split], streams.StreamSettings(config.streams, exact=False), team)
    my_outputs: list[Any] = []

    def keep_outputs(batch: Batch, _number: int) -> None:
        outputs = components.task.answers(components.model, batch)
        my_outputs.append(on_host(as_rows(components.task.in_own_units(outputs))))

    with loading(components, split, notices):
        loop.run(loop.my_share(split), keep_outputs)
    batches = loop.in_order(my_outputs, split)
    return team.each(lambda: rows.joined(batches))


def evaluate(config: TrainConfig, team: Team, *, is_among_subset: bool = False) -> None:
    """Runs `hvdtrain eval`: scores --weights, prints the result, and records it in the output folder.

    `is_among_subset` is --class-subset, with which the model chooses only among the classes that the data has.
    """
    notices, cleanup = Notices(), contextlib.ExitStack()
    components = assemble_for_scoring(config, Overrides(), team, notices)
    share_model(components)
    split = _validation_split(components)
    subset = team.each(lambda: class_subset.restrict(components, split, notices)) if is_among_subset else None

    @functools.cache
    def output_folder() -> RunFolder:
        path = config.output or new_default_folder(components.config.arch, team.cluster.group)
        return cleanup.enter_context(contextlib.closing(run_folder(path)))

    def announce() -> None:
        if config.output:  # a folder that cannot be used should not cost a whole pass
            output_folder().begin_scoring(config)
        say("\n".join(summary.data_and_workers(components, team.cluster)))
        if not components.origin.classes:
            notices.add(class_order.assumption(components.data.classes, config.classes))
        if components.origin.run_settings.get("flip_tta") and not components.config.flip_tta:
            notices.add("The run's own scores were made with --flip-tta. Add it to repeat them.")
        notices.show_with(note)

    def report() -> None:
        _print_scores(config, components, scored, subset, notices)
        _record_scores(config, components, _marked(scored, subset), output_folder(), notices)

    with cleanup, loading(components, split, notices):
        team.lead(announce)
        scored = components.validator.validate(split)
        team.lead(report)


def _marked(scored: Scores, subset: int | None) -> Scores:
    """Adds the number of classes of --class-subset to a result, so that its record does not pass for a usual one."""
    if not subset:
        return scored
    return scored._replace(result=dataclasses.replace(scored.result, custom={"class_subset": subset}))


def _print_scores(
    config: TrainConfig, components: Components, scored: Scores, subset: int | None, notices: Notices
) -> None:
    names, confusion = components.data.classes, scored.findings.confusion
    is_order_assumed = not components.origin.classes
    if is_order_assumed and not config.classes:
        class_order.require_plausible(confusion, names)
    say("\n".join([scores(scored.result, names), *uncertainty(scored.result)]))
    if scored.findings.estimates and len(names) > 1:
        for name, result in zip(names, scored.findings.estimates.results, strict=True):
            say(f"  {name}  {errors(result._asdict())}")
    say(f"model_digest  {scored.model_digest}")
    if confusion and is_order_assumed:
        class_order.note_if_near_chance(confusion, names, notices, among=subset)
    if not subset:
        class_subset.suggest(confusion, names, notices)
    worst = classes.worst(confusion, names, 5)
    if worst:
        say("worst classes  " + some([f"{one.name} ({one.correct} of {one.total})" for one in worst], len(worst)))


def _record_scores(
    config: TrainConfig, components: Components, scored: Scores, folder: RunFolder, notices: Notices
) -> None:
    tables = folder.begin_scoring(config)
    with folder.writing():
        event = scored.event(components.origin.step, components.origin.epoch, components.data.classes, command="eval")
        Records(folder.path, tables).validated(event)
        mistake_maps.add_for_scored(components, tables, notices)
    by_class, wrong = (tables.relative_to(folder.path) / name for name in (classes.TABLE, mistakes.TABLE))
    noun = components.task.form.output_noun
    say(f"Recorded in {folder.shown / METRICS}, each {noun} in {by_class}, and the mistakes in {wrong}")
