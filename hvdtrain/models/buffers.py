"""Copies and synchronises the buffers that a model updates itself, such as a quantiser's observers.

There is no general way to combine the workers' values, so rank 0's count, as with DistributedDataParallel.
"""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hvdtrain.cluster.base import Cluster


def _checksum(buffer: Tensor) -> tuple[int, ...]:
    plain = buffer.detach().to_dense().cpu().contiguous().view(-1)
    return zlib.crc32(plain.view(torch.uint8).numpy().data) if len(plain) else 0, *buffer.shape


def share(model: nn.Module, cluster: Cluster) -> None:
    """Copies rank 0's buffers to every worker's model. Only those that differ are sent. All must call it together."""
    if cluster.size == 1:
        return
    mine = _saved(model)
    checksums = {name: _checksum(buffer) for name, buffer in mine.items()}
    if len(set(cluster.gather(zlib.crc32(repr(checksums).encode())))) == 1:
        return
    first, *others = cluster.gather(checksums)
    differing = [name for name in first if any(theirs.get(name) != first[name] for theirs in others)]
    if not differing:
        return
    shared = cluster.broadcast({name: mine[name] for name in differing} if cluster.rank == 0 else None)
    if cluster.rank == 0:
        return
    device = next(model.parameters(), torch.empty(0)).device
    for name, value in shared.items():
        if name in mine and mine[name].shape == value.shape:
            mine[name].data.copy_(value)
        else:
            owner, _, own_name = name.rpartition(".")
            model.get_submodule(owner).register_buffer(own_name, value.to(device))


def _saved(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's buffers that go into its state dict, by name. The others are mostly caches."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def norms(model: nn.Module) -> list[Any]:
    """Returns the model's BatchNorm and InstanceNorm layers that keep running statistics."""
    return [layer for layer in model.modules() if isinstance(layer, _NormBase) and layer.running_mean is not None]


def statistics(layers: list[nn.Module]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]


class OtherBuffers:
    """A restorable copy of a model's buffers other than BatchNorm's statistics. It is falsy if the model has none."""

    def __init__(self, model: nn.Module, *, with_attributes: bool = False) -> None:
        """Copies the buffers.

        `with_attributes` also saves their layers' attributes, such as a flag for a filled cache.
        """
        of_norms = {id(x) for layer in norms(model) for x in layer.buffers(False)}
        own = {name: x for name, x in _saved(model).items() if id(x) not in of_norms and not x.is_sparse}
        self._model, self._buffers, self._values = model, own, {name: x.detach().clone() for name, x in own.items()}
        owners = {model.get_submodule(name.rpartition(".")[0]) for name in own} if with_attributes else ()
        self._attributes = [(vars(owner), dict(vars(owner))) for owner in owners]

    def __bool__(self) -> bool:
        return bool(self._values)

    def differs_from(self, other: "OtherBuffers") -> bool:
        mine, theirs = self._values, other._values
        return mine.keys() != theirs.keys() or not all(torch.equal(mine[name], theirs[name]) for name in mine)

    def restore(self) -> None:
        changed = [(live, kept) for live, kept in self._attributes if not _is_same_table(live, kept)]
        if changed and OtherBuffers(self._model).differs_from(self):  # this waits for a GPU
            for live, kept in changed:
                live.clear()
                live.update(kept)
        elif changed:
            self._attributes = [(live, dict(live)) for live, _ in self._attributes]
        for name, buffer in self._buffers.items():
            owner, _, own_name = name.rpartition(".")
            self._model.get_submodule(owner)._buffers[own_name] = buffer
            buffer.data = self._values[name].clone()


def _is_same_table(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(value is second[name] for name, value in first.items())


class Snapshot:
    """A restorable copy of all of a model's buffers and its layers' attributes, so that a trial pass leaves
    no trace.
    """

    def __init__(self, model: nn.Module) -> None:
        tables: list[dict[str, Any]] = [table for part in model.modules() for table in (vars(part), part._buffers)]
        self._tables = [(table, dict(table)) for table in tables]
        self._values = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]

    def restore(self) -> None:
        for live, kept in self._tables:
            live.clear()
            live.update(kept)
        for buffer, value in self._values:
            buffer.data = value
