"""Implements the cluster's collectives with Horovod. Importing this module imports Horovod."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import horovod.torch as hvd
import torch
from horovod.common.elastic import notification_manager
from torch import Tensor, nn

from hvdtrain.cluster import launcher
from hvdtrain.cluster.base import Channel, Cluster, PendingSum, Regroup
from hvdtrain.cluster.reduction import Compression, Reduction
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat

T = TypeVar("T")

_SIGNS_OF_A_LOST_PEER = ("Horovod has been shut down", "gloo/transport")


class _PendingSum(PendingSum):
    def __init__(self, tensor: Tensor, name: str) -> None:
        # Horovod would average by default, even integers.
        self._handle = hvd.allreduce_async(tensor, name=name, op=hvd.Sum)

    def is_ready(self) -> bool:
        return hvd.poll(self._handle)

    def result(self) -> Tensor:
        return hvd.synchronize(self._handle)


class _Channel(Channel):
    """Sums a gradient bucket through a Horovod DistributedOptimizer, whose only parameter has the bucket as its
    gradient.

    Horovod wraps an optimizer by building a new one from the parameter groups alone, which loses its state, its
    constructor's arguments and its link to a GradScaler. So a dummy optimizer that never steps is wrapped, and the real
    one is left as it is.
    """

    def __init__(self, flat: Tensor, name: str, reduction: Reduction) -> None:
        carrier = nn.Parameter(flat.new_zeros(1).expand_as(flat))
        carrier.grad = flat
        # With NCCL, Adasum is between hosts, and Horovod averages within each.
        averaged = hvd.local_size() if reduction.use_adasum and _adasum_by_host(flat.device) else 1
        self._optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([carrier]),
            named_parameters=[(name, carrier)],
            compression=Compression(reduction, hvd.size(), averaged_over=averaged),
            op=hvd.Sum,
        )
        if reduction.use_adasum:
            # Given to the constructor, Adasum would step inside the backward pass, which rules out clipping and
            # scalers.
            self._optimizer.op = hvd.Adasum
        # Autograd never reaches the carrier, so we call its hook ourselves. Horovod's own copy of the hook forms a
        # cycle through an autograd node, and would keep the bucket's memory for ever.
        self._hook, self._carrier = self._optimizer._make_hook(carrier), carrier
        self._optimizer._grad_accs.clear()

    def start(self) -> None:
        self._optimizer.set_backward_passes_per_step(1)  # in case memory ran out in the last attempt
        self._hook()

    def finish(self) -> None:
        self._optimizer.synchronize()

    def __del__(self) -> None:
        self._carrier.grad = None  # frees the bucket now, while Horovod's optimizer waits for the cycle collector


class _IntegerChannel(Channel):
    """Sums a bucket of integers with a plain allreduce, because a DistributedOptimizer can send only gradients."""

    def __init__(self, flat: Tensor, name: str) -> None:
        self._flat, self._name = flat, name

    def start(self) -> None:
        self._handle = hvd.allreduce_async_(self._flat, name=self._name, op=hvd.Sum)

    def finish(self) -> None:
        hvd.synchronize(self._handle)


def _adasum_by_host(device: torch.device) -> bool:
    return device.type == "cuda" and bool(hvd.nccl_built())


def _require_adasum(device: torch.device) -> None:
    if not hvd.mpi_enabled():
        raise InputError("--use-adasum needs MPI, and this job runs on Gloo. Launch with horovodrun --mpi.")
    by_host = _adasum_by_host(device)
    if by_host and not hvd.is_homogeneous():
        raise InputError("--use-adasum needs the same number of GPUs on every host. Change -H, or leave it out.")
    parties = hvd.cross_size() if by_host else hvd.size()
    if parties.bit_count() != 1:
        raise InputError(
            f"--use-adasum needs a power of two of {'hosts' if by_host else 'workers'}, and there are {parties}. "
            f"Use {1 << parties.bit_length() - 1}, or leave it out."
        )


class HorovodCluster(Cluster):
    """A job whose workers communicate through Horovod, over MPI or Gloo. It may be elastic."""

    def __init__(self, comm: Any = None) -> None:
        self.elastic, self.comm = launcher.is_elastic(), comm
        if comm is not None:
            if not hvd.mpi_built():
                raise InputError("comm= needs Horovod with MPI. Install MPI, then: hvdtrain install-horovod --force")
            if hvd.is_initialized():
                hvd.shutdown()
        if self.elastic:
            notification_manager.init()
            notification_manager.register_listener(self)
        self._fuses = os.environ.get("HOROVOD_FUSION_THRESHOLD") != "0"
        # The kernel that fills the fusion buffer multiplies every element by a double, even if that is 1.
        self.rounds_integers_on_gpus = self._fuses
        self._join()
        self._uses_mpi = hvd.mpi_enabled()
        self.engine = f"Horovod over {'MPI' if self._uses_mpi else 'Gloo'}"
        self.reduces_on_gpus = bool(hvd.cuda_built() or hvd.rocm_built())

    def _join(self) -> None:
        hvd.init(self.comm)
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        if self.comm is not None:  # all communicators of a job share its hosts' GPUs and cores
            self.local_rank, self.local_size = launcher.local_rank(), launcher.local_size()
            self.group = f"-rank{self.gather(launcher.rank())[0]}"
        # Timing decides which tensors Horovod fuses, and a tensor's place in the fused buffer decides the order of
        # additions.
        self.sums_in_fixed_order = self.size <= 2 or not self._fuses

    def start_sum(self, tensor: Tensor, name: str) -> PendingSum:
        return _PendingSum(tensor, name)

    def _gather_bytes(self, mine: Tensor) -> Tensor:
        return hvd.allgather(mine, name="gather")

    def prepare(self, name: str, reduction: Reduction, device: torch.device) -> None:
        if reduction.use_adasum and (self.size > 1 or self.elastic):
            _require_adasum(device)

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        if flat.dtype == torch.int64:
            return _IntegerChannel(flat, f"{name}.{bucket}")
        return _Channel(flat, f"{name}.{bucket}", reduction)

    def _broadcast_tensors(self, tensors: list[Tensor], root: int) -> None:
        hvd.broadcast_parameters([(f"tensor.{index}", x) for index, x in enumerate(tensors)], root)

    def run(self, attempt: Callable[[], T]) -> T:
        # hvd.elastic.run would skip the synchronisation after a graceful shrink. Here every attempt
        # begins alike, so workers that survive and workers that join run the same collectives.
        while self.elastic:
            with contextlib.suppress(hvd.HorovodInternalError, Regroup):
                return attempt()
            self._regroup()
        return attempt()

    @heartbeat.doing("patient", "waiting for the launcher to regroup the workers")
    def _regroup(self) -> None:
        self.members_changed = False
        hvd.shutdown()
        self._join()

    def on_hosts_updated(self, _timestamp: int, _change: int) -> None:
        """Records that an elastic job's hosts have changed. Horovod's notification thread calls it, on rank 0 only."""
        self.members_changed = True

    def is_peer_loss(self, error: BaseException) -> bool:
        return isinstance(error, hvd.HorovodInternalError)

    def network_fault(self, error: BaseException) -> str | None:
        return None if any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER) else str(error)

    def abort(self, exit_code: int) -> NoReturn:
        if self._uses_mpi:
            with contextlib.suppress(Exception):
                import mpi4py

                mpi4py.rc.initialize = False
                from mpi4py import MPI

                if not MPI.Is_finalized():
                    MPI.COMM_WORLD.Abort(exit_code)
        super().abort(exit_code)
