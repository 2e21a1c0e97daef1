"""Builds what training and scoring both work with: the final settings, the data, the hardware and the model."""

import os
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.placement import HardwareSettings, claim
from hvdtrain.cluster.team import Team
from hvdtrain.config import resolve
from hvdtrain.config.schema import TrainConfig, about, given, part, without_effect
from hvdtrain.data import opening, preparing, shuffling
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.decoding.sizes import scaled
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own import checks, streams
from hvdtrain.data.own.checks import SampledTargets
from hvdtrain.data.split import Data
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.evaluation.loop import EvaluationLoop
from hvdtrain.evaluation.validator import Validator
from hvdtrain.models import (
    blur_pool,
    catalogue,
    factory,
    heads,
    modes,
    state_dicts,
    surgery,
)
from hvdtrain.models.modes import Modes
from hvdtrain.models.weights import Origin
from hvdtrain.run import (
    balancing,
    best,
    consistency,
    defaults,
    epoch_files,
    fitting,
    initial_weights,
    origins,
    own_head,
    placement,
    regression,
    replaced_images,
    task_assembly,
    whitened_start,
)
from hvdtrain.run.data import open_data
from hvdtrain.run.request import Request
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.task import Task
from hvdtrain.storage.access import Storage
from hvdtrain.storage.patterns import is_pattern
from hvdtrain.system.address import is_address
from hvdtrain.system.device import Hardware
from hvdtrain.system.notices import Notices


@dataclass(frozen=True, kw_only=True)
class Components:
    """The model, the data and the hardware that a command works with, and what is known about them."""

    config: TrainConfig  # with every default filled in
    team: Team
    hardware: Hardware
    data: Data
    prefetcher: Prefetcher
    model: nn.Module
    task: Task
    evaluation: EvaluationLoop
    validator: Validator
    origin: Origin  # what the starting weights say about themselves
    fingerprints: consistency.Fingerprints  # of each split
    image_sizes: dict[str, str]  # of a sample of each split's files, by which a resume notices replaced ones
    sampled_targets: SampledTargets
    unknown_preprocessing: tuple[str, ...]  # the settings that the transforms of a user's own data set may not follow
    class_weights: list[float] | None
    modes: Modes | None  # in training


def assemble(
    config: TrainConfig,
    overrides: Overrides,
    team: Team,
    storage: Storage,
    notices: Notices,
    *,
    training: bool,
    resumed: Origin | None = None,
    planned: Cluster | None = None,
) -> Components:
    """Builds whatever the user has not passed in from the settings. All workers must call it together.

    Only rank 0 reads or downloads weights, so the caller must broadcast the model. A forecast names the cluster that
    it is `planned` for.
    """
    request = Request(config, overrides, team, storage, notices, training, resumed, planned or team.cluster)

    # The settings, which depend on the starting weights and on the data.
    tensors, origin = initial_weights.read(request)
    config = _with_absolute_paths(team.each(partial(_resolve_settings, request, origin)))
    hardware = claim(part(config, HardwareSettings), team, notices)
    tensors = initial_weights.download_pretrained(request, config) or tensors

    # The data, and a model with an output for each of its classes.
    known = _known_of_data(request, config, origin)
    data, model = _open_data_and_model(request, config, known, tensors, hardware.device)
    config = _with_preprocessing(config, data)
    config = defaults.for_model(config, given(request.given), model)
    config, data = _settle_loading(request, config, data, hardware.device)
    fingerprints = consistency.agreed_data(data.fingerprints, team)
    sampled_targets = checks.require_same_samples(data.splits.values(), team, exact=training and config.exact)
    notices.extend(data.notices)
    image_sizes = _image_sizes(request, config, data)
    _note_replaced_settings(config, overrides, notices)

    # The model on its device, with its starting weights.
    prefetcher = Prefetcher(hardware, request.planned.local_size)
    placement.place(request, config, model, data, prefetcher)
    data = own_head.find_head(request, config, model, data, known, prefetcher)
    origin = origins.matched_to_classes(origin, data.classes)
    with team.guard():
        if training:
            trained = resumed.trained if resumed else None
            surgery.prepare(model, part(config, surgery.StartSettings), len(data.classes), notices, trained)
            resolve.note_ineffective_settings(config, notices)
            if "blur_pool" in given(request.given) and config.blur_pool and not blur_pool.is_in(model.state_dict()):
                notices.add(f"--blur-pool has no effect: {config.arch} has no strided convolution after its first.")
            regression.require_known_metric(config, overrides, data)
        if tensors:
            with modes.training(model):
                initial_weights.load(request, config, model, tensors, origin, data)
        if training and config.whiten and overrides.model is None and not overrides.has_own_data:
            whitened_start.whiten(request, config, model, data, prefetcher)
        frozen_norms = surgery.frozen_norms(model, part(config, surgery.StartSettings))
        layer_modes = Modes(model, frozen_norms) if training else None
    team.check()

    # The loss, and the validation.
    unknown_preprocessing = _unknown_preprocessing(request, data)
    class_weights = task_assembly.asked_class_weights(request, config, data, hardware.device)
    if training:
        task = task_assembly.training_task(request, config, model, data, hardware, class_weights, unknown_preprocessing)
    else:
        task = task_assembly.plain_task(config, overrides, data, hardware.device)
    evaluation = EvaluationLoop(model, prefetcher, config.val_batch_size or config.batch_size, team)
    return Components(
        config=config,
        team=team,
        hardware=hardware,
        data=data,
        prefetcher=prefetcher,
        model=model,
        task=task,
        evaluation=evaluation,
        validator=Validator(evaluation, task, overrides.metrics, data.classes, data),
        origin=origin,
        fingerprints=fingerprints,
        image_sizes=image_sizes,
        sampled_targets=sampled_targets,
        unknown_preprocessing=unknown_preprocessing,
        class_weights=class_weights.of_classes if class_weights else None,
        modes=layer_modes,
    )


def _resolve_settings(request: Request, origin: Origin) -> TrainConfig:
    """Fills in the settings that the user has left open, from the data, the model, the recipe and the weights."""
    config, overrides = request.given, request.overrides
    if config.ema and not config.weights:
        raise InputError("--ema picks the averaged weights of --weights. To keep an average, give --ema-decay.")
    suggested = defaults.for_open_settings(config, overrides, origin, request.storage, training=request.training)
    if overrides.scheduler:  # it is the whole schedule, unless a warmup is asked for
        suggested = {"warmup_epochs": 0} | suggested
    resolved = resolve.resolve(config, suggested, request.planned.size, own_lr=overrides.optimizer is not None)
    regression.require_usable(resolved, overrides, origin, training=request.training)
    _require_known_metric(resolved, overrides)
    if overrides.model is None and factory.is_factory(resolved.arch):
        factory.find(resolved.arch)
    return resolved


def _require_known_metric(config: TrainConfig, overrides: Overrides) -> None:
    known = [*best.standard_metrics(config), *overrides.metrics]
    if config.best_metric and config.best_metric not in known and not best.standard_mode(config, config.best_metric):
        hint = did_you_mean(str(config.best_metric), known) or f" There are {', '.join(known)}."
        raise InputError(f"--best-metric {config.best_metric} is not a metric.{hint}")
    best.criterion(config)


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Makes the paths of the input files absolute, so that config.yaml and a resume work from any folder."""
    paths = {name: path for name, path in config if about(name).is_input and path and not is_address(path)}
    paths = {name: path for name, path in paths.items() if os.path.exists(path) or is_pattern(path)}
    if config.class_weights == balancing.BALANCED:  # whether or not a file has that name
        paths.pop("class_weights", None)
    return config.model_copy(update={name: os.path.abspath(path) for name, path in paths.items()})


def _known_of_data(request: Request, config: TrainConfig, origin: Origin) -> Known:
    """Collects what the starting weights, or the run that is resumed, already settle about reading the data."""
    resumed, training, asked = request.resumed, request.training, given(request.given)
    has_drawn_here = origins.has_drawn_without_a_record(origin, config, asked)
    if resumed:
        predates_groups = not resumed.held_out
    else:  # when scoring, the weights may be an export, or the data may have moved
        predates_groups = has_drawn_here if training else origins.is_unrecorded(origin, asked)
    has_new_head = training and (config.new_head or bool(origin.target_scale) != config.regression)
    of_head = resumed or (Origin() if has_new_head else origin)
    return Known(
        classes=of_head.classes,
        target_scale=TargetScale.stored(of_head.target_scale),
        pixel_range=None if "pixel_range" in asked else config.pixel_range,
        classes_of_weights=origin.classes,
        channels_of_weights=origins.channels_of_weights(origin, config),
        range_of_weights=origins.range_of_weights(origin),
        stated=frozenset(asked),
        predates_pixel_range=origin.predates_pixel_range and not training,
        outputs=None if training or not config.weights else heads.size(request.overrides.model),
        is_resumed=bool(resumed),
        held_out=resumed.held_out if resumed else origins.held_out(origin, asked),
        predates_groups=predates_groups,
        is_the_runs_data=defaults.names_the_same_images(config, origin.run_settings),
        lacking_flags=origins.lacking_label_flags(origin, config),
        validation_fingerprint=origin.validation_fingerprint if has_drawn_here else None,
        is_from_hub=origin.is_from_hub,
        is_single_label="multi_label" in asked,
        sorts_as_text=bool(
            training and config.checkpoint_format and epoch_files.latest(config.checkpoint_format, config.epochs)
        ),
    )


def _open_data_and_model(
    request: Request, config: TrainConfig, known: Known, tensors: dict[str, Tensor], device: torch.device
) -> tuple[Data, nn.Module]:
    overrides, team, training = request.overrides, request.team, request.training

    def opened() -> tuple[Data, nn.Module]:
        data = open_data(config, overrides, known, request.storage, training=training)
        settled = _with_preprocessing(config, data)
        build = partial(_build_model, settled, overrides, data)
        if overrides.model is None and (not overrides.has_data or overrides.open_data):
            fitting.require_room(settled, data, build, device, request.planned.local_size)
        return data, build()

    if not overrides.has_data:
        opening.index_shards(part(config, DataSettings), request.storage, known, team, training=training)
    data, model = team.each(opened)
    if training or not data.is_numbered or known.classes or config.classes or config.num_classes:
        return data, model
    # Labels that are numbers are indices into the head. Its size can be read from the weights only by comparing
    # them with a built model, so the data and the model may have to be made a second time.
    outputs = team.lead(lambda: state_dicts.head_size(model, tensors, len(data.classes)))
    if outputs == len(data.classes):
        return data, model
    known = known._replace(outputs=outputs)
    return team.each(opened)


def _with_preprocessing(config: TrainConfig, data: Data) -> TrainConfig:
    """Adds what the images have settled: their channels, their pixel range, their mean and their deviation."""
    return config.model_copy(update=data.preprocessing._asdict()) if data.preprocessing else config


def _build_model(config: TrainConfig, overrides: Overrides, data: Data) -> nn.Module:
    if overrides.model is not None:
        return overrides.model
    if not data.classes:
        raise InputError(
            f"The head of {config.arch} cannot be sized: the data set has no .classes. "
            "Give it that list, set num_classes, or pass model=."
        )
    assert config.image_size
    other_sizes = [scaled(config.image_size, side) for side in (config.train_size, config.start_size) if side]
    return catalogue.build(
        config.arch,
        len(data.classes),
        config.image_size,
        config.seed,
        other_sizes,
        channels=part(config, Preprocessing).channel_count,
        model_kwargs=config.model_kwargs,
        drop_path=config.drop_path,
        has_blur_pool=config.blur_pool,
    )


def _settle_loading(
    request: Request, config: TrainConfig, data: Data, device: torch.device
) -> tuple[TrainConfig, Data]:
    """Decides how the opened data is read: its shuffling, where it is decoded, and its streams."""
    team, overrides = request.team, request.overrides
    if request.training and isinstance(data.train, ImageSplit):
        host_share = request.planned.local_size / request.planned.size
        settings = part(config, shuffling.ShuffleSettings)
        shuffle, of_shuffle = team.each(partial(shuffling.settle, data.train, settings, host_share))
        config = config.model_copy(update={"shuffle": shuffle})
        request.notices.extend(of_shuffle)
    if request.training and config.gpu_decode and not overrides.has_data and overrides.transform is None:
        data = team.each(partial(preparing.decoded_on_device, data, device))
    if overrides.has_data:
        streams.examine([data.train, data.val, data.test], part(config, streams.StreamSettings), team)
    return config, data


def _image_sizes(request: Request, config: TrainConfig, data: Data) -> dict[str, str]:
    """Has rank 0 read the sizes of the training run's files, and compare them with those of the run that is resumed."""

    def read() -> dict[str, str]:
        sizes = replaced_images.sizes(data)
        if request.resumed:
            earlier = request.resumed.image_sizes
            request.notices.extend(replaced_images.compare(earlier, sizes, data, config.max_unreadable))
        return sizes

    return request.team.lead(read) if request.training and isinstance(data.train, ImageSplit) else {}


def _note_replaced_settings(config: TrainConfig, overrides: Overrides, notices: Notices) -> None:
    for name, passed_in in vars(overrides).items():
        if passed_in is not None:
            for flag in without_effect(config, name):
                notices.add(f"{flag} has no effect beside your own {name}.")


def _unknown_preprocessing(request: Request, data: Data) -> tuple[str, ...]:
    if request.resumed:
        return request.resumed.unknown_preprocessing
    overrides = request.overrides
    is_validated_by_us = data.val is not None or data.test is not None
    is_own = overrides.val_transform is not None or (overrides.transform is not None and not is_validated_by_us)
    return origins.unknown_preprocessing(given(request.given)) if overrides.has_own_data or is_own else ()
