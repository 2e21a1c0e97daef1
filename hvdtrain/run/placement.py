"""Puts a run's model on its device."""

from functools import partial

from torch import nn

from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Data
from hvdtrain.run import memory_format, task_assembly
from hvdtrain.run.request import Request


def place(request: Request, config: TrainConfig, model: nn.Module, data: Data, prefetcher: Prefetcher) -> None:
    """Moves the model and the user's loss to the device, in the memory format that all workers agree on."""
    team, overrides, hardware = request.team, request.overrides, prefetcher.hardware
    with team.guard():
        model.to(hardware.device)
        if isinstance(overrides.loss, nn.Module):
            overrides.loss.to(hardware.device)
        memory_format.choose(
            model,
            task_assembly.plain_task(config, overrides, data, hardware.device),
            data.train or data.val,
            prefetcher,
            asked=config.channels_last,
            needs_trial=overrides.model is not None or ":" in config.arch,
        )
    # A worker with an empty stream has nothing to try the model on, and the gradients must have one layout on all.
    hardware.channels_last = all(team.gather(hardware.channels_last))
    team.each(partial(hardware.lay_out_model, model))
