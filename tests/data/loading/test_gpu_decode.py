import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.data.loading import gpu_decode
from hvdtrain.data.preparing import decoded_on_device
from hvdtrain.plan.steps import BatchRequest
from tests.support import pictures
from tests.support.needs import DEVICES


def both_ways(files, device, **settings):
    pictures.write("train", files)
    data = pictures.opened(train_dir="train", hold_out=0, image_size=64, resize_size=64, **settings)
    request = BatchRequest(np.arange(len(files)), np.arange(len(files), dtype=np.uint64))
    loaded = [
        (split, split.load(request)) for split in (data.train, decoded_on_device(data, torch.device(device)).train)
    ]
    return [split.to_device(batch, torch.device(device)) for split, batch in loaded], loaded[1][1]


def photos():
    files = {f"{'ab'[n % 2]}/{n}.jpg": pictures.encoded(pictures.photo(120, 90, n)) for n in range(6)}
    others = {"grey": ("L", "JPEG"), "cmyk": ("CMYK", "JPEG"), "png": ("RGB", "PNG")}
    for name, (mode, kind) in others.items():
        files[f"a/{name}.jpg"] = pictures.encoded(pictures.photo(120, 90).convert(mode), kind)
    return files


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_makes_the_loaders_crops(device):
    (usual, decoded), sent = both_ways(photos(), device)
    assert (len(sent.inputs.files), len(sent.inputs.ready)) == (7, 2)
    assert torch.equal(decoded.targets, usual.targets)
    grey_levels = (decoded.inputs - usual.inputs).abs().mean((1, 2, 3)) * 0.225 * 255
    assert grey_levels.max() < (0.5 if device == "cpu" else 3)  # nvJPEG interpolates colour in its own way


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "damage", [lambda jpeg: b"text", lambda jpeg: jpeg[: jpeg.index(b"\xff\xda") + 4] + b"\xff\xd9"]
)
def test_a_damaged_image_is_skipped_as_usual(device, damage):
    (usual, decoded), _ = both_ways(photos() | {"b/bad.jpg": damage(pictures.coloured("red"))}, device)
    assert (decoded.size, len(decoded.skipped)) == (9, 1)
    assert torch.equal(decoded.inputs, usual.inputs)


def train(small_images="--no-small-images"):
    flags = ["--data", str(pictures.data_set(Path("data"))), "--arch", "small_cnn", "--epochs", "2", "--gpu-decode"]
    assert main([*flags, "--device", "cpu", "-b", "4", small_images]) == 0


def test_decoding_is_off_the_training_thread_and_a_fallback_is_named(monkeypatch, capsys):
    threads, real = [], gpu_decode._decoded

    def decoded(files, device):
        threads.append(threading.current_thread().name)
        if len(threads) in (3, 4):
            raise RuntimeError("nvjpegDecodeBatched failed")
        return real(files, device)

    monkeypatch.setattr(gpu_decode, "_decoded", decoded)
    train()
    assert set(threads[1:]) == {"prefetch_0"}  # the first is the trial at the start
    assert capsys.readouterr().err.count("nvjpegDecodeBatched failed") == 1


def test_without_the_torchcodec_extra_the_flag_is_refused_and_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    with pytest.raises(InputError, match=r"--gpu-decode needs .*hvdtrain\[torchcodec\]"):
        both_ways({f"{name}/1.jpg": pictures.encoded(pictures.photo(120, 90), "JPEG") for name in "ab"}, "cpu")


def test_without_a_working_torchcodec_the_loaders_decode_and_a_notice_says_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    train()
    assert "--gpu-decode has no effect, and the loaders decode" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exif_rotate", [True, False])
def test_the_device_turns_photos_as_the_loaders_do(device, exif_rotate):
    files = {f"{'ab'[tag % 2]}/{tag}.jpg": pictures.tagged(pictures.photo(120, 90, tag), tag) for tag in range(1, 9)}
    (usual, decoded), sent = both_ways(files, device, exif_rotate=exif_rotate)
    assert len(sent.inputs.files) == 8
    grey_levels = (decoded.inputs - usual.inputs).abs().mean((1, 2, 3)) * 0.225 * 255
    assert grey_levels.max() < (0.5 if device == "cpu" else 3)


def test_small_images_are_left_to_the_loaders_with_a_notice(capsys):
    train("--small-images")
    assert "--gpu-decode has no effect: the images are small" in capsys.readouterr().err


def test_data_without_jpeg_files_is_refused():
    with pytest.raises(InputError, match="--gpu-decode is for JPEG files"):
        decoded_on_device(pictures.opened(data=pictures.idx_folder(Path("idx"))), torch.device("cpu"))
