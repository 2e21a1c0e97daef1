"""Captures the features that a model feeds to its head for each image, and writes them as .npz or Parquet."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from hvdtrain.errors import InputError, extra
from hvdtrain.models import heads
from hvdtrain.system.outputs import Output

Add = Callable[[list[str], NDArray[np.float32]], None]


@contextlib.contextmanager
def capturing(model: nn.Module, classes: int) -> Iterator[list[Tensor]]:
    """Yields a list that after each forward pass holds the input of the model's last layer, one row an image."""
    if not (head := heads.last_layer(model, classes)):
        raise InputError(f"The model has no linear layer with {classes} outputs, so it has no --embeddings to take.")
    last: list[Tensor] = []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        places = x.flatten(2).mT if isinstance(layer, nn.Conv2d) else x.reshape(len(x), -1, x.shape[-1])
        last[:] = [places.mean(1)]

    def require_kept(*_: object) -> None:
        if not last:
            raise InputError(f"The model does not call its last layer, {head[0]}, so it has no --embeddings to take.")

    with head[1].register_forward_pre_hook(keep), model.register_forward_hook(require_kept):
        yield last


def output(path: Path) -> Output:
    return Output(path, "--embeddings", "a file of embeddings", _holds_embeddings)


def _holds_embeddings(path: Path) -> bool:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["embeddings.npy", "files.npy"]
    return extra("pyarrow.parquet", "parquet", "Writing Parquet").read_schema(path).names == ["file", "embedding"]


def writing(path: Path) -> contextlib.AbstractContextManager[Add]:
    return _npz(output(path)) if path.suffix.lower() == ".npz" else _parquet(output(path))


@contextlib.contextmanager
def _npz(result: Output) -> Iterator[Add]:
    """Yields a function that adds rows to an .npz file. They wait on disk, since its header needs their number."""
    count = width = longest = 0
    folder = result.target.parent
    with tempfile.TemporaryFile(dir=folder) as values, tempfile.TemporaryFile("w+", dir=folder) as texts:

        def add(names: list[str], rows: NDArray[np.float32]) -> None:
            nonlocal count, width, longest
            count, width, longest = count + len(rows), rows.shape[1], max(longest, *map(len, names))
            values.write(rows.astype("<f4").tobytes())
            texts.writelines(json.dumps(name) + "\n" for name in names)

        yield add
        values.seek(0)
        texts.seek(0)
        with result.writing() as file, zipfile.ZipFile(file, "w") as archive:
            with _array(archive, "embeddings", "<f4", (count, width)) as member:
                shutil.copyfileobj(values, member)
            with _array(archive, "files", kind := f"<U{max(1, longest)}", (count,)) as member:
                for line in texts:
                    member.write(np.array(json.loads(line), kind).tobytes())


@contextlib.contextmanager
def _array(archive: zipfile.ZipFile, name: str, kind: str, shape: tuple[int, ...]) -> Iterator[Any]:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
        yield member


@contextlib.contextmanager
def _parquet(result: Output) -> Iterator[Add]:
    arrow, parquet = (extra(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    schema = arrow.schema([("file", arrow.string()), ("embedding", arrow.list_(arrow.float32()))])
    with result.writing() as file, parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:

        def add(names: list[str], rows: NDArray[np.float32]) -> None:
            lists = arrow.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1], rows.ravel())
            texts = [name.encode(errors="backslashreplace").decode() for name in names]
            writer.write_table(arrow.table([texts, lists], schema=schema))

        yield add
