"""Works out from the measured times of its steps what limits a run's speed, and what would help."""

import math
import statistics
from collections.abc import Sequence

from hvdtrain.run.assembly import Components
from hvdtrain.step.meter import Reading

_WORTH_MENTIONING = 0.15  # of the time
# A worker is slow when it takes this much longer than the others, in so many readings, over so many seconds.
SLOWER, _READINGS, _SECONDS = 1.25, 3, 5.0


def slowest(paces: Sequence[float]) -> tuple[int, float] | None:
    """Finds a worker that clearly takes longer for an image than the others. Returns its rank, and by what factor."""
    busy = sorted((pace, rank) for rank, pace in enumerate(paces) if pace)
    if len(busy) < 2:
        return None
    ratio = busy[-1][0] / statistics.median(pace for pace, _ in busy[:-1])
    return (busy[-1][1], ratio) if ratio > SLOWER else None


class Bottleneck:
    """Adds up how long a run waits for data and for communication, and watches for one slow worker."""

    def __init__(self) -> None:
        self._images, self._seconds = 0, 0.0
        self._data = self._communication = 0.0
        self._is_warm = False
        self._streak: list[tuple[int, float, float]] = []  # rank, ratio, seconds
        self._named: set[int] = set()  # the ranks that a notice has called slow
        self._slow: str | None = None

    @property
    def images_per_s(self) -> float:
        """The run's speed since its first steps, or 0 if it has taken no others."""
        return self._images / self._seconds if self._seconds else 0.0

    def add(self, reading: Reading, hosts: Sequence[str]) -> str | None:
        """Counts the times of some steps. Returns a notice the first time that a worker has proved to be slow."""
        if not self._is_warm:  # the first steps compile, tune and start loaders
            self._is_warm = True
            return None
        self._images += reading.images
        self._seconds += reading.seconds
        self._data += reading.data_wait * reading.seconds
        self._communication += reading.communication_wait * reading.seconds
        found = slowest(reading.paces)
        if not found:
            # One even reading halves the record of a slow worker, and does not clear it.
            del self._streak[: math.ceil(len(self._streak) / 2)]
            self._slow = self._slow if len(self._streak) >= _READINGS else None
            return None
        rank, ratio = found
        self._streak = [*(entry for entry in self._streak[-999:] if entry[0] == rank), (rank, ratio, reading.seconds)]
        lengths = sorted(seconds for _, _, seconds in self._streak)
        if len(lengths) < _READINGS or sum(lengths[:-1]) < _SECONDS:  # without the longest, which may be one stall
            return None
        usual = statistics.median(ratio for _, ratio, _ in self._streak)
        self._slow = (
            f"Worker {rank} on {hosts[rank]} takes {usual:.1f} times as long as the others, who wait for it. "
            "Check its device, its disk, and what else runs there."
        )
        if rank in self._named:
            return None
        self._named.add(rank)
        return self._slow

    def verdict(self, components: Components, utilisation: float) -> list[str]:
        """Returns a line for the closing summary that says what has limited the run's speed, and what to try."""
        if not self._seconds:
            return []
        data, communication = self._data / self._seconds, self._communication / self._seconds
        shares = f"data {data:.0%}, compute {1 - data - communication:.0%}, communication {communication:.0%}"
        if max(data, communication) < _WORTH_MENTIONING:
            limit, advice = "Compute", _for_compute(components)
        elif self._slow:
            limit, advice = "One worker", self._slow
        elif data >= communication:
            limit, advice = "Data", _for_data(components)
        elif utilisation < 1 - _WORTH_MENTIONING:
            limit, advice = "Uneven work", "Make the global batch a multiple of batch size x workers."
        else:
            limit, advice = "Communication", _for_communication(components)
        return [f"{limit} limits this run ({shares}). {advice}"]


def _try(*remedies: str | bool | None) -> str:
    *first, last = (remedy for remedy in remedies if isinstance(remedy, str))
    return f"Try {', '.join(first)}{' or ' if first else ''}{last}."


def _for_compute(components: Components) -> str:
    on_gpu = components.hardware.device.type == "cuda"
    return _try(
        on_gpu and components.hardware.precision == "fp32" and "--precision auto",
        on_gpu and not components.config.compile and "--compile",
        "more workers" if on_gpu else "more workers, or GPUs",
    )


def _for_data(components: Components) -> str:
    on_gpu, files = components.hardware.device.type == "cuda", components.data.stored_as
    could_decode_on_gpu = on_gpu and files in ("files", "jpeg pack") and not components.config.small_images
    loaders = components.prefetcher.processes
    return _try(
        files == "files" and "`hvdtrain pack`",
        files == "jpeg pack" and "`hvdtrain pack --raw`",
        could_decode_on_gpu and not components.config.gpu_decode and "--gpu-decode",
        f"{f'more than {loaders} --loader-workers' if loaders else '--loader-workers 1'}, if cores are free",
    )


def _for_communication(components: Components) -> str:
    return _try(
        not components.config.fp16_allreduce and components.hardware.device.type == "cuda" and "--fp16-allreduce",
        "a larger --batch-size",
        f"--batches-per-allreduce {2 * components.config.batches_per_allreduce} in a new run",
    )
