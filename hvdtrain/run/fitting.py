"""Refuses a model or a batch that cannot fit in memory, before the kernel kills the process without a message.

Each estimate is a lower bound, from the model on the `meta` device, and is made only for sizes that could matter.
"""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.decoding.sizes import scaled, shown, sides
from hvdtrain.data.split import Data
from hvdtrain.models import factory
from hvdtrain.system import limits

_FEW_CLASSES = 20_000
_BYTES_FOR_A_PIXEL = 4096  # more than usual models keep for the backward pass; ResNet-50 keeps 1,700


def _on_meta(build: Callable[[], nn.Module]) -> nn.Module | None:
    with contextlib.suppress(Exception), torch.device("meta"):
        return build()
    return None  # what is wrong shows when it is built for real


def _activation_bytes(model: nn.Module, shape: tuple[int, ...], *, training: bool) -> int:
    """Estimates one image's activations: all that the backward pass needs, or in evaluation the largest one."""
    sizes: dict[object, int] = {}
    weights = {parameter.untyped_storage() for parameter in model.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in weights:
            # Here attention keeps its whole matrix, which the fused kernels of a real device never make.
            sizes[storage] = 0 if "Softmax" in type(tensor.grad_fn).__name__ else sizes.get(storage, storage.nbytes())
        return tensor

    with contextlib.suppress(Exception), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, note):
        model.train()(torch.empty(2, *shape, device="meta"))
    return (sum if training else max)([0, *sizes.values()]) // 2


def require_room(
    config: TrainConfig, data: Data, build: Callable[[], nn.Module], device: torch.device, sharers: int
) -> None:
    on_host = limits.free_memory() / sharers
    on_device = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else on_host
    if len(data.classes) > _FEW_CLASSES and (model := _on_meta(build)):
        weights = sum(parameter.nbytes for parameter in model.parameters())
        what = f"{config.arch} with {len(data.classes):,} classes"
        limits.require_memory(weights, what, "Lower --num-classes.", on_host)
        limits.require_memory(weights * (2 if data.train else 1), what, "Lower --num-classes.", on_device)
    for split in filter(None, (data.train, data.val)):
        training = split is data.train
        assert config.image_size
        image = scaled(config.image_size, config.train_size if training else None)
        shape = (part(config, Preprocessing).channel_count, *sides(image))
        flag, size = _batch(config, training=training)
        images = min(size, len(split))
        if images * math.prod(shape[1:]) * (_BYTES_FOR_A_PIXEL + 4 * shape[0]) <= on_device or (
            training and config.adaptive_batch
        ):
            continue
        needed = 4 * math.prod(shape)  # the image itself
        is_known = not (
            factory.is_factory(config.arch) or (training and (config.freeze_backbone or config.grad_checkpointing))
        )
        if is_known and (model := _on_meta(build)):
            needed = max(needed, _activation_bytes(model, shape, training=training) // _saving(config, device))
        what = f"A batch of {images:,} images of {shown(image)} px in {config.arch}"
        limits.require_memory(images * needed, what, f"Lower {flag} or --image-size.", on_device)


def _batch(config: TrainConfig, *, training: bool) -> tuple[str, int]:
    if training:
        return "--batch-size", min(config.batch_size, config.global_batch_size or config.batch_size)
    return ("--val-batch-size", config.val_batch_size) if config.val_batch_size else ("--batch-size", config.batch_size)


def _saving(config: TrainConfig, device: torch.device) -> int:
    """Returns by what factor activations may shrink, since half precision and compiling can each halve them."""
    is_half = config.precision in ("bf16", "fp16") or (device.type == "cuda" and config.precision == "auto")
    return (2 if is_half else 1) * (2 if config.compile else 1)
