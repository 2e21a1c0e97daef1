"""The `hvdtrain install-horovod` command, which builds Horovod for the installed PyTorch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import Parser
from hvdtrain.errors import InputError
from hvdtrain.system.address import is_address, require_local


def main(words: Sequence[str]) -> int:
    parser = Parser("install-horovod")
    parser.add_argument("--gpu", action=argparse.BooleanOptionalAction, help="build with NCCL (if there is a GPU)")
    parser.add_argument("--sdist", type=Path, metavar="FILE", help="horovod-0.28.1.tar.gz, to work offline")
    parser.add_argument("--force", action="store_true", help="build afresh, and replace even a working Horovod")
    half = parser.add_mutually_exclusive_group()
    half.add_argument("--wheel", metavar="DIR", help="only build, and leave the wheel here for other nodes")
    half.add_argument("--from", metavar="DIR", help="install a wheel from --wheel, with no compiler")
    options = parser.parse(words)
    destination, place = options.pop("wheel"), options.pop("from")
    _require_usable(destination, place, options["sdist"])
    from hvdtrain.install import installer

    if destination:
        installer.build_for_nodes(Path(destination), **options)
    elif place:
        installer.install_from(Path(place), gpu=options["gpu"], force=options["force"])
    else:
        installer.install(**options)
    return 0


def _require_usable(destination: str | None, place: str | None, sdist: Path | None) -> None:
    for flag, value in (("--wheel", destination), ("--from", place)):
        if value == "":  # as from a shell variable that is not set
            raise InputError(f"{flag} is empty. Name a folder.")
    if destination:
        require_local(destination, "--wheel")
    if is_address(place):
        raise InputError(f"--from {place} is an address, but must be on a disk. Download the wheel first.")
    if place and sdist:
        raise InputError("--from builds nothing, so it has no use for --sdist. Leave that out.")
