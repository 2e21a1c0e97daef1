"""Applies the changes that Horovod 0.28.1 needs to its unpacked source, and names them by a hash."""

import hashlib
from pathlib import Path

from hvdtrain.errors import HvdtrainError
from hvdtrain.install import compile_patches, elastic_patches, nccl_patches, port_patches, runtime_patches

# These modules are copied into Horovod.
_ADDED = [Path(__file__).with_name(name) for name in ("elastic_hosts.py", "plain_data.py", "signing.py")]

# The order is part of the revision, and so of the version of every Horovod that users have built.
EDITS = compile_patches.EDITS + runtime_patches.EDITS + port_patches.EDITS + elastic_patches.EDITS + nccl_patches.EDITS


def revision() -> str:
    """Names this set of changes. It ends the built Horovod's version, as in 0.28.1+hvdtrain.r1a2b3c4d."""
    digest = hashlib.sha256(repr(EDITS).encode() + b"".join(path.read_bytes() for path in _ADDED))
    return f"hvdtrain.r{digest.hexdigest()[:8]}"


def apply(source: Path) -> None:
    for edit in EDITS:
        path = source / edit.file
        text = path.read_text(encoding="utf-8")
        if text.count(edit.old) != 1:
            raise HvdtrainError(f"Cannot patch {path}: {edit.old!r} should stand in it exactly once.")
        path.write_text(text.replace(edit.old, edit.new.replace("{}", edit.old)), encoding="utf-8")
    for path in _ADDED:
        (source / "horovod/runner/common/util" / path.name).write_bytes(path.read_bytes())
