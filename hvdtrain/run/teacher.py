"""Builds the frozen model that --teacher names, on every worker. Only rank 0 reads or downloads its weights."""

from collections.abc import Collection

import torch
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.config.schema import TrainConfig, layered, part
from hvdtrain.data.augmentation.preprocessing import Channels, Preprocessing
from hvdtrain.data.decoding.sizes import scaled
from hvdtrain.errors import InputError
from hvdtrain.models import catalogue, factory, heads, hub, pretrained, state_dicts, weights
from hvdtrain.models.digest import model_digest
from hvdtrain.models.outputs import logits
from hvdtrain.run import origins
from hvdtrain.step.distillation import Distillation, DistillationSettings
from hvdtrain.system.device import Hardware
from hvdtrain.system.text import is_number, some

_STATISTICS = {"mean", "std"}


def distillation(
    config: TrainConfig, classes: list[str], unknown: Collection[str], hardware: Hardware, team: Team
) -> Distillation:
    """Builds the teacher for these classes. `unknown` lists the student's preprocessing settings that are not known."""
    assert config.image_size
    arch, size = str(config.teacher), scaled(config.image_size, config.train_size)

    def read() -> tuple[dict[str, Tensor], weights.Origin]:
        catalogue.require_known(arch, "--teacher")
        if config.teacher_weights:
            return weights.read(config.teacher_weights, flag="--teacher-weights")
        if arch in catalogue.BUILT_IN or factory.is_factory(arch):
            raise InputError(f"The teacher {arch} has no published weights. Give --teacher-weights FILE.")
        is_named = arch.startswith(factory.HUB) and not all(map(is_number, classes))
        origin = origins.matched_to_classes(hub.origin(arch), classes) if is_named else weights.Origin()
        return pretrained.download(arch, catalogue.arguments(arch, size, ()), "--teacher-weights"), origin

    def build() -> Distillation:
        source = f"--teacher-weights {config.teacher_weights}" if config.teacher_weights else f"The teacher {arch}"
        of_model = pretrained.preprocessing(arch, pretrained=not config.teacher_weights)
        own = layered([of_model, pretrained.assumed_for_file(arch, origin), origin.settings])
        sizes = [scaled(size, config.start_size)] if config.start_size else []
        channels = part(own, Preprocessing).input_channels
        _require_same_channels(part(config, Preprocessing).input_channels, channels, source)
        model = catalogue.build(
            arch,
            len(classes),
            size,
            0,
            sizes,
            channels=channels.channels,
            model_kwargs=own.model_kwargs,
            has_blur_pool=bool(origin.has_blur_pool),
        )
        if origin.target_scale:
            raise InputError(f"{source} answers with numbers, so it cannot teach classes. Choose a classifier.")
        if missing := [name for name in classes if origin.classes and name not in origin.classes]:
            raise InputError(f"{source} has no output for {some(missing)}. Train the teacher on these classes.")
        if not origin.classes and (outputs := state_dicts.head_size(model, tensors, len(classes))) != len(classes):
            raise InputError(
                f"{source} scores {outputs:,} classes, but the data has {len(classes):,}. "
                "Train the teacher on these classes, and give its best.pt as --teacher-weights."
            )
        rows, _ = heads.matched(origin.classes, classes, source, training=True)
        state_dicts.load_into(model, tensors, source, classes=len(classes), training=False, rows=rows, flag="--teacher")
        model.to(hardware.device).eval().requires_grad_(False)
        hardware.lay_out_model(model)
        is_ours_known, is_theirs_known = (_STATISTICS.isdisjoint(x) for x in (unknown, origin.unknown_preprocessing))
        if is_ours_known and not is_theirs_known:
            raise InputError(
                f"{source} was trained on a data set with transforms of its own, so its preprocessing is unknown. "
                "State that in an export, with hvdtrain export --image-size, --resize-size, --mean and --std, "
                "and give the export as the teacher's weights."
            )
        # The user's own inputs go to the teacher as they are.
        ours, theirs = (_statistics(x, hardware.device) for x in (config, own if is_ours_known else config))
        scale, shift = ours[1] / theirs[1], (ours[0] - theirs[0]) / theirs[1]  # to the teacher's own normalisation

        def teacher(images: Tensor) -> Tensor:
            return logits(model(torch.addcmul(shift, images, scale)), len(classes))

        return Distillation(teacher, model_digest(model), part(config, DistillationSettings))

    tensors, origin = team.each(lambda: read() if team.is_leader else ({}, weights.Origin()))
    tensors = team.cluster.broadcast(tensors)
    origin = team.gather(origin)[0]
    return team.each(build)


def _require_same_channels(ours: Channels, theirs: Channels, source: str) -> None:
    """Refuses a teacher for other channels. One for RGB can take grey, which its normalisation repeats."""
    if ours != theirs and (ours, theirs) != (Channels(1), Channels(3)):
        raise InputError(f"{source} has learnt other channels than this run's. Train the teacher on the same --bands.")


def _statistics(config: TrainConfig, device: torch.device) -> Tensor:
    preprocessing = part(config, Preprocessing).per_channel()
    return torch.tensor([preprocessing.mean, preprocessing.std], device=device)[..., None, None]
