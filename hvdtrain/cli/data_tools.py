"""Opens the data for `pack` and `check-data`, which run in one process and have no model."""

import contextlib
from collections.abc import Iterator

from hvdtrain.cli.parsing import require_alone
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.stalls.watchdog import watching
from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data
from hvdtrain.run.data import open_without_model
from hvdtrain.run.summary import passed_over
from hvdtrain.storage.access import Storage
from hvdtrain.system.notices import Notices
from hvdtrain.system.resources import usable_cores
from hvdtrain.system.terminal import note, say_lines

_WORTH_A_PROCESS = 1000  # images


@contextlib.contextmanager
def opened(
    config: TrainConfig, storage: Storage, *, may_overlap: bool = False
) -> Iterator[tuple[Data[ImageSplit], int]]:
    """Yields the data as training would open it, and the number of processes that should read it."""
    require_alone()
    with watching(Cluster(), config.stall_timeout):
        yield _described(config, open_without_model(config, storage, may_overlap=may_overlap))


def _described(config: TrainConfig, data: Data[ImageSplit]) -> tuple[Data[ImageSplit], int]:
    say_lines([f"Found {data.description}{passed_over(data)}"])
    notices = Notices()
    notices.extend(data.notices)
    notices.show_with(note)
    if config.loader_workers is not None:
        return data, config.loader_workers
    return data, min(usable_cores(), sum(len(split or ()) for split in (data.train, data.val)) // _WORTH_A_PROCESS)
