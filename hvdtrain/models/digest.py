"""Computes a short hash of a model's exact weights and buffers, whatever their device and memory format."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from hvdtrain.models.checksum import checksum, checksum_of_parts, in_memory_order, reduced
from hvdtrain.system import heartbeat

State = list[tuple[str, Tensor]]


def _state(model: nn.Module) -> State:
    return [(name, value) for name, value in sorted(model.state_dict().items()) if isinstance(value, Tensor)]


def _dense(value: Tensor) -> Tensor:
    return value.dequantize() if value.is_quantized else value.to_dense()


def _add(digest: "hashlib._Hash", name: str, value: Tensor, dense: Tensor) -> None:
    digest.update(f"{name} {value.dtype} {list(value.shape)}\n".encode())
    if dense.numel():
        digest.update(dense.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def model_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in _state(model):
        _add(digest, name, value, _dense(value))
        heartbeat.beat()
    return digest.hexdigest()[:16]


class EarlyDigest:
    """Computes a model's digest in another thread while the model is in use, as during a validation.

    A model may change meanwhile, as when it folds in an adapter. So the thread also takes a checksum of the very values
    that it has hashed, and its digest counts only if the model ends up with those.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._state = model, _state(model)
        thread = ThreadPoolExecutor(1, "digest")
        self._hashing = thread.submit(self._hash)
        thread.shutdown(wait=False)

    def _hash(self) -> tuple[str, int]:
        digest, parts = hashlib.sha256(), []
        for name, value in self._state:
            copy = _dense(value).clone()
            parts += [part.clone() for part in reduced(in_memory_order(copy))]
            _add(digest, name, value, copy)
            del copy  # before the next is made
        return digest.hexdigest()[:16], checksum_of_parts(parts)

    @heartbeat.doing("working", "hashing the model")
    def result(self) -> str:
        """Returns the digest of the model as it is now."""
        now = _state(self._model)
        if not self._hashing.exception() and _outline(now) == _outline(self._state):
            digest, hashed = self._hashing.result()
            if hashed == checksum(_dense(value) for _, value in now):
                return digest
        return model_digest(self._model)


def _outline(state: State) -> list[object]:
    return [(name, value.dtype, value.shape) for name, value in state]
