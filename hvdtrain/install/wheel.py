"""Reads what a Horovod wheel was built for, and copies wheels to and from the folder that a cluster's nodes share."""

import importlib.metadata
import json
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from hvdtrain.errors import InputError
from hvdtrain.install import patches
from hvdtrain.system import files

BUILD_AGAIN = "Build the wheel again, on a machine like this one: hvdtrain install-horovod --wheel DIR"
_KEEP_THE_NAME = "Keep the name that --wheel gave the file."


class Unsuitable(InputError):
    """A wheel cannot be used on this machine. The cause is worded to follow the wheel's name."""

    def __init__(self, path: Path, cause: str, remedy: str = BUILD_AGAIN) -> None:
        super().__init__(f"{path} {cause}\nNothing was installed. {remedy}")
        self.path, self.cause, self.remedy = path, cause, remedy


@dataclass(frozen=True)
class Wheel:
    """A Horovod wheel whose content is intact."""

    path: Path
    revision: str | None  # of hvdtrain's patches; None for a Horovod that hvdtrain did not build
    tags: frozenset[Tag]
    torch_version: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            name, version, _, tags = parse_wheel_filename(path.name)
        except InvalidWheelFilename:
            name = None
        if name != "horovod":
            raise Unsuitable(path, "is not named as a Horovod wheel is.", _KEEP_THE_NAME)
        try:
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"{member} has a wrong checksum")
                built_for = json.loads(archive.read("horovod/metadata.json"))
                has_its_name = f"horovod-{version}.dist-info/METADATA" in archive.namelist()
        except OSError as error:
            raise Unsuitable(path, f"cannot be read: {error.strerror}.", "Check its permissions and disk.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise Unsuitable(path, f"is damaged or incomplete ({error}).", "Copy it again.") from None
        if not has_its_name:
            raise Unsuitable(path, "holds another version than its name says.", _KEEP_THE_NAME)
        revision = version.local if (version.local or "").startswith("hvdtrain.") else None
        return cls(path, revision=revision, tags=tags, torch_version=built_for.get("pytorch"))

    def require_match(self) -> None:
        """Raises Unsuitable unless the wheel was built by this hvdtrain, for this Python, processor and torch."""
        if self.revision is None:
            raise Unsuitable(self.path, "was not built by hvdtrain, so it lacks the patches.")
        differences = []
        if self.revision != patches.revision():
            differences.append(f"another hvdtrain's patches ({self.revision}, and this one's are {patches.revision()})")
        if self.tags.isdisjoint(sys_tags()):
            ours = next(tag for tag in sys_tags() if tag.platform.startswith("linux"))
            differences.append(f"{_in_words(min(self.tags, key=str))} (this is {_in_words(ours)})")
        if self.torch_version != torch.__version__:
            differences.append(f"torch {self.torch_version} (this is torch {torch.__version__})")
        if differences:
            raise Unsuitable(self.path, f"was built with {' and '.join(differences)}.")

    def is_installed(self) -> bool:
        """Returns whether the installed Horovod has this wheel's very files. Different builds can share a version."""
        try:
            installed = importlib.metadata.distribution("horovod")
            with zipfile.ZipFile(self.path) as archive:
                names = [name for name in archive.namelist() if name.startswith("horovod/")]
                return all(Path(str(installed.locate_file(name))).read_bytes() == archive.read(name) for name in names)
        except (importlib.metadata.PackageNotFoundError, OSError):
            return False

    def copy_to(self, folder: Path, backends: Sequence[str]) -> Path:
        """Copies the wheel into a folder, and returns the copy.

        Its name gains the torch and the backends as a build tag, so that one folder can serve several kinds of node.
        """
        name, version, *_, python, abi, platform = self.path.name.split("-")
        torch_name = "".join(char for char in str(self.torch_version) if char.isalnum() or char == ".")
        build_tag = "_".join(["0", f"torch{torch_name}", *map(str.lower, backends)])  # it must begin with a digit
        copy = folder / "-".join([name, version, build_tag, python, abi, platform])
        with files.writing(copy, "--wheel"), self.path.open("rb") as original, files.replacing(copy) as draft:
            shutil.copyfileobj(original, draft)
        return copy


def _in_words(tag: Tag) -> str:
    """Turns cp311-cp311-linux_x86_64 into "Python 3.11 on x86_64"."""
    release = tag.abi.removeprefix("cp3")
    python = f"Python 3.{release}" if release != tag.abi else tag.interpreter
    return f"{python} on {tag.platform.removeprefix('linux_')}"


def offered(place: Path, *, gpu: bool) -> list[Path]:
    """Returns the wheels that --from names, which is one file or a folder. Those to be preferred come first."""
    try:
        if place.is_file():
            return [place]
        found = [path for path in sorted(place.iterdir()) if path.match("horovod-*.whl")]
    except FileNotFoundError:
        raise files.missing(place, "--from") from None
    except OSError as error:
        raise InputError(f"--from {place} cannot be read: {error.strerror}. Name a folder that you can list.") from None
    if not found:
        raise InputError(f"--from {place} holds no Horovod wheel. Build one with: hvdtrain install-horovod --wheel DIR")
    return sorted(found, key=lambda path: (("_nccl" in path.name) != gpu, "_mpi" not in path.name))
