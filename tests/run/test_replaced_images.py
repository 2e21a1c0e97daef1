"""A resume notices image files that have been replaced under their old names."""

from pathlib import Path

from hvdtrain.cli import main
from tests.support import pictures


def test_a_repair_is_named_and_more_is_refused(capsys):
    pictures.class_folders(Path("d"), 30)
    words = ["--data", "d", "--hold-out", "0", "--epochs", "3", "--loader-workers", "0", "--output", "run"]
    assert main([*words, "--max-steps", "1"]) == 0
    other = pictures.encoded(pictures.photo(40, 30))
    pictures.write("d", {"blue/blue1.jpg": other})
    assert main([*words, "--max-steps", "2"]) == 0
    assert "1 have been replaced since the run was saved" in "".join(capsys.readouterr())
    pictures.write("d", {"blue/blue10.jpg": other, "blue/blue11.jpg": other})
    assert main([*words, "--max-steps", "3"]) == 2
    assert "blue10.jpg" in capsys.readouterr().err
    assert main([*words, "--max-steps", "3", "--max-unreadable", "0.1"]) == 0
