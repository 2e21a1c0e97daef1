"""Inputs past their limits, each refused in a process that could not hold what they claim."""

import gzip
import json
import struct
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
import torchvision

from hvdtrain.run.fitting import _activation_bytes
from hvdtrain.system import limits
from tests.support import jobs, needs, pictures

CASES = {
    "--config huge": "larger than the limit of 1 MiB",
    "--config /dev/zero": "larger than the limit of 1 MiB",
    "--config nested.yaml": "deeper than the limit of 64",
    "--config aliases.yaml": "a list where a setting's name should be",
    "--data d --classes huge": "larger than the limit of",
    "--data d --classes many.txt": "the limit of 5,000,000 classes",
    "--data d --classes nested.json": "deeper than the limit of 64",
    "--data d --train-labels huge": "larger than the limit of",
    "--data d --train-labels nested.json": "deeper than the limit of 64",
    "--data d --train-labels wide.csv": "the limit of 1,048,576 characters",
    "--data idx-past-the-limit": "the limit is 16 GiB",
    "--data idx-lying": "is cut short",
    "--data idx-too-large-here": "memory at hand",
    "--data idx-longer": "is cut short, or is not an IDX file",
    "--data member.tar": "and the limit is 1 GiB",
    "--data header.tar": "and the limit is 1 MiB",
    "--data nested.tar": "deeper than the limit of 4",
    "eval --val-dir big-image --arch small_cnn --weights w.pt": "and the limit is 1 GiB",
    "eval --data d --weights bomb.pt": "memory at hand",
    "--data d --num-classes 1000000000": "the limit is 5,000,000",
    "--data d --num-classes 4000000": "memory at hand. Lower --num-classes",
    "--data d --image-size 100000": "the limit is 16,384",
    "--data d --image-size 8000": "memory at hand. Lower --batch-size or --image-size",
    "--data d --image-size 1000 --batch-size 24": "memory at hand. Lower --batch-size",
    "--data d --image-size 2000 --train-size 32 --val-batch-size 1000": "memory at hand. Lower --val-batch-size",
    "--data d --repeats 100000": "the limit is 1,024",
    "--data d --loader-workers 100000": "the limit is 1,024",
}


def sparse(path, start, size):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)


def write_inputs():
    pictures.data_set(Path("d"), val=6)
    sparse("huge", b"a\n", 8 << 30)
    aliases = "".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}], " for n in range(20))
    texts = {
        "nested.yaml": "lr: " + "[" * 100_000,
        "aliases.yaml": f"? [&a0 x, {aliases}]\n: 1\n",
        "nested.json": "[" * 1_000_000,
        "many.txt": "a\n" * 6_000_000,
        "wide.csv": "red0.jpg" + ",0" * 1_000_000,
    }
    pictures.write(".", texts)
    for name, shape, content in (
        ("past-the-limit", (2**32 - 1,) * 3, b""),
        ("lying", (10**7, 28, 28), bytes(1000)),
        ("longer", (24, 12, 12), bytes(100 << 20)),
    ):
        header = b"\0\0\x08\x03" + struct.pack(">3I", *shape)
        (pictures.idx_folder(Path(f"idx-{name}")) / "train-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(header + content, 1)
        )
    path = pictures.idx_folder(Path("idx-too-large-here"), "") / "train-images-idx3-ubyte"
    sparse(path, b"\0\0\x08\x03" + struct.pack(">3I", 10**7, 28, 28), 16 + 784 * 10**7)
    for name, kind in (("member.tar", tarfile.REGTYPE), ("header.tar", tarfile.XHDTYPE)):
        member = tarfile.TarInfo("a.jpg")
        member.size, member.type = 7 << 30, kind
        sparse(name, member.tobuf(tarfile.USTAR_FORMAT), 8 << 30)
    nested = pictures.tar({"a.jpg": pictures.coloured("red")})
    for _ in range(10):
        nested = pictures.tar({"inner.tar": nested})
    Path("nested.tar").write_bytes(nested)
    pictures.class_folders(Path("big-image"))
    sparse("big-image/red/big.jpg", b"\xff\xd8\xff", 8 << 30)
    with zipfile.ZipFile("bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bomb/data/0", b"0")
        archive.filelist[0].file_size = 50 << 30


@pytest.mark.launch
def test_each_input_past_its_limit_is_refused_by_name_under_a_cap_on_memory():
    write_inputs()
    jobs.run(jobs.python("tests.workers.capped", json.dumps(list(CASES))))
    outcomes = json.loads(Path("outcomes.json").read_text())
    for case, message in CASES.items():
        code, said, _ = outcomes[case]
        assert (code, message in said, len(said.splitlines())) == (2, True, 1), f"{case}: {said}"


def test_the_lower_bound_leaves_out_what_fused_attention_never_makes():
    with torch.device("meta"):
        model = torchvision.models.vit_b_16(image_size=2048)
    tokens = (2048 // 16) ** 2
    assert 12 * 768 * 4 * tokens < _activation_bytes(model, (3, 2048, 2048), training=True) < 12 * 4 * tokens**2 * 2


def test_the_manual_has_every_limit():
    table = (needs.ROOT / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            assert (limits.shown(value) if name.endswith("BYTES") else f"{value:,}") in table, name
