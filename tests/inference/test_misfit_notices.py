"""`eval` and `predict` say so when the images or the flags would spoil a model's answers."""

from pathlib import Path

import pytest

from hvdtrain.cli import main
from tests.support import jobs, pictures

ALONE = ["--loader-workers", "0"]


def train(*flags):
    pictures.data_set(Path("data"))
    assert main([*ALONE, "--data", "data", "--arch", "small_cnn", "--epochs", "1", "--output", "run", *flags]) == 0


def notes_of(line, capsys):
    capsys.readouterr()
    assert main([*line.split(), "--weights", "run", *ALONE]) == 0
    return capsys.readouterr().err


def with_alpha(folder, alpha):
    for name in pictures.COLOURS:
        image = pictures.photo(40, 30, len(name))
        image.putalpha(alpha)
        pictures.write(folder, {f"{name}/1.png": pictures.encoded(image, "PNG")})


def test_an_rgb_model_does_not_take_a_band_of_data_for_transparency_in_silence(capsys):
    train()
    with_alpha("infrared", 40)
    with_alpha("opaque", 255)
    for line in ("eval --val-dir infrared", "eval --val-dir infrared --channels 3", "predict infrared --output p.csv"):
        assert "as in --bands 1 2 3" in notes_of(line, capsys)
    assert "alpha" not in notes_of("eval --val-dir infrared --bands 1 2 3 --output picked", capsys)
    assert "alpha" not in notes_of("eval --val-dir opaque --output plain", capsys)
    (picked,), (plain,) = (jobs.records(name, "validation") for name in ("picked", "plain"))
    assert picked["loss"] == pytest.approx(plain["loss"])


@pytest.mark.parametrize(("flags", "is_noted"), [("", True), ("--hflip 0", True), ("--hflip 0.5", False)])
def test_flip_tta_is_noted_for_small_images_unless_their_run_has_flipped_them(flags, is_noted, capsys):
    train(*flags.split())
    for line in ("eval --data data --flip-tta", "predict data/val --output p.csv --flip-tta"):
        assert ("leave out --flip-tta" in notes_of(line, capsys)) == is_noted
    assert "--flip-tta" not in notes_of("eval --data data", capsys)
