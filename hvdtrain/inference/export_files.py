"""Puts a finished export in its place: a file that replaces only an earlier export, or a new or empty folder."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors

from hvdtrain.errors import InputError, extra
from hvdtrain.system import files
from hvdtrain.system.outputs import Output

KEY = "hvdtrain"  # under which each format holds the model's description


class ExportedFile:
    def __init__(self, path: Path) -> None:
        self._path, self._output = path, Output(path, "--output", "an export", _is_export)

    def require_free(self, inputs: Iterable[str]) -> None:
        self._output.require_free(inputs)

    def put_in_place(self, trial: Path) -> None:
        """Moves a finished export out of its scratch folder. A large ONNX model has its tensors in a second file."""
        self._output.require_free()
        for written in [path for path in trial.parent.iterdir() if path != trial]:
            place = self._output.target.with_name(written.name)
            Output(place, "The export's second file", "part of an export", self._is_used_by_export).put_in_place(
                written
            )
        self._output.put_in_place(trial)

    def _is_used_by_export(self, path: Path) -> bool:
        tensors = _onnx_model(self._path).graph.initializer
        return any(entry.value == path.name for tensor in tensors for entry in tensor.external_data)


class ExportedFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def require_free(self, _inputs: Iterable[str] = ()) -> None:
        """Refuses a place that is anything but a missing or an empty folder, which therefore holds no input either."""
        files.require_writable(self._path)
        with files.writing(self._path):
            if self._path.exists() and (not self._path.is_dir() or any(self._path.iterdir())):
                raise InputError(f"{self._path} is not an empty folder. Delete it, or choose another --output.")

    def put_in_place(self, trial: Path) -> None:
        """Renames the finished export to its folder. If two exports aim at one folder, the second one fails."""
        for written in trial.rglob("*"):
            files.sync(written)
        files.put_in_place(trial, Path(os.path.realpath(self._path)))


def _is_export(path: Path) -> bool:
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            return KEY in (file.metadata() or {})
    if path.suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{KEY}") for name in archive.namelist())
    return any(entry.key == KEY for entry in _onnx_model(path).metadata_props)


def _onnx_model(path: Path) -> Any:
    return extra("onnx", "onnx", "ONNX").load(path, load_external_data=False)
