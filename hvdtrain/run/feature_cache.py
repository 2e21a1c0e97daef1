"""Computes each image's features once, where --freeze-backbone would compute the same ones in every epoch."""

import dataclasses
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.data.augmentation.transforms import RandomCropAndFlip
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Batch, Split
from hvdtrain.evaluation.loop import EvaluationLoop
from hvdtrain.models import buffers
from hvdtrain.models.modes import evaluating
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run.assembly import Components
from hvdtrain.step.features import FeatureSplit
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.task import Task
from hvdtrain.system import limits, seeding
from hvdtrain.system.device import on_host
from hvdtrain.system.notices import Notices

_SHARE_OF_FREE_MEMORY = 0.25  # while the features are collected, they take twice this
_EXAMPLES = 4
_ROUNDING = 5e-3  # the most by which a GPU's kernels for two batch sizes are taken to differ


class FeatureCache:
    """Holds the features of a run's splits, if the run is of a kind that they leave unchanged.

    The trials of `--lr auto` and the run share one. All workers call `fill` together, and each holds all features.
    """

    def __init__(self, components: Components, overrides: Overrides, notices: Notices, *, has_callbacks: bool) -> None:
        self._components, self._notices = components, notices
        self._is_due = _repeats_its_images(components)
        self._has_users_code = has_callbacks or overrides.loss is not None or overrides.step is not None
        self._cached: list[FeatureSplit] = []

    def of(self, split: Split) -> Split:
        """Returns the split's features if they are held, and otherwise the split itself."""
        return next((cached for cached in self._cached if cached.images is split), split)

    def fill(self, prefetcher: Prefetcher, stop: StopRequests) -> None:
        """Computes the features at the first call, when all workers have the weights, and ends the idle loaders."""
        if self._is_due:
            self._is_due = False
            self._compute(dataclasses.replace(self._components.evaluation, prefetcher=prefetcher), stop)
        if self._cached:
            prefetcher.close()

    def _compute(self, loop: EvaluationLoop, stop: StopRequests) -> None:
        team, splits = loop.team, self._components.data.splits.values()
        obstacle = next(filter(None, team.gather(team.each(self._obstacle))), None)
        if obstacle:
            self._notices.add(f"The backbone's features are not cached: {obstacle}.")
            return
        (head,) = _trained_layers(loop.model)
        assert isinstance(head, nn.Linear)
        self._cached = [_features(split, head, self._components.task, loop, stop) for split in splits]
        self._notices.add(f"The backbone's features are computed once, and take {limits.shown(self._bytes(head))}.")

    def _bytes(self, head: nn.Linear) -> int:
        """Returns the memory that the features take, with the targets at their largest."""
        images = sum(map(len, self._components.data.splits.values()))
        config = self._components.config
        targets = 2 * (head.out_features if config.multi_label or config.regression else 1)
        return 4 * images * (head.in_features + targets)

    def _obstacle(self) -> str | None:
        """Returns why stored features could change this run or would not fit, or None."""
        components, config = self._components, self._components.config
        if config.exact or config.deterministic:
            return "they would round differently, and the run is to repeat to the bit"
        if config.compile or config.teacher or config.flip_tta:
            return "--compile, --teacher and --flip-tta need the images"
        if self._has_users_code or not all(type(split) is ImageSplit for split in components.data.splits.values()):
            return "your callbacks, loss, step or val_transform may need the whole model"
        layers = _trained_layers(components.model)
        if len(layers) != 1 or type(layers[0]) is not nn.Linear:
            return "the head is not one linear layer"
        if self._bytes(layers[0]) > _SHARE_OF_FREE_MEMORY * limits.free_memory() / components.team.cluster.local_size:
            return f"{limits.shown(self._bytes(layers[0]))} for each worker is too much of the free memory"
        return _model_obstacle(components, layers[0])


def _repeats_its_images(components: Components) -> bool:
    """Returns whether a frozen backbone gets the very same pixels more than once, and so without augmentation."""
    config, train = components.config, components.data.train
    if not config.freeze_backbone or type(train) is not ImageSplit or train.distortion or train.sizes:
        return False
    assert config.global_batch_size
    is_one_pass = config.epochs == 1 or (config.max_steps and config.max_steps * config.global_batch_size <= len(train))
    if is_one_pass or config.random_erase or config.mixup_alpha or config.cutmix_alpha:
        return False
    crop = train.transform
    if not isinstance(crop, RandomCropAndFlip) or crop.interpolation == "random":
        return False
    return crop.keeps_shape and crop.min_area == 1 and not crop.hflip and not crop.vflip


def _trained_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if any(p.requires_grad for p in layer.parameters(recurse=False))]


def _head_inputs(model: nn.Module, head: nn.Module, task: Task, images: Tensor) -> Tensor | None:
    """Runs the model, and returns the head's inputs if the model's scores are the head's outputs and nothing else."""
    inputs: list[Tensor] = []
    outputs: list[tuple[Tensor, int]] = []  # each with its count of changes in place
    with (
        head.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments), prepend=True),
        head.register_forward_hook(lambda _, __, output: outputs.append((output, output._version))),
    ):
        scores = task.scores(model(images))
    if len(inputs) != 1 or inputs[0].ndim != 2 or inputs[0].requires_grad:
        return None
    ((output, version),) = outputs
    return inputs[0] if scores is output and output._version == version else None


def _generators(device: torch.device) -> list[Any]:
    _, numpy_key, *numpy_rest = np.random.get_state(legacy=True)
    on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return [torch.get_rng_state().tolist(), on_device, random.getstate(), list(numpy_key), numpy_rest]


def _model_obstacle(components: Components, head: nn.Module) -> str | None:
    """Tries the model on a few images, and says why its scores are not the head's of fixed features, if so."""
    model, task, hardware, train = components.model, components.task, components.hardware, components.data.train
    assert train
    loaded = train.load(BatchRequest(np.arange(min(_EXAMPLES, len(train)))))
    if loaded.size < 2:
        return "too few of the first images are readable to try the model"
    batch = next(components.prefetcher.ready(train, [loaded]))
    before, own_buffers = buffers.Snapshot(model), buffers.OtherBuffers(model)
    hardware.choose_kernels(training=False, is_usual=False)
    with seeding.preserved():
        generators = _generators(hardware.device)
        in_training = _head_inputs(model, head, task, batch.inputs)
        is_random = _generators(hardware.device) != generators
        is_stateful = buffers.OtherBuffers(model).differs_from(own_buffers)
        with evaluating(model):
            in_validation = _head_inputs(model, head, task, batch.inputs[1:])
    before.restore()
    if is_random:
        return "the model draws random numbers in training, as dropout and drop path do"
    if in_training is None or in_validation is None:
        return "the model's scores are not simply its last layer's"
    if is_stateful or (in_training[1:] - in_validation).norm() > _ROUNDING * in_validation.norm():
        return "they depend on the model's mode or state, or on the other images of a batch"
    return None


def _features(split: Split, head: nn.Linear, task: Task, loop: EvaluationLoop, stop: StopRequests) -> FeatureSplit:
    """Has each worker run the model on its share of the split, and gives all workers all the features."""
    mine: list[tuple[Tensor, Tensor, dict[int, str]]] = []

    def keep(batch: Batch, _number: int) -> None:
        features = torch.empty(0, head.in_features)
        if batch.size:
            inputs = _head_inputs(loop.model, head, task, batch.inputs)
            assert inputs is not None
            features = inputs[: batch.size].clone()  # they may be a view of all the tokens of a transformer
        skipped = dict(zip(batch.gaps, batch.skipped, strict=True))
        mine.append((on_host(features), on_host(batch.targets[: batch.size]), skipped))

    loop.run(loop.my_share(split), keep, stop)
    batches = loop.in_order(mine, split)
    unreadable = {
        number * loop.batch_size + place: problem
        for number, (_, _, skipped) in enumerate(batches)
        for place, problem in skipped.items()
    }
    features, labels = (_with_gaps([batch[column] for batch in batches], unreadable, len(split)) for column in (0, 1))
    return FeatureSplit(images=split, head=head, features=features, labels=labels, unreadable=unreadable)


def _with_gaps(parts: list[Tensor], gaps: dict[int, str], size: int) -> Tensor:
    """Joins the batches' rows, with a row of zeros at each of the `gaps`."""
    whole = parts[0].new_zeros(size, *parts[0].shape[1:])
    rows = torch.from_numpy(np.delete(np.arange(size), list(gaps)))
    for own_rows, values in zip(rows.split([len(part) for part in parts]), parts, strict=True):
        whole[own_rows] = values.to(whole.dtype)
    return whole
