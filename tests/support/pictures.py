"""Small image files, made by the tests."""

import gzip
import io
import struct
import tarfile
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from hvdtrain import TrainConfig
from hvdtrain.data.classes import Known
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run.data import open_images

COLOURS = {"blue": (20, 40, 220), "green": (30, 200, 50), "red": (230, 30, 20)}


def class_folders(root, per_class=4, classes=COLOURS, size=(40, 30)):
    """Each class's images are of its colour, so that a wrong label shows."""
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            colour = tuple(channel + number % 16 for channel in COLOURS[name])
            Image.new("RGB", size, colour).save(root / name / f"{name}{number}.jpg", quality=95)
    return root


def data_set(root, train=8, val=3):
    class_folders(root / "train", train)
    class_folders(root / "val", val)
    return root


def photo(width, height, seed=0):
    """Smooth shapes with some fine detail."""
    chance = np.random.default_rng(seed)
    coarse = Image.fromarray(chance.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    detail = chance.integers(-6, 7, (height, width, 1))
    return Image.fromarray((np.asarray(coarse) + detail).clip(0, 255).astype(np.uint8))


def tagged(upright, orientation, kind="JPEG", **options):
    """The file that a camera held that way would write. With its EXIF tag applied, it shows `upright`."""
    turn = Image.Transpose
    undo = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 4: turn.FLIP_TOP_BOTTOM, 5: turn.TRANSPOSE}
    undo |= {6: turn.ROTATE_90, 7: turn.TRANSVERSE, 8: turn.ROTATE_270}
    tags = Image.Exif()
    tags[0x0112] = orientation
    return encoded(upright.transpose(undo[orientation]) if orientation in undo else upright, kind, exif=tags, **options)


def write_idx(path, array):
    raw = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


def idx_folder(root, suffix=".gz"):
    root.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 24), ("t10k", 9)):
        labels = np.arange(count) % 3
        write_idx(root / f"{split}-labels-idx1-ubyte{suffix}", labels)
        write_idx(root / f"{split}-images-idx3-ubyte{suffix}", np.ones((count, 12, 12)) * 100 * labels[:, None, None])
    return root


def encoded(image, kind="JPEG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def heic(image):
    pillow_heif.from_pillow(image).save(content := io.BytesIO(), quality=-1, chroma=444)
    return content.getvalue()


def coloured(name):
    return encoded(Image.new("RGB", (40, 30), COLOURS[name]), quality=95)


def tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def mask():
    image = Image.new("L", (40, 30))
    image.paste(255, (5, 5, 20, 20))
    return encoded(image, "PNG")


def write(root, files):
    """Files by their path below `root`. A colour's name stands for a JPEG of that colour."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content if isinstance(content, bytes) else coloured(content) if content in COLOURS else content.encode()
        )


def opened(training=True, known_classes=None, **settings):
    config = TrainConfig(**{"image_size": 8, "resize_size": 8} | settings)
    return open_images(config, training=training, known=Known(known_classes))


def assert_right(data, train, val, names=None):
    """`names` has each colour's class, in index order."""
    names = names or {colour: colour for colour in COLOURS}
    assert data.classes == list(names.values())
    for split, count in (("train", train), ("val", val)):
        pairs = seen(data, split) if getattr(data, split) else []
        assert len(pairs) == count
        assert all(names[colour] == label for colour, label in pairs)


def seen(data, split):
    """For each image as it is loaded: the colour of its pixels, and the name of its class."""
    split = getattr(data, split)
    batch = split.load(BatchRequest(np.arange(len(split))))
    distances = abs(batch.inputs.float().mean((1, 2)).numpy()[:, None] - np.array(list(COLOURS.values()))).sum(2)
    return [
        ([*COLOURS][near], data.classes[target])
        for near, target in zip(distances.argmin(1), batch.targets, strict=True)
    ]
