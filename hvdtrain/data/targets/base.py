"""The interface that each form of target implements, so that other code need not ask which form a run has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.targets.findings import Findings
from hvdtrain.errors import InputError

Integers = NDArray[np.int64]
ParsedLabels = Mapping[str, Sequence[str]]  # for each label as it is written, the class names in it


class LossSettings(NamedTuple):
    loss: str
    label_smoothing: float
    bce_target_thresh: float | None
    bce_sum: bool


class LossWeights(NamedTuple):
    """The weights that --class-weights gives to the training loss in one step."""

    of_classes: Tensor | None = None
    batch_mean: float = 1.0  # the mean weight of the samples in the step's global batch


class Answer(NamedTuple):
    """What a model predicts for one image: class indices, or numbers."""

    top: list[int]  # the likeliest first
    confidences: list[float]  # of the classes in `top`
    present: list[int]  # the classes that the model says the image shows
    values: Sequence[float] = ()  # with --regression, in the targets' own units


class Baseline(NamedTuple):
    """A validation score beside the score that guessing would get. A perfect score is 1."""

    name: str
    value: float
    chance: float
    least_gain: float = 0.0  # over chance, for a score that is no share of the images
    number_format: str = ".1%"


class Scorer(Protocol):
    """Collects a worker's predictions during one validation, and then works out the metrics of all workers."""

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        """Records the class scores or the answers for one batch, and its targets, without waiting for the GPU."""

    def finish(self, team: Team) -> Findings:
        """Combines what the workers have recorded into metrics. All workers must call it together."""


class Targets(ABC):
    """Everything that depends on what a model predicts: the encoding of labels, the loss, the metrics and the answers.

    Each form of target is one subclass. An instance holds the targets of one split of images, and knows each distinct
    target by an integer, its code. The class methods need no split, so they serve a user's own data set too.
    """

    has_one_class: ClassVar[bool]  # whether each sample belongs to exactly one class
    settings: ClassVar[Mapping[str, Any]]  # that select this form, and that a pack stores
    metrics: ClassVar[tuple[str, ...]]  # besides the loss. By default the first picks the best model
    metric_for_uneven_classes: ClassVar[str | None]  # if the default one would mislead there
    problem_type: ClassVar[str]  # the name of this form in transformers
    output_noun: ClassVar[str]  # what each of the model's outputs stands for

    code_of_label: Integers  # for each of the `label_names` of the split's source

    # Using the targets of a split. `codes` has one entry for each sample.

    @abstractmethod
    def batch(self, codes: Sequence[int]) -> Tensor:
        """Turns the codes of a batch's samples into the tensor that the loss takes."""

    @abstractmethod
    def values_of(self, code: int) -> list[Any]:
        """Lists the class indices, or the numbers, of the target that has this code."""

    @classmethod
    @abstractmethod
    def spelt(cls, values: Sequence[Any], classes: Sequence[str]) -> list[str]:
        """Writes what `values_of` has returned as a label file would: as class names, or as numbers."""

    @abstractmethod
    def class_counts(self, codes: Integers, classes: int) -> Integers:
        """Counts how many samples each class has."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Returns bytes that change when a label is mapped to other classes, so that a resume can notice."""

    @abstractmethod
    def notices(self, read_codes: Callable[[], Integers], classes: Sequence[str], *, training: bool) -> list[str]:
        """Warns of targets in a training or validation split that may surprise the user.

        The samples' codes are read only on demand, since with streamed shards that means reading all of them.
        """

    # Training.

    @classmethod
    @abstractmethod
    def training_loss(cls, scores: Tensor, targets: Tensor, settings: LossSettings, weights: LossWeights) -> Tensor:
        """Computes the mean training loss of a micro-batch, with label smoothing and class weights."""

    @classmethod
    @abstractmethod
    def validation_loss(cls, scores: Tensor, targets: Tensor) -> Tensor:
        """Computes a batch's mean loss without smoothing or weights, so that any two runs can be compared."""

    # Scoring and predicting.

    @classmethod
    @abstractmethod
    def scorer(cls, classes: Sequence[str]) -> Scorer:
        """Creates the object that judges the answers during one validation. `classes` names the model's outputs."""

    @classmethod
    @abstractmethod
    def baseline(
        cls, metrics: Mapping[str, float], counts: Integers | None, samples: int, classes: int
    ) -> Baseline | None:
        """Compares a validation's metrics with guessing. `counts` has its samples by class, if that is known."""

    @classmethod
    def best_mode(cls, metric: str) -> str | None:
        """Says whether the "min" or the "max" of one of this form's metrics is best, or returns None for any other."""
        return "max" if metric in cls.metrics else None

    @classmethod
    @abstractmethod
    def answers(cls, scores: Tensor, classes: int, top_k: int) -> list[Answer]:
        """Returns the answer for each image of a batch, and refuses scores that give none."""

    @classmethod
    @abstractmethod
    def answer_columns(cls, answer: Answer | None, classes: Sequence[str], top_k: int) -> dict[str, Any]:
        """Puts an answer into words, as the columns of `hvdtrain predict`. An unreadable image has no answer."""


class ClassTargets(Targets):
    """What the forms of classification add: labels that are class names, balancing, and probabilities."""

    output_noun = "class"

    # Reading labels.

    @classmethod
    @abstractmethod
    def parse(cls, labels: Sequence[str], where: str, classes: Sequence[str], *, training: bool) -> ParsedLabels:
        """Finds the class names in each of a data set's distinct labels, and refuses labels of another form."""

    @classmethod
    @abstractmethod
    def class_names(cls, labels: Sequence[str], parsed: ParsedLabels) -> list[str]:
        """Lists the class names that occur in the labels of one split."""

    @classmethod
    @abstractmethod
    def encode(cls, labels: Sequence[str], parsed: ParsedLabels, class_indices: Integers, classes: int) -> Self:
        """Builds the targets of a split from its labels, given the index of each name that `class_names` lists."""

    @classmethod
    def spelt(cls, values: Sequence[Any], classes: Sequence[str]) -> list[str]:
        return [classes[index] for index in values]

    # Balancing.

    @abstractmethod
    def strata(self, codes: Integers) -> Integers:
        """Gives each sample the one class under which `--sampling balanced` draws it."""

    @classmethod
    @abstractmethod
    def balanced_weights(cls, counts: Integers, samples: int) -> NDArray[np.float64]:
        """Works out the weight of each class for `--class-weights balanced`, from the samples that it has."""

    @classmethod
    @abstractmethod
    def sample_weights(cls, class_weights: Sequence[float], codes: Integers) -> NDArray[np.float64] | None:
        """Returns the weight of each training sample, or None if the loss is not divided by the samples' weights."""

    # Predicting.

    @classmethod
    @abstractmethod
    def doubts(cls, scores: Tensor, targets: Tensor, mixed_in: Tensor) -> tuple[Tensor, Tensor]:
        """Returns by how many logits each sample's scores contradict its target, and the class that does so most.

        The first leaves out classes that only the target `mixed_in` has, since that image was blended with this one.
        """

    @classmethod
    @abstractmethod
    def corrected(cls, classes: list[int], rival: int) -> list[int]:
        """Returns a target's classes as they would be if the class that `doubts` has named were right."""

    @classmethod
    @abstractmethod
    def probabilities(cls, scores: Tensor) -> Tensor:
        """Turns a batch's logits into a probability for each class."""

    @classmethod
    @abstractmethod
    def present_classes(cls, scores: Tensor, top: Tensor) -> Sequence[Tensor]:
        """Decides which classes each image of a batch shows. `top` has its likeliest classes, in order."""

    @classmethod
    def answers(cls, scores: Tensor, classes: int, top_k: int) -> list[Answer]:
        """Returns the `top_k` likeliest classes for each image, and refuses scores that fit no class list."""
        scores = scores.float().cpu()
        top = scores.topk(min(top_k, scores.shape[1])).indices
        confidences = cls.probabilities(scores).gather(1, top)
        present = cls.present_classes(scores, top)
        if confidences.isnan().any():
            raise InputError(
                "The model's scores are not numbers. Its training has diverged, or its precision is too low. "
                "Use an earlier checkpoint, or fp32."
            )
        if top.shape[1] < top_k or any((indices >= classes).any() for indices in (top, *present)):
            raise InputError(
                f"The model has {scores.shape[1]:,} outputs, and not one for each of {classes:,} classes. "
                "List them all with --classes FILE, or give --num-classes."
            )
        return [Answer(*(part.tolist() for part in image)) for image in zip(top, confidences, present, strict=True)]

    @classmethod
    def answer_columns(cls, answer: Answer | None, classes: Sequence[str], top_k: int) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for place in range(top_k):
            suffix = f"_{place + 1}" if place else ""
            columns[f"class{suffix}"] = classes[answer.top[place]] if answer else None
            columns[f"confidence{suffix}"] = round(answer.confidences[place], 6) if answer else None
        return columns


def binary_cross_entropy(
    scores: Tensor,
    targets: Tensor,
    settings: LossSettings,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Computes binary cross-entropy from logits, following --bce-target-thresh and --bce-sum as timm does."""
    if settings.bce_target_thresh is not None:
        targets = (targets > settings.bce_target_thresh).float()
    mean = F.binary_cross_entropy_with_logits(scores.float(), targets, weight, pos_weight=pos_weight)
    return mean * scores.shape[1] if settings.bce_sum else mean
