"""Defines the file in which `hvdtrain calibrate` stores what it has measured, and reads that file."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from hvdtrain.errors import InputError
from hvdtrain.forecast.scaling import traffic
from hvdtrain.system import files, limits

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_SHORTEST_TRANSFER = 0.1  # as a share of an allreduce's fixed time


class Worker(BaseModel):
    host: str
    device: str
    gflops: Positive
    images_per_s: Positive  # read and decoded by one process
    compute_slowdown: Positive | None = None  # if it is a straggler: how many times as long as the others it takes
    read_slowdown: Positive | None = None


class Allreduce(BaseModel):
    bytes: Annotated[int, Field(gt=0)]
    seconds: Positive


class Calibration(BaseModel):
    format_version: Literal[1]
    engine: str
    workers: Annotated[list[Worker], Field(min_length=1)]
    allreduces: Annotated[list[Allreduce], Field(min_length=1)]  # from the smallest to the largest

    @property
    def fixed_seconds(self) -> float:
        """The time that an allreduce takes however small it is. Under Horovod, most of it is the wait for a cycle."""
        return min(allreduce.seconds for allreduce in self.allreduces)

    @property
    def latency(self) -> float:
        """The seconds that each doubling of the workers adds to an allreduce, however small."""
        return self.fixed_seconds / math.log2(len(self.workers))

    @property
    def bandwidth(self) -> float:
        """The bus bandwidth of the largest allreduce. If that cannot be told, its whole time gives a lower bound."""
        largest = self.allreduces[-1]
        return self.bandwidth_of(largest) or traffic(largest.bytes, len(self.workers)) / largest.seconds

    def bandwidth_of(self, allreduce: Allreduce) -> float | None:
        """Returns an allreduce's bus bandwidth, as NCCL's tests call it, which does not depend on the worker count.

        The fixed time moves no bytes, so it is left out. Returns None if too little remains to tell from its jitter.
        """
        transfer = allreduce.seconds - self.fixed_seconds
        if transfer < _SHORTEST_TRANSFER * self.fixed_seconds:
            return None
        return traffic(allreduce.bytes, len(self.workers)) / transfer


def read(path: str) -> Calibration:
    try:
        return Calibration.model_validate_json(files.read_text(path, "--calibration", limits.CALIBRATION_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise InputError(
            f"--calibration {path} is not what this version's `calibrate` writes ({where}{first['msg']}). Run it anew."
        ) from None
