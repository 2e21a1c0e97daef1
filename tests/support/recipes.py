"""Settings as a run would have them, without the run."""

from hvdtrain import TrainConfig
from hvdtrain.config.resolve import resolve
from hvdtrain.models.weights import Origin
from hvdtrain.run import defaults
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage


def resolved(workers=8, **given):
    config = TrainConfig(**given)
    return resolve(
        config, defaults.for_open_settings(config, Overrides(val_data=[]), Origin(), Storage()), workers, own_lr=False
    )
