import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.data.decoding import decode
from hvdtrain.data.decoding.files import register_heif
from tests.support import jobs, needs
from tests.support.pictures import heic, opened, photo, write

BRIGHT = np.asarray(photo(24, 16)).copy()
BRIGHT[0, 0] = 255
PICTURES = {"day": BRIGHT, "night": BRIGHT // 8}


def stored(pixels, white, kind, dtype=np.uint16):
    values = pixels * (white / 255)
    values = np.ascontiguousarray(values.round() if np.issubdtype(dtype, np.integer) else values, dtype)
    if kind == "ppm":
        return b"P%d 24 16 65535\n" % (3 + values.ndim) + values.astype(">u2").tobytes()
    if kind == "png":
        return imagecodecs.png_encode(values)
    return imagecodecs.tiff_encode(values, photometric="rgb" if values.ndim == 3 else "minisblack")


def data_set(root, white, kind="png", dtype=np.uint16, channels=slice(None), count=1):
    for name, pixels in PICTURES.items():
        write(root, {f"{name}/{n}.{kind}": stored(pixels[..., channels], white, kind, dtype) for n in range(count)})
    return root


def pixels_of(root, **settings):
    split = opened(data=root, hold_out=0, **settings).train
    return [np.asarray(split.read(row)[0].image()).astype(int) for row in range(len(split))]


@pytest.mark.parametrize("channels", [slice(None), 0], ids=["colour", "grey"])
@pytest.mark.parametrize(
    ("white", "kind", "dtype"),
    [
        *((white, kind, np.uint16) for white in (255, 1023, 4095, 16383, 65535) for kind in ("png", "tif")),
        *((white, "tif", np.float32) for white in (1, 255, 4095)),
        (4095, "tif", np.int32),
        (4095, "ppm", np.uint16),
    ],
)
def test_a_picture_is_the_same_at_any_depth_and_a_dark_one_stays_dark(white, kind, dtype, channels):
    found = pixels_of(data_set("d", white, kind, dtype, channels))
    for actual, expected in zip(found, PICTURES.values(), strict=True):
        assert (actual == np.atleast_3d(expected[..., channels])).all()


def test_floats_that_overshoot_a_little_are_clipped():
    write("d", {"a/1.tif": stored(BRIGHT, 1, "tif", np.float32), "b/1.tif": stored(BRIGHT, 1.02, "tif", np.float32)})
    assert abs(pixels_of("d")[1] - (BRIGHT * 1.02).clip(0, 255)).max() < 1


@pytest.mark.parametrize(("white", "dtype"), [(1500, np.uint16), (9000, np.uint16), (40, np.float32), (-1, np.float32)])
def test_an_unclear_scale_is_asked_for(white, dtype):
    with pytest.raises(InputError, match="--pixel-range"):
        opened(data=data_set("d", white, "tif", dtype))
    found = pixels_of("d", pixel_range=sorted([0, white]))[0]
    assert abs(found - (BRIGHT if white > 0 else 255 - BRIGHT)).max() <= 1


@pytest.mark.parametrize(("white", "kind", "dtype"), [(65535, "png", np.uint16), (1, "tif", np.float32)])
def test_two_scales_in_one_data_set_are_refused(white, kind, dtype):
    write(data_set("d", 4095), {f"day/other.{kind}": stored(BRIGHT, white, kind, dtype)})
    with pytest.raises(InputError, match="Convert them to one"):
        opened(data="d")


def test_an_image_of_another_scale_that_the_sample_missed_is_not_clipped_in_silence():
    for content, chosen in ((stored(BRIGHT, 65535, "png"), (0, 1023)), (stored(BRIGHT, 255, "tif", np.float32), None)):
        with pytest.raises(decode.Unreadable, match="--pixel-range"):
            decode.open_picture(content, rotate=False, pixel_range=chosen)


def test_checkpoints_packs_and_exports_remember_the_range(capsys):
    data_set("d", 4095, count=4)
    quick = ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--loader-workers", "0"]
    assert main(["pack", "d", "packed", "--size", "16"]) == 0
    for source in ("d", "packed"):
        assert main(["--data", source, *quick, "--output", f"run-{source}"]) == 0
        assert jobs.load(Path(f"run-{source}/last.pt"))["settings"]["pixel_range"] == (0, 4095)
    assert main(["export", "--weights", "run-d/last.pt", "--output", "m.safetensors"]) == 0
    # Alone, this dark picture would pass for one of 10 bits.
    write(
        ".",
        {"dim/a.png": stored(BRIGHT, 1000, "png"), "same/a.png": stored(BRIGHT, 1000 / 4095 * 255, "png", np.uint8)},
    )
    for name in ("dim", "same"):
        assert main(["predict", name, "--weights", "m.safetensors", "--output", f"{name}.csv"]) == 0
    dim, same = (float(Path(f"{name}.csv").read_text().split(",")[-2]) for name in ("dim", "same"))
    assert dim == pytest.approx(same, abs=1e-4)
    assert main(["eval", "--weights", "run-d/last.pt", "--val-dir", data_set("deeper", 65535)]) == 2
    assert "trained with --pixel-range 0 4095" in capsys.readouterr().err


@pytest.mark.parametrize("was_tested", [True, False])
def test_a_finished_run_keeps_the_range_of_its_weights_and_scores(was_tested, capsys):
    test = ["--test-dir", data_set("t", 4095, "tif")]
    run = ["--data", data_set("d", 4095, count=4), *(test if was_tested else []), "--output", "run"]
    run += ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--loader-workers", "0"]
    assert main(run) == 0
    before = Path("run/last.pt").read_bytes()
    assert main([*run, *test, "--pixel-range", "0", "16383"]) == 2
    assert "has finished with another --pixel-range" in capsys.readouterr().err
    assert main([*run, "--pixel-range", "0", "4095"]) == main(run) == 0
    assert Path("run/last.pt").read_bytes() == before


def test_weights_from_before_the_range_see_16_bits_as_they_did(capsys, monkeypatch):
    monkeypatch.syspath_prepend(needs.ROOT / "tests/release")  # for its --arch
    weights = needs.ROOT / "tests/fixtures/release-1/export.safetensors"
    answers = []
    for flags in ([], ["--pixel-range", "65535"], ["--pixel-range", "4095"]):
        assert main(["predict", data_set("d", 4095), "--weights", str(weights), "--arch", "programs:net", *flags]) == 0
        answers.append(Path("predictions.csv").read_text())
    assert answers[0] == answers[1] != answers[2]
    assert "trained with 16 bits as 0 to 65535" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_high_bit_depth_without_its_extra_names_it_and_is_neither_unreadable_nor_cut_to_8_bits(monkeypatch, kind):
    data_set("d", 4095, kind)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match=r"hvdtrain\[imagecodecs\]"):
        opened(data="d", hold_out=0)
    with pytest.raises(InputError, match=r"hvdtrain\[imagecodecs\]"):
        decode.open_picture(stored(BRIGHT, 4095, kind), rotate=True)


def test_8_bits_and_ppm_need_no_imagecodecs(monkeypatch):
    files = [stored(BRIGHT, 255, "png", np.uint8), stored(BRIGHT, 255, "tif", np.uint8), stored(BRIGHT, 65535, "ppm")]
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for file in files:
        assert np.array_equal(decode.open_picture(file, rotate=True).image(), BRIGHT)


def test_heic_without_its_extra_names_it(monkeypatch):
    write("d", {"a/1.HEIC": heic(photo(32, 32)), "b/1.jpg": "red"})
    register_heif.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"hvdtrain\[heic\]"):
        opened(data="d")
