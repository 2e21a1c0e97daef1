"""Puts together what the loops work with: settings, data, hardware, a model and a validator."""

import os
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.placement import HardwareSettings, claim
from hvdtrain.cluster.team import Team
from hvdtrain.config import resolve
from hvdtrain.config.schema import TrainConfig, about, given, part, without_effect
from hvdtrain.data import opening, shuffling
from hvdtrain.data.classes import Known, order
from hvdtrain.data.formats import shard_index
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own import checks, streams
from hvdtrain.data.own.checks import SampledTargets
from hvdtrain.data.split import Batch, Data
from hvdtrain.data.targets.base import LossSettings
from hvdtrain.data.targets.forms import target_form
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.evaluation.validator import Validator
from hvdtrain.models import catalogue, factory, heads, modes, pretrained, surgery, weights
from hvdtrain.models.modes import Modes
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run import balancing, best, consistency, defaults, epoch_files, fitting, memory_format, origins, teacher
from hvdtrain.run.data import open_data
from hvdtrain.step import mixing
from hvdtrain.step.losses import Losses
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.task import Task
from hvdtrain.storage.patterns import is_pattern
from hvdtrain.system.address import is_address
from hvdtrain.system.device import Hardware


@dataclass
class Job:
    config: TrainConfig
    data: Data
    fingerprints: consistency.Fingerprints
    model: nn.Module
    task: Task
    hardware: Hardware
    prefetcher: Prefetcher
    validator: Validator
    origin: weights.Origin
    notices: list[str]
    sampled_targets: SampledTargets
    unknown_preprocessing: tuple[str, ...]
    class_weights: list[float] | None = None
    modes: Modes | None = None  # in training


def assemble(
    config: TrainConfig,
    overrides: Overrides,
    team: Team,
    *,
    training: bool,
    resumed: weights.Origin | None = None,
    planned: Cluster | None = None,
) -> Job:
    """All workers call it together. Only rank 0 reads or downloads weights; the caller broadcasts the model.

    A forecast names the cluster that it is `planned` for.
    """
    workers, per_host = (planned or team.cluster).size, (planned or team.cluster).local_size
    tensors: dict[str, torch.Tensor] = {}
    origin, asked = weights.Origin(), given(config)
    with team.guard():
        if team.is_leader and not resumed and config.weights:
            tensors, origin = weights.read(config.weights, config.ema)
            if overrides.model is None and "arch" not in asked:
                factory.refuse_unasked(origin.settings.get("arch"), f"--weights {config.weights}")
            if not (training or overrides.has_own_data):
                origins.require_preprocessing(origin, asked, f"--weights {config.weights}")
        elif team.is_leader and not resumed and overrides.model is None:
            origin = origins.of_hub_model(config, training=training)
    origin = team.gather(origin)[0]
    unknown = origins.unknown_preprocessing(asked) if overrides.has_own_data else ()
    unknown = resumed.unknown_preprocessing if resumed else unknown

    def resolved() -> TrainConfig:
        if config.ema and not config.weights:
            raise InputError("--ema picks the averaged weights of --weights. To keep an average, give --ema-decay.")
        brought = defaults.brought(config, overrides, origin, training=training)
        if overrides.scheduler:  # it is the whole schedule, unless a warmup is asked for
            brought = {"warmup_epochs": 0} | brought
        whole = resolve.resolve(config, brought, workers, own_lr=overrides.optimizer is not None)
        _require_known_metric(whole, overrides)
        if overrides.model is None and factory.is_factory(whole.arch):
            factory.find(whole.arch)
        return whole

    config = _with_absolute_paths(shard_index.together(team, resolved))
    hardware = claim(part(config, HardwareSettings), team)
    with team.guard():
        if team.is_leader and not resumed and config.pretrained and not config.weights and overrides.model is None:
            assert config.image_size
            arguments = catalogue.arguments(config.arch, config.image_size, config.model_kwargs)
            tensors = pretrained.download(config.arch, arguments)
    known = Known(
        classes=(resumed or origin).classes if resumed or not (training and config.new_head) else None,
        pixel_range=None if "pixel_range" in asked else config.pixel_range,
        predates_pixel_range=origin.predates_pixel_range and not training,
        outputs=None if training or not config.weights else heads.size(overrides.model),
        is_resumed=bool(resumed),
        held_out=resumed.held_out if resumed else origins.held_out(origin, asked),
        is_from_hub=origin.is_from_hub,
        is_single_label="multi_label" in asked,
        sorts_as_text=bool(
            training and config.checkpoint_format and epoch_files.latest(config.checkpoint_format, config.epochs)
        ),
    )
    team.check()
    data, model = _data_and_model(config, overrides, known, tensors, team, hardware.device, per_host, training=training)
    config = defaults.for_model(config, asked, model)
    config = config.model_copy(update={"pixel_range": data.pixel_range or config.pixel_range})
    if training and isinstance(data.train, ImageSplit):
        config, data = team.each(partial(_with_shuffle, config, data, per_host / workers))
    if training and config.gpu_decode and not overrides.has_data:
        data = team.each(lambda: opening.decoded_on_device(data, hardware.device))
    if overrides.has_data:
        streams.examine([data.train, data.val, data.test], part(config, streams.StreamSettings), team)
    fingerprints = consistency.agreed_data(data.fingerprints, team)
    sampled = checks.require_same_samples(data.splits.values(), team, exact=training and config.exact)
    origin = origins.beside(origin, data.classes)
    with team.guard():
        model, prefetcher = model.to(hardware.device), Prefetcher(hardware, per_host)
        loss = overrides.loss.to(hardware.device) if isinstance(overrides.loss, nn.Module) else overrides.loss
        task = Task(Losses(target_form(config), part(config, LossSettings)), loss, overrides.step, len(data.classes))
        size = config.val_batch_size or config.batch_size
        validator = Validator(model, task, overrides.metrics, prefetcher, size, team)
        notices = [*hardware.notices, *data.notices, *_without_effect(config, overrides)]
        job = Job(
            config, data, fingerprints, model, task, hardware, prefetcher, validator, origin, notices, sampled, unknown
        )
        _choose_layout(job, is_unknown=overrides.model is not None or ":" in config.arch)
    # A worker with an empty stream has nothing to try the model on, and gradients must lie alike on all.
    hardware.channels_last = all(team.gather(hardware.channels_last))
    with team.guard():
        hardware.lay_out_model(model)
        if training:
            start = part(config, surgery.StartSettings)
            job.notices += surgery.prepare(model, start, len(data.classes), resumed.trained if resumed else None)
            job.notices += resolve.in_vain(config)
            task.augmentations = mixing.augmentations(part(config, mixing.MixSettings), len(data.classes))
        if tensors:
            with modes.training(model):
                _load(job, tensors, training=training)
        if training:
            job.modes = Modes(model, surgery.frozen_norms(model, start))
    team.check()
    if training and data.train and overrides.loss is None and overrides.step is None:
        job.class_weights, remarks = balancing.class_weights(config, data, team)
        job.notices += remarks
        if job.class_weights:
            task.losses.set_class_weights(job.class_weights, team.each(data.train.targets), hardware.device)
    if training and config.teacher and overrides.step is None:
        task.distillation = teacher.distillation(config, data.classes, unknown, hardware, team)
        task.distillation.prepare(model)
    return job


def _with_shuffle(config: TrainConfig, data: Data, host_share: float) -> tuple[TrainConfig, Data]:
    assert isinstance(data.train, ImageSplit)
    shuffle, notices = shuffling.settle(data.train, part(config, shuffling.ShuffleSettings), host_share)
    return config.model_copy(update={"shuffle": shuffle}), replace(data, notices=[*data.notices, *notices])


def _data_and_model(
    config: TrainConfig,
    overrides: Overrides,
    known: Known,
    tensors: dict[str, torch.Tensor],
    team: Team,
    device: torch.device,
    per_host: int,
    *,
    training: bool,
) -> tuple[Data, nn.Module]:
    def opened() -> tuple[Data, nn.Module]:
        data = open_data(config, overrides, known, training=training)
        if overrides.model is None and (not overrides.has_data or overrides.open_data):
            fitting.require_room(config, data, partial(_model, config, overrides, data), device, per_host)
        return data, _model(config, overrides, data)

    data, model = shard_index.together(team, opened)
    if training or not data.is_numbered or known.classes or config.classes or config.num_classes:
        return data, model
    # Numbers are indices into the head, whose size shows only beside a model that has the weights' other shapes.
    if (outputs := team.lead(lambda: weights.outputs(model, tensors, len(data.classes)))) == len(data.classes):
        return data, model
    known = known._replace(outputs=outputs)
    return team.each(opened)


def _load(job: Job, tensors: dict[str, torch.Tensor], *, training: bool) -> None:
    config, classes = job.config, len(job.data.classes)
    afresh = surgery.head_tensors(job.model, classes) if training and config.new_head else set()
    source = f"--weights {config.weights}" if config.weights else f"The pretrained {config.arch}"
    rows, notices = heads.matched(None if afresh else job.origin.classes, job.data.classes, source, training=training)
    notice = weights.load_into(job.model, tensors, source, classes=classes, training=training, afresh=afresh, rows=rows)
    job.notices += [] if afresh else [notice] if notice else notices
    if training and classes and not (afresh or notice or job.origin.classes):
        job.notices.append(
            f"{source} names no classes, so its head is kept as it is: {order(job.data.classes)}. "
            "--new-head starts it afresh."
        )
    if job.origin.is_average and config.ema is None:
        job.notices.append("The averaged weights scored better, and are used. --no-ema takes the others.")


def _require_known_metric(config: TrainConfig, overrides: Overrides) -> None:
    known = [*best.standard_metrics(config), *overrides.metrics]
    if config.best_metric not in (None, *known):
        hint = did_you_mean(str(config.best_metric), known) or f" There are {', '.join(known)}."
        raise InputError(f"--best-metric {config.best_metric} is not a metric.{hint}")
    best.criterion(config)


def _without_effect(config: TrainConfig, overrides: Overrides) -> list[str]:
    own = (name for name, value in vars(overrides).items() if value is not None)
    return [f"{flag} has no effect beside your own {name}." for name in own for flag in without_effect(config, name)]


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that config.yaml and a resume work from any folder."""
    paths = {name: path for name, path in config if about(name).is_input and path and not is_address(path)}
    paths = {name: path for name, path in paths.items() if os.path.exists(path) or is_pattern(path)}
    if config.class_weights == balancing.BALANCED:  # whether or not a file has that name
        paths.pop("class_weights", None)
    return config.model_copy(update={name: os.path.abspath(path) for name, path in paths.items()})


def _model(config: TrainConfig, overrides: Overrides, data: Data) -> nn.Module:
    if overrides.model is not None:
        return overrides.model
    if not data.classes:
        raise InputError(
            f"The head of {config.arch} cannot be sized: the data set has no .classes. "
            "Give it that list, set num_classes, or pass model=."
        )
    assert config.image_size
    sizes = filter(None, (config.train_size, config.start_size))
    return catalogue.build(
        config.arch,
        len(data.classes),
        config.image_size,
        config.seed,
        sizes,
        model_kwargs=config.model_kwargs,
        drop_path=config.drop_path,
    )


def _choose_layout(job: Job, *, is_unknown: bool) -> None:
    def example() -> Batch:
        if not (split := job.data.train or job.data.val):
            return Batch(None, None, 0)
        return next(job.prefetcher.batches(split, [BatchRequest(np.arange(min(2, len(split) or 2)))]))

    hardware, asked = job.hardware, job.config.channels_last
    memory_format.give_shapes(job.model, job.task, example)
    hardware.channels_last = memory_format.pays(job.model, hardware) if asked is None else asked
    if asked is None and hardware.channels_last and is_unknown:
        hardware.channels_last = memory_format.can_take_it(job.model, job.task, hardware, example)
