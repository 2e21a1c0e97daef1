"""Implements the cluster's collectives with torch.distributed, for jobs under torchrun. It needs no Horovod."""

import atexit
import contextlib
import datetime
import importlib
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdtrain.cluster import launcher
from hvdtrain.cluster.base import Channel, Cluster, PendingSum
from hvdtrain.cluster.engines import network
from hvdtrain.cluster.reduction import Compression, Reduction
from hvdtrain.errors import InputError

# The timeout is long because rank 0 may spend hours indexing, downloading or in a callback. A death is noticed at once
# anyway, by the connection or by torchrun, and a stall by the watchdog.
_TIMEOUT = datetime.timedelta(days=7)
_START_SECONDS = 600
_SIGNS_OF_A_LOST_PEER = ("by peer", "Broken pipe")


class PeerLost(RuntimeError):
    """A collective has failed, which usually means that another worker has died."""


@contextlib.contextmanager
def _as_peer_loss() -> Iterator[None]:
    """Turns an error from a torch.distributed collective into `PeerLost`, unless memory ran out."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerLost(str(error)) from error


class _PendingSum(PendingSum):
    def __init__(self, tensor: Tensor, group: Any) -> None:
        super().__init__(tensor.clone())
        with _as_peer_loss():
            self._work = dist.all_reduce(self._tensor, group=group, async_op=True)

    def is_ready(self) -> bool:
        return self._work.is_completed()

    def result(self) -> Tensor:
        with _as_peer_loss():
            self._work.wait()
        return self._tensor


class _Channel(Channel):
    def __init__(self, flat: Tensor, reduction: Reduction, groups: dict[str, Any], name: str) -> None:
        self._flat, self._groups, self._name = flat, groups, name
        self._compression = Compression(reduction, dist.get_world_size())

    def start(self) -> None:
        self._sent, _ = self._compression.compress(self._flat)
        with _as_peer_loss():
            self._work = dist.all_reduce(self._sent, group=self._groups[self._name], async_op=True)

    def finish(self) -> None:
        with _as_peer_loss():
            self._work.wait()  # with NCCL it is the GPU's stream that waits, not the host
        self._compression.decompress(self._sent, self._flat)
        del self._sent, self._work


def _open_store(rank: int, size: int) -> dist.Store:
    """Connects to the job's key-value store, which torchrun serves, or else rank 0.

    On a single host rank 0 binds it to loopback, since torch would listen on every interface.
    """
    timeout = datetime.timedelta(seconds=_START_SECONDS)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or not launcher.is_on_one_host():
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    address, port = network.LOOPBACK, int(os.environ["MASTER_PORT"])
    listener = socket.create_server((address, port)).detach() if rank == 0 else None
    return dist.TCPStore(address, port, size, rank == 0, timeout, multi_tenant=True, master_listen_fd=listener)


def _with_unique_prefix(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Returns the store under a key prefix that is unique to this start of the job.

    torchrun keeps its store across restarts, with the dead workers' addresses in it, and its nodes count restarts
    separately. So rank 0 picks a random prefix, and tells it to each worker under a key that the worker has just made
    up.
    """
    word = secrets.token_hex(8)
    if rank != 0:
        store.set(f"hvdtrain/asks/{rank}", word)
        word = store.get(f"hvdtrain/answer/{word}").decode()
        store.set(f"hvdtrain/{word}/heard/{rank}", "")
    else:
        deadline = time.monotonic() + _START_SECONDS
        for other in range(1, size):
            while not store.check([f"hvdtrain/{word}/heard/{other}"]) and time.monotonic() < deadline:
                store.set(f"hvdtrain/answer/{store.get(f'hvdtrain/asks/{other}').decode()}", word)
                time.sleep(0.01)
    return dist.PrefixStore(f"hvdtrain/{word}", store)


def _choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Sets GLOO_SOCKET_IFNAME if the host's name, where Gloo would listen, is an address that others cannot reach."""
    mine = network.address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", mine or "")
    if mine and all(store.get(f"address/{other}").decode() == mine for other in range(size)):
        network.stay_on_loopback()  # the workers share a host, though their launcher has not said so
    if "GLOO_SOCKET_IFNAME" in os.environ or network.is_reachable(network.named_address()):
        return
    if not network.is_reachable(mine):  # this host serves the store, so take the route to any other host
        others = (store.get(f"address/{other}").decode() or None for other in reversed(range(size)))
        peer = next(filter(network.is_reachable, others), None)
        mine = network.address_towards(peer) if peer else None
    if interface := network.interface_with(mine):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


class TorchCluster(Cluster):
    """A job whose workers communicate through torch.distributed, over Gloo and NCCL."""

    engine = "torch.distributed"

    def __init__(self, *, on_gpu: bool, deterministic: bool) -> None:
        self._is_ours = not dist.is_initialized()
        if self._is_ours:
            # Imported later, this module would keep the default group in its default arguments, and so its threads.
            importlib.import_module("torch.distributed.nn.functional")
            rank, size = launcher.rank(), launcher.size()
            store = _with_unique_prefix(_open_store(rank, size), rank, size)
            if not launcher.is_on_one_host():
                _choose_interface(store, rank, size)
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = launcher.local_rank() if "LOCAL_RANK" in os.environ else self.rank
        self.local_size = launcher.local_size()
        self.sums_in_fixed_order = self.size <= 2 or deterministic
        # torch matches collectives by their order, and an idle worker interleaves the kinds of traffic differently from
        # a busy one. So each kind, and each optimizer, has its own group. Nothing else may refer to one: see `_leave`.
        kinds = "control", "model.cpu", "gradients.cpu"
        self._groups: dict[str, Any] = {kind: dist.new_group(backend="gloo", timeout=_TIMEOUT) for kind in kinds}
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Destroys our process groups at exit, because a group's threads that outlive Python can abort the process."""
        if dist.is_initialized():
            for group in [None] if self._is_ours else self._groups.values():
                with contextlib.suppress(ValueError):  # the script has started its process group anew
                    dist.destroy_process_group(group)
        self._groups.clear()

    def start_sum(self, tensor: Tensor, name: str) -> PendingSum:
        return _PendingSum(tensor, self._groups["control"])

    def sum_in_model(self, tensor: Tensor, name: str) -> Tensor:
        return _PendingSum(tensor, self._groups[f"model.{tensor.device.type}"]).result()

    def _gather_bytes(self, mine: Tensor) -> Tensor:
        """Concatenates all workers' byte tensors.

        They are padded on the way, because Gloo gathers only equal lengths.
        """
        lengths = [torch.tensor([len(mine)], device="cpu") for _ in range(self.size)]
        with _as_peer_loss():
            dist.all_gather(lengths, lengths[self.rank].clone(), self._groups["control"])
            padded = torch.nn.functional.pad(mine, (0, int(max(lengths)) - len(mine)))
            everyones = [torch.empty_like(padded) for _ in lengths]
            dist.all_gather(everyones, padded, self._groups["control"])
        return torch.cat([theirs[: int(length)] for theirs, length in zip(everyones, lengths, strict=True)])

    def prepare(self, name: str, reduction: Reduction, device: torch.device) -> None:
        if reduction.use_adasum and self.size > 1:
            raise InputError("--use-adasum needs Horovod over MPI, and this is torchrun. Launch with horovodrun --mpi.")
        backend = "nccl" if device.type == "cuda" else "gloo"
        for kind in (f"{name}.{device.type}", f"model.{device.type}"):
            if kind not in self._groups:
                self._groups[kind] = dist.new_group(backend=backend, timeout=_TIMEOUT)

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        return _Channel(flat, reduction, self._groups, f"{name}.{flat.device.type}")

    def _broadcast_tensors(self, tensors: list[Tensor], root: int) -> None:
        with _as_peer_loss():
            works: list[Any] = [dist.broadcast(x, root, self._groups["control"], async_op=True) for x in tensors]
            for work in works:
                work.wait()

    def is_peer_loss(self, error: BaseException) -> bool:
        return isinstance(error, PeerLost)

    def network_fault(self, error: BaseException) -> str | None:
        return None if any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER) else str(error)
