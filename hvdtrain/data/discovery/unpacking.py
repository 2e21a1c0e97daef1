"""Refuses archives that cannot be read in place, with the command that unpacks them."""

import os
from collections.abc import Sequence

from hvdtrain.data.formats import archives
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import extension, quoted, some


def is_zip(name: str) -> bool:
    return extension(name) == ".zip"


def is_needed_for(file: Tree) -> bool:
    """Returns whether a file is a zip file or a compressed tar file of folders. A compressed shard is neither."""
    is_compressed = archives.is_archive(file.name) and not archives.is_read_in_place(file.name)
    return is_zip(file.name) or (is_compressed and not archives.is_shard(file))


def refusal(folder: Tree, names: Sequence[str], target: Tree | None = None) -> InputError:
    """Returns the error for archives in a folder. They are to be unpacked into `target`, or else where they are."""
    if not folder.disk_path:
        return InputError(f"{some(names)} in {folder} cannot be read in place. Download and unpack it first.")
    into = quoted(target or folder)
    steps = [f"mkdir -p {into}"] if target else []
    for name in names:
        path = quoted(folder / name)
        steps.append(f"python3 -m zipfile -e {path} {into}" if is_zip(name) else f"tar -xf {path} -C {into}")
    return InputError(
        f"{some(names)} cannot be read in place. Unpack with `{' && '.join(steps)}`, and then give --data {into}"
    )


def refusal_of_file(file: Tree) -> InputError:
    """Returns the error for one archive, which is to be unpacked into a folder of its own name."""
    return refusal(file.parent, [file.name], file.parent / os.path.splitext(file.name)[0].removesuffix(".tar"))
