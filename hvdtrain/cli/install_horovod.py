"""The `hvdtrain install-horovod` command, which builds Horovod for the installed PyTorch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import Parser


def main(words: Sequence[str]) -> int:
    parser = Parser("install-horovod")
    parser.add_argument("--gpu", action=argparse.BooleanOptionalAction, help="build with NCCL (if there is a GPU)")
    parser.add_argument("--sdist", type=Path, metavar="FILE", help="horovod-0.28.1.tar.gz, to work offline")
    parser.add_argument("--force", action="store_true", help="build afresh, and replace even a working Horovod")
    options = parser.parse(words)
    from hvdtrain.install.installer import install

    install(**options)
    return 0
