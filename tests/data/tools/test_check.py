from PIL import Image

from hvdtrain.cli import main
from tests.support.pictures import encoded, photo, write


def test_check_data_finds_what_was_planted(capsys):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {f"train/cat/{n}.png": encoded(photo(40, 30, n), "PNG") for n in range(9)}
    files |= {
        "train/dog/same.png": files["train/cat/0.png"],
        "train/dog/turned.jpg": encoded(photo(50, 60, 20), exif=turned),
        "train/dog/cut.jpg": encoded(photo(50, 60, 21))[:-200],
        "val/cat/copy.bmp": encoded(photo(40, 30, 4), "BMP"),
        "val/cat/own.png": encoded(photo(40, 30, 22), "PNG"),
    }
    write("d", files)
    assert main(["check-data", "d", "--loader-workers", "2"]) == 1
    report = capsys.readouterr().out
    assert [line.split() for line in report.splitlines()[1:4]] == [
        ["index", "training", "validation", "class"],
        ["0", "9", "2", "cat"],
        ["1", "3", "0", "dog"],
    ]
    for line in (
        "training: 12 images in 2 classes, from 3 (dog) to 9 (cat) a class",
        "short side: 30 to 50 px",
        "imbalanced: the largest class has 3.0 times the smallest",
        "EXIF rotation, which is applied: 1",
        "no images of: dog",
        "unreadable images: 1",
        "dog/cut.jpg: it is damaged",
        "validation images that are also training images: 1",
        "identical training images with different labels: 1",
    ):
        assert line in report
    assert any("val/cat/copy.bmp = " in line and line.endswith("train/cat/4.png") for line in report.splitlines())
    assert len(Image.open("contact-sheet.png").getcolors(1 << 24)) > 1000


def test_clean_data_passes(capsys):
    write(
        "d",
        {f"{name}/{n}.png": encoded(photo(9, 9, n + len(name) * 9), "PNG") for name in ("a", "bb") for n in range(3)},
    )
    assert main(["check-data", "--data", "d", "--sheet", "s.png"]) == 0
    report = capsys.readouterr().out
    assert "imbalanced" not in report and "in 2 classes, 2 in each" in report
