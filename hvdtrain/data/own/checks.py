"""Checks before a run that the user's own data sets agree between workers, with each other, and with a resumed run."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from hvdtrain.cluster.team import Team
from hvdtrain.data.own.dataset import UserSplit, wrapped
from hvdtrain.data.own.samples import Sketches, are_alike
from hvdtrain.data.own.seeded import SeededSplit
from hvdtrain.data.split import Split
from hvdtrain.errors import InputError

SampledTargets = dict[str, list[float]]  # by the data set's name


class _Reading(NamedTuple):
    """What one worker sees in a data set: a checksum of its indices and targets, and a few samples, each read twice."""

    selection: int
    first: Sketches
    second: Sketches  # the same samples, read again

    @classmethod
    def of(cls, split: SeededSplit) -> "_Reading":
        return cls(split.selection(), split.sketches(), split.sketches())


def require_same_samples(splits: Iterable[Split | None], team: Team, *, exact: bool) -> SampledTargets:
    """Refuses data sets that differ between the workers. All workers call it together.

    It returns a summary of a few targets, which checkpoints store so that a resume can check them.
    """
    sampled = {}
    for split in (split for split in splits if isinstance(split, SeededSplit)):
        readings = team.gather(team.each(partial(_Reading.of, split)))
        if exact and any(reading.first != reading.second for reading in readings):
            team.fail_together(
                f"--exact needs samples that repeat, but {split.title} gave other values when they were read again. "
                "Draw from the global generators or from one that the data set keeps, not from a new unseeded one."
            )
        inputs_repeat = not any(_fraction_different(x.first.inputs, x.second.inputs) for x in readings)
        targets_repeat = not any(_fraction_different(x.first.targets, x.second.targets) for x in readings)
        ours = readings[0]
        for rank, theirs in enumerate(readings):
            # A few inputs may differ through a rare augmentation that we cannot seed, so only a majority counts.
            has_other_inputs = inputs_repeat and _fraction_different(ours.first.inputs, theirs.first.inputs) > 0.5
            has_other_targets = targets_repeat and _fraction_different(ours.first.targets, theirs.first.targets)
            if has_other_inputs or has_other_targets or ours.selection != theirs.selection:
                team.fail_together(
                    f"Worker {rank} has other samples in {split.title} than worker 0. Give every worker the same, "
                    "whole data set: hvdtrain does the sharding. A random_split needs a generator with a fixed seed."
                )
        if targets_repeat and isinstance(split, UserSplit):
            sampled[split.title] = [number for sample in ours.first.targets for number in sample]
    return sampled


def _fraction_different(first: list[list[float]], second: list[list[float]]) -> float:
    return 1 - sum(map(are_alike, first, second)) / len(first)


def require_same_targets(saved: SampledTargets, present: SampledTargets, folder: object) -> None:
    for name in (saved.keys() & present.keys()) - {"test_data"}:
        if not are_alike(saved[name], present[name]):
            raise InputError(
                f"{folder} holds a run whose {name} had other targets. Give it its own again to resume, or use "
                "another --output. A random_split needs a generator with a fixed seed."
            )


def class_names(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, Iterable) else []


def classes_within(dataset: Any) -> list[list[str]]:
    """Returns a data set's `.classes` in a list, or else those of each data set inside a Subset or ConcatDataset."""
    if names := class_names(dataset):
        return [names]
    return [names for inner in wrapped(dataset) for names in classes_within(inner)]


def require_same_classes(datasets: Mapping[str, Any], listed: Sequence[str] = ()) -> None:
    """Refuses data sets in which the same index stands for different classes.

    `listed` holds the names from --classes.
    """
    named = [(title, names) for title, dataset in datasets.items() for names in classes_within(dataset)]
    if not named:
        return
    first_title, first = named[0]
    if any(name in first and first[index : index + 1] != [name] for index, name in enumerate(listed)):
        named.append(("the classes file", list(listed)))  # it reorders the classes, and does not just rename them
    for title, names in named[1:]:
        for index, (ours, theirs) in enumerate(zip(first, names, strict=False)):
            if ours != theirs:
                raise InputError(
                    f"Class {index} is {ours!r} in {first_title}, but {theirs!r} in {title}, so the targets would mean "
                    "different things. Number the classes alike, and give all data sets the same .classes. "
                    "With folders, TrainConfig(data=...) matches them by name."
                )
