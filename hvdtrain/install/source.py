"""Downloads Horovod's source distribution, and checks its SHA-256 against the published one."""

import hashlib
import shutil
import tarfile
import tempfile
from pathlib import Path

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.install.process import PIP, run, tail
from hvdtrain.system.resources import cache_folder

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
ARCHIVE = f"horovod-{VERSION}.tar.gz"
_HOW_TO_GET = f"pip download --no-deps --no-build-isolation --no-binary horovod horovod=={VERSION}"


def _is_published(archive: Path) -> bool:
    return archive.is_file() and hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256


def verify(archive: Path) -> None:
    if not _is_published(archive):
        problem = f"is not {ARCHIVE} (sha256 {SHA256})" if archive.is_file() else "is not a file"
        raise InputError(f"--sdist {archive} {problem}. Get it with: {_HOW_TO_GET}")


def download() -> Path:
    """Returns the path of Horovod's cached source archive. pip fetches it, so the user's index and proxy apply."""
    cached = cache_folder("horovod") / ARCHIVE
    if _is_published(cached):
        return cached
    with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
        # pip runs a source distribution's setup.py. Given the hash, it checks that first.
        wanted = Path(scratch, "requirements.txt")
        wanted.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        options = ("--no-deps", "--no-build-isolation", "--no-binary", "horovod")
        _, output = run(*PIP, "download", *options, "-r", wanted, "-d", scratch, timeout=900)
        if not _is_published(Path(scratch, ARCHIVE)):
            raise HvdtrainError(
                f"pip could not download {ARCHIVE}:\n{tail(output, 4)}\n"
                f"Check pip's index, or run `{_HOW_TO_GET}` elsewhere and pass the file with --sdist."
            )
        shutil.move(Path(scratch, ARCHIVE), cached)
    return cached


def unpack(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as tar:
        # Filters came with Python 3.11.4. The hash has already vouched for the members.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return folder / f"horovod-{VERSION}"
