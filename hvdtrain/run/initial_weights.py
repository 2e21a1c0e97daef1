"""Gives a model its first weights, from a file or from a download."""

from torch import Tensor, nn

from hvdtrain.config.schema import TrainConfig, given, layered, part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import order
from hvdtrain.data.split import Data
from hvdtrain.errors import InputError
from hvdtrain.models import (
    blur_pool,
    catalogue,
    factory,
    first_layer,
    heads,
    pretrained,
    state_dicts,
    surgery,
    weights,
)
from hvdtrain.models.weights import Origin
from hvdtrain.run import origins, regression
from hvdtrain.run.request import Request


def read(request: Request) -> tuple[dict[str, Tensor], Origin]:
    """Reads --weights on rank 0, and tells all workers what the file, or the hub, says about the model."""
    config, overrides, team = request.given, request.overrides, request.team
    tensors: dict[str, Tensor] = {}
    origin = Origin()
    is_reader = team.is_leader and not request.resumed
    with team.guard():
        if is_reader and config.weights:
            tensors, origin = weights.read(config.weights, config.ema)
            if overrides.model is None and "arch" not in given(config):
                factory.refuse_unasked(origin.settings.get("arch"), f"--weights {config.weights}")
            if not (request.training or overrides.has_own_data or overrides.val_transform is not None):
                origins.require_preprocessing(origin, given(config), f"--weights {config.weights}")
        elif is_reader and overrides.model is None:
            origin = origins.of_hub_model(config, training=request.training)
    return tensors, team.gather(origin)[0]


def download_pretrained(request: Request, config: TrainConfig) -> dict[str, Tensor]:
    """Returns the model's published weights on rank 0, if a new run has asked for them with --pretrained."""

    def download() -> dict[str, Tensor]:
        is_wanted = config.pretrained and not config.weights and request.overrides.model is None
        if not (is_wanted and request.team.is_leader and not request.resumed):
            return {}
        assert config.image_size
        arguments = catalogue.arguments(config.arch, config.image_size, config.model_kwargs)
        return pretrained.download(config.arch, arguments)

    return request.team.each(download)


def load(
    request: Request,
    config: TrainConfig,
    model: nn.Module,
    tensors: dict[str, Tensor],
    origin: Origin,
    data: Data,
) -> None:
    """Loads the starting weights, matches their head to the data's classes, and says what became of the head."""
    training, notices, classes = request.training, request.notices, data.classes
    source = f"--weights {config.weights}" if config.weights else f"The pretrained {config.arch}"
    notices.extend(origin.notices)
    is_assumed = config.weights and request.overrides.model is None and "mean" not in given(request.given)
    if is_assumed and pretrained.assumed_for_file(config.arch, origin, config.model_kwargs):
        notices.add(
            f"{source} is taken to descend from torchvision's published weights, which need a mean and std of 0.5. "
            "If it was trained from scratch, add --model-kwargs transform_input=False."
        )
    if origin.has_blur_pool and not blur_pool.is_in(model.state_dict()):
        raise InputError(f"{source} has learnt with --blur-pool, which the model lacks. Give only its --arch.")
    has_other_outputs = regression.has_other_outputs(origin, data)
    afresh = surgery.head_tensors(model, len(classes)) if training and (config.new_head or has_other_outputs) else set()
    if afresh and not config.new_head:
        notices.add(f"{source} has learnt other targets, or in other units, so the head starts afresh.")
    rows, of_matching = heads.matched(None if afresh else origin.classes, classes, source, training=training)
    channels = part(config, Preprocessing).channel_count
    theirs = origins.channels_of_weights(origin, config)
    if training and theirs and (places := theirs.places_of(part(config, Preprocessing).input_channels)):
        tensors = tensors | first_layer.picked(tensors, theirs.channels, places)
    if training:
        tensors = blur_pool.with_filters_of(model, tensors)
    adapted = channels if training or channels == 1 else None  # without training, only grey gives the same outputs
    of_head = state_dicts.load_into(
        model,
        tensors,
        source,
        classes=len(classes),
        training=training,
        afresh=afresh,
        rows=rows,
        channels=adapted,
        trained_at=layered([origin.settings]).image_size,
        notices=notices,
    )
    if not afresh:  # with --new-head, the user knows what becomes of the head
        remark = of_head or of_matching
        if remark:
            notices.add(remark)
        if training and classes and not (of_head or origin.classes):
            notices.add(
                f"{source} names no classes, so its head is kept as it is: {order(classes)}. "
                "--new-head starts it afresh."
            )
