"""Puts together what the loops work with: settings, data, hardware, a model and a loader."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from hvdtrain.cluster.placement import Hardware, claim
from hvdtrain.cluster.team import Team
from hvdtrain.config import resolve as settings
from hvdtrain.config.schema import TrainConfig, flag, is_default
from hvdtrain.data import opening, streams
from hvdtrain.data.classes import for_head, read_class_file
from hvdtrain.data.loading.prefetch import Supply
from hvdtrain.data.split import Data, Split
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.models import catalogue, pretrained, surgery, weights
from hvdtrain.models.modes import evaluating
from hvdtrain.plan import Order
from hvdtrain.run import best as standing
from hvdtrain.run import consistency as snapshots
from hvdtrain.run import defaults as presets
from hvdtrain.step.overrides import Parts
from hvdtrain.step.task import Task

_PATHS = ("data", "train_dir", "val_dir", "test_dir", "train_labels", "val_labels", "classes", "weights")
# Settings that a part of the user's own takes the place of.
_REPLACED = {
    "train_data": ("auto_augment", "random_erase", "train_size", "start_size", "gpu_decode"),
    "loss": ("label_smoothing",),
    "step": ("label_smoothing",),
    "optimizer": ("optimizer", "nesterov", "norm_weight_decay", "bias_weight_decay"),
    "scheduler": ("schedule", "milestones"),
    "model": ("pretrained",),
}
_IMAGENET_CLASSES = 1000


@dataclass
class Job:
    config: TrainConfig
    data: Data
    fingerprints: dict[str, str | None]
    model: nn.Module
    task: Task
    metrics: Mapping[str, Any]
    hardware: Hardware
    supply: Supply
    origin: weights.Origin = field(default_factory=weights.Origin)
    notices: list[str] = field(default_factory=list)

    def start_loaders(self, splits: Iterable[Split | None]) -> None:
        self.notices += self.supply.start(splits, must=bool(self.config.loader_workers))


def assemble(config: TrainConfig, parts: Parts, team: Team, *, training: bool, load_weights: bool) -> Job:
    """All workers call it together. Only rank 0 reads or downloads weights; the caller broadcasts the model."""
    tensors: dict[str, torch.Tensor] = {}
    origin = weights.Origin()
    with team.guard():
        if team.is_leader and load_weights and config.weights:
            tensors, origin = weights.read(config.weights, config.ema)
    origin = team.gather(origin)[0]

    def resolve() -> TrainConfig:
        if config.ema and not config.weights:
            raise InputError("--ema picks the averaged weights of --weights. To keep an average, give --ema-decay.")
        brought = presets.brought(config, parts, origin)
        if parts.scheduler:  # it is the whole schedule, unless a warmup is asked for
            brought = {"warmup_epochs": 0} | brought
        resolved = settings.resolve(config, brought, team.cluster.size, own_rates=parts.optimizer is not None)
        _require_known_metric(resolved, parts)
        return resolved

    config = _with_absolute_paths(team.each(resolve))
    hardware = claim(config, team)
    data = team.each(lambda: _open_data(config, parts, training, None if training else origin.classes))
    if training and config.gpu_decode and not parts.has_data:
        data = team.each(lambda: opening.decoded_on_device(data, hardware.device))
    if parts.has_data:
        streams.examine([data.train, data.val, data.test], config.streams, team)
    fingerprints = team.gather(team.each(data.fingerprints))
    team.each(lambda: snapshots.require_same_data(fingerprints))
    with team.guard():
        model = _model(config, parts, data).to(hardware.device)
        loss = parts.loss.to(hardware.device) if isinstance(parts.loss, nn.Module) else parts.loss
        task = Task(config, loss, parts.step, len(data.classes))
        notices = [*hardware.notices, *data.notices, *_without_effect(config, parts)]
        job = Job(
            config, data, fingerprints[0], model, task, parts.metrics, hardware, Supply(hardware), origin, notices
        )
        _choose_layout(job, is_unknown=parts.model is not None or ":" in config.arch)
    # A worker with an empty stream has nothing to try the model on, and gradients must lie alike on all.
    hardware.channels_last = all(team.gather(hardware.channels_last))
    with team.guard():
        hardware.lay_out_model(model)
        if training:
            job.notices += surgery.prepare(model, config, len(data.classes))
        if team.is_leader and load_weights and config.pretrained and not config.weights and parts.model is None:
            tensors = pretrained.download(config.arch)
        if tensors:
            _load(job, tensors, training=training)
    team.check()
    return job


def _load(job: Job, tensors: dict[str, torch.Tensor], *, training: bool) -> None:
    config, classes, afresh = job.config, len(job.data.classes), []
    if training and config.new_head:
        name, head = surgery.head(job.model, classes)
        afresh = [key for key, _ in head.named_parameters(name)]
    source = f"--weights {config.weights}" if config.weights else f"The pretrained {config.arch}"
    notice = weights.load_into(job.model, tensors, source, classes=classes, training=training, afresh=afresh)
    if notice and not afresh:
        job.notices.append(notice)
    if job.origin.is_average and config.ema is None:
        job.notices.append("The averaged weights scored better, and are used. --no-ema takes the others.")


def _require_known_metric(config: TrainConfig, parts: Parts) -> None:
    known = [*standing.STANDARD_METRICS, *parts.metrics]
    if config.best_metric not in (None, *known):
        hint = did_you_mean(str(config.best_metric), known) or f" There are {', '.join(known)}."
        raise InputError(f"--best-metric {config.best_metric} is not a metric.{hint}")
    standing.criterion(config)


def _without_effect(config: TrainConfig, parts: Parts) -> list[str]:
    return [
        f"{flag(name)} has no effect beside your own {part}."
        for part, names in _REPLACED.items()
        for name in names
        if getattr(parts, part) is not None and not is_default(config, name)
    ]


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that config.yaml and a resume work from any folder."""
    paths = {name: getattr(config, name) for name in _PATHS}
    return config.model_copy(update={n: os.path.abspath(p) for n, p in paths.items() if p and os.path.exists(p)})


def _open_data(config: TrainConfig, parts: Parts, training: bool, known_classes: list[str] | None) -> Data:
    if parts.open_data:
        named = read_class_file(config.classes) if config.classes else known_classes or []
        return parts.open_data(config, for_head(named, config.num_classes or len(named) or _IMAGENET_CLASSES))
    data: Data
    if parts.has_data:
        data = _users_data(config, parts, training, known_classes)
    else:
        data = opening.open_data(config, training=training, known_classes=known_classes)
    return dataclasses.replace(data, classes=for_head(data.classes, config.num_classes))


def _users_data(config: TrainConfig, parts: Parts, training: bool, known_classes: list[str] | None) -> Data:
    if training and parts.train_data is None:
        raise InputError("There is nothing to train on. Pass train_data as well as val_data.")
    datasets = {name: getattr(parts, name) for name in ("train_data", "val_data", "test_data")}
    present = [dataset for dataset in datasets.values() if dataset is not None]
    train, val, test = (
        streams.of_user(dataset, name, parts.collate, config.seed)
        if dataset is not None and (training or name == "val_data")
        else None
        for name, dataset in datasets.items()
    )
    named = next(filter(None, (list(getattr(dataset, "classes", None) or ()) for dataset in present)), known_classes)
    classes = read_class_file(config.classes) if config.classes else list(map(str, named or ()))
    return Data(train, val, classes, type(present[0]).__name__, test=test)


def _model(config: TrainConfig, parts: Parts, data: Data) -> nn.Module:
    if parts.model is not None:
        return parts.model
    if not data.classes:
        raise InputError(
            f"The head of {config.arch} cannot be sized: the data set has no .classes. "
            "Give it that list, set num_classes, or pass model=."
        )
    assert config.image_size
    sizes = filter(None, (config.train_size, config.start_size))
    return catalogue.build(config.arch, len(data.classes), config.image_size, config.seed, sizes)


def _choose_layout(job: Job, *, is_unknown: bool) -> None:
    """channels_last where there are convolutions for oneDNN or for tensor cores, and the model can take it."""
    hardware, asked = job.hardware, job.config.channels_last
    pays = hardware.device.type == "cpu" or hardware.precision != "fp32"
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in job.model.modules())
    is_lazy = any(isinstance(p, nn.parameter.UninitializedParameter) for p in job.model.parameters())
    if is_lazy:
        _try_forward(job)
    hardware.channels_last = pays and has_convolutions if asked is None else asked
    hardware.lay_out_model(job.model)
    if asked is None and hardware.channels_last and is_unknown:
        try:
            _try_forward(job)
        except RuntimeError:  # as a rule, from x.view(len(x), -1)
            hardware.channels_last = False


def _try_forward(job: Job) -> None:
    if split := job.data.train or job.data.val:
        batch = next(job.supply.batches(split, [Order(np.arange(min(2, len(split) or 2)))]))
        with torch.no_grad(), evaluating(job.model):
            if batch.size:
                job.task.try_out(job.model, batch)
