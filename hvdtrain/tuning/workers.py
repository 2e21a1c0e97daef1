"""Starts a trial's workers as Ray actors that join one Horovod job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdtrain.cluster import ending
from hvdtrain.cluster.ending import Failure
from hvdtrain.cluster.engines.network import interface_variables
from hvdtrain.config.schema import TrainConfig, given, layered
from hvdtrain.system.resources import quick_imports


class Worker:
    """A Ray actor that is one Horovod worker of a trial."""

    def place(self) -> tuple[str, list[str]]:
        """Returns the IP address of this actor's host, and the ids of the GPUs that Ray has given it."""
        return ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids()))

    def prepare(self, variables: dict[str, str], folder: Path, cores: int) -> None:
        """Sets the actor's environment variables and working folder, and then imports torch, which reads some
        of them.
        """
        os.environ.update(variables)
        self._cores, self._on_gpu = cores, "CUDA_VISIBLE_DEVICES" in variables
        with contextlib.suppress(OSError):  # so that relative paths mean what they do in the user's script
            os.chdir(folder)
        with quick_imports():
            import torch._dynamo  # noqa: F401
        if "HOROVOD_SIZE" in variables:
            for name, value in interface_variables(variables["HOROVOD_HOSTNAME"]).items():
                os.environ.setdefault(name, value)

    def train(self, function: Callable[..., Any] | None, config: TrainConfig, own: dict[str, Any]) -> Failure | None:
        """Runs the trial on this worker.

        It returns a failure that a restart would only repeat, and raises a lost peer.
        """
        from hvdtrain.cluster.placement import share_cores
        from hvdtrain.trainer import Trainer

        # Ray does not pin its actors to cores, so each would otherwise start loaders for the whole host.
        loaders = share_cores(self._cores, on_gpu=self._on_gpu, loaders=None)[1]
        config = layered([{"loader_workers": loaders}, given(config)])
        try:
            if function:
                function(config, **own)
            else:
                Trainer(config).fit()
        except Exception as error:
            if ending.cluster and ending.cluster.is_peer_loss(error):
                raise
            return Failure.of(error)
        return None


@contextlib.contextmanager
def started(count: int, bundle: dict[str, float], folder: Path) -> Iterator[list[Any]]:
    """Starts a trial's workers in its placement group, and yields them in rank order. Leaving the block kills them."""
    group = ray.util.get_current_placement_group()
    assert group
    actor: Any = ray.remote(Worker).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    )
    with contextlib.ExitStack() as cleanup:
        workers = [actor.remote() for _ in range(count)]
        for worker in workers:
            cleanup.callback(ray.kill, worker)
        places = ray.get([worker.place.remote() for worker in workers])
        places, workers = map(list, zip(*sorted(zip(places, workers, strict=True), key=lambda x: x[0]), strict=True))
        variables: list[dict[str, str]] = [{}]
        if count > 1:
            from hvdtrain.cluster.engines.rendezvous import meeting

            variables = cleanup.enter_context(meeting(ray.util.get_node_ip_address(), [host for host, _ in places]))
        for (host, own_gpus), mine in zip(places, variables, strict=True):
            if own_gpus:  # NCCL can use direct links only between GPUs that each worker sees
                mine["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[0] for other, gpus in places if other == host)
        cores = max(1, int(bundle["CPU"]))
        ray.get([worker.prepare.remote(mine, folder, cores) for worker, mine in zip(workers, variables, strict=True)])
        yield workers
