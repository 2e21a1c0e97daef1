"""Gives a dry run a run's folder that refuses whatever the real one would, and is never written to."""

import errno
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from hvdtrain.config import TrainConfig
from hvdtrain.errors import InputError
from hvdtrain.run.bucket_folder import download_run
from hvdtrain.run.folder import RunFolder
from hvdtrain.storage.lease import Lease
from hvdtrain.storage.stores import locate_output
from hvdtrain.system.address import Address, is_address


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


class _OnDisk(RunFolder):
    def _take_lock(self) -> None:
        """Checks that the folder's lock is free without taking it, since the real job may start meanwhile."""
        with self.disk_errors(InputError):
            self._lock.probe()

    def begin(self, config: TrainConfig, unknown: Collection[str] = ()) -> None:
        with self.disk_errors(InputError):
            if (there := nearest_existing(self.path)) == self.path and not there.is_dir():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            tempfile.TemporaryFile(dir=there).close()
        self._files.require_no_inputs(config)


class _InBucket(RunFolder):
    def __init__(self, address: Address) -> None:
        self._store, self._folder = locate_output(address)
        self._scratch = tempfile.TemporaryDirectory()
        super().__init__(Path(self._scratch.name), shown=address)

    def _take_lock(self) -> None:
        if next(self._store.list(self._folder), None):
            Lease(self._store, self._folder).require_free(0)
            download_run(self._store, self._folder, self.path)

    def begin(self, config: TrainConfig, unknown: Collection[str] = ()) -> None:
        Lease(self._store, self._folder).require_writable()

    def close(self) -> None:
        super().close()
        self._scratch.cleanup()


def read_only_folder(output: str | Path, _lock_patience: float) -> RunFolder:
    return _InBucket(Address(output)) if is_address(output) else _OnDisk(Path(output))
