"""What is printed reads well on a terminal, and can still be searched for and pasted."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from hvdtrain.redaction import text as redaction
from hvdtrain.system import terminal
from hvdtrain.system.text import printable, quoted, some
from hvdtrain.system.wrapping import wrapped
from tests.support import jobs
from tests.support.tiers import extended

SENTENCE = "This sentence goes on and on, " * 5 + "and then it ends."


def shown_on_a_terminal(write, columns=80):
    """Calls `write` with the descriptor of a new terminal, and returns the lines that have appeared on it."""
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, columns))
    write(device)
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError):  # how a terminal says that it has closed
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    return shown.decode().splitlines()


def said_on_a_terminal(text, columns=80):
    def write(device):
        with open(device, "w", closefd=False) as stream:
            terminal.say(text, stream)

    return shown_on_a_terminal(write, columns)


@given(st.lists(st.text("abc猫,.", min_size=1, max_size=12), min_size=1, max_size=40), st.integers(40, 100))
def test_lines_fit_and_no_word_is_cut_or_lost(words, width):
    pieces = wrapped(" ".join(words), width)
    assert max(map(cell_len, pieces)) <= width
    assert " ".join(pieces).split() == words


@given(st.text(" a/.'\"`$\\-(", max_size=200))
def test_wrapping_changes_nothing_but_spaces(line):
    assert "".join(wrapped(line, 40)).replace(" ", "") == line.replace(" ", "")


@pytest.mark.parametrize(
    "whole",
    [
        "--output runs/a",
        "--data DIR --train-labels " + quoted("my photos/Tom's old labels.csv"),
        "--exclude '* mask.png' '* old.png'",
        "--pixel-range 0 4095",
        quoted("one two\nthree four"),
        "`tar -xf a.tar -C here && tar -xf b.tar -C here`",
        "pip install 'hvdtrain[timm]'",
        "sudo apt-get install openmpi-bin libopenmpi-dev",
        "hvdtrain install-horovod",
        "hvdtrain predict PATH --weights FILE",
        "/home/me/my photos/train/cat 1.jpg",
        "/a-very-long-path" * 8,
    ],
)
def test_a_command_or_a_path_stays_on_one_line_wherever_it_begins(whole):
    for before in range(30):
        pieces = wrapped(f"{'so ' * before}try {whole}. {SENTENCE}", 60)
        assert sum(whole in piece for piece in pieces) == 1
        assert all(len(piece) <= 60 for piece in pieces if whole not in piece)


def test_a_line_of_fields_breaks_between_them_and_goes_on_under_the_first():
    assert wrapped("best  run/best.pt  loss 0.1234  top-1 90.00% (9 of 10)", 48) == [
        "best  run/best.pt  loss 0.1234",
        "      top-1 90.00% (9 of 10)",
    ]


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_a_terminal_gets_lines_of_its_own_width_and_a_log_gets_one_line(columns, capfd):
    lines = said_on_a_terminal(SENTENCE, columns)
    assert columns - 10 < max(map(len, lines)) <= columns
    assert " ".join(lines).split() == SENTENCE.split()
    terminal.say(SENTENCE)
    assert capfd.readouterr().out == SENTENCE + "\n"


@pytest.mark.launch
@pytest.mark.parametrize("how", ["gloo", extended("mpi")])
def test_under_horovodrun_lines_fit_with_their_prefix_and_stay_whole_in_a_log(how):
    program = f"from hvdtrain.system.terminal import say; say({SENTENCE!r})"
    command = [*map(str, jobs.launcher(1, how, fresh=True)), sys.executable, "-c", program]
    lines = shown_on_a_terminal(lambda device: subprocess.run(command, stdout=device, check=True, timeout=120))
    assert 70 < max(map(len, lines)) <= 80
    assert " ".join(line.partition("<stdout>:")[2] for line in lines).split() == SENTENCE.split()
    assert SENTENCE in jobs.run(command)


@pytest.mark.parametrize("secret", ["correct horse battery staple", "correct\thorse'battery"])
def test_a_secret_is_masked_before_it_could_be_broken_escaped_or_quoted(secret, monkeypatch):
    monkeypatch.setattr(redaction, "_masks", {})
    monkeypatch.setenv("MY_TOKEN", secret)
    redaction.remember_environment()
    lines = said_on_a_terminal("\n".join(f"{'so ' * n}{secret} {quoted(secret)} {SENTENCE}" for n in range(16, 27)))
    assert "".join(lines).count("***") == 22
    assert not re.search("correct|horse|battery", "".join(lines))


def test_control_characters_in_a_name_are_spelt_out(capsys):
    name, spelt = "a\x1b[2J\r\n\x9b\u202e\udce9é猫.jpg", r"a\x1b[2J\r\n\x9b\u202e\udce9é猫.jpg"
    assert printable(name) == some([name]) == spelt
    terminal.note(name)
    terminal.say_lines([name])
    assert capsys.readouterr() == (f"{spelt}\n", f"hvdtrain: note: {spelt}\n")


def test_a_shell_reads_a_quoted_value_back_as_it_was():
    values = ["runs/a", "my run", "it's", "$HOME `id` *", "~", "", "a\nb'c\\d", "\x1b[0m\u202eé", "latin\udce91"]
    words = " ".join(map(quoted, values))
    assert words.isprintable() and words.startswith("runs/a ")
    read = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True, check=True).stdout
    assert list(map(os.fsdecode, read.split(b"\0")[:-1])) == values


def test_a_bar_shows_its_title_as_text_and_cuts_no_path_that_is_printed_above_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    path = "/a-very-long-path" * 8

    def write(device):
        with (
            open(device, "w", closefd=False) as stream,
            contextlib.redirect_stdout(stream),
            terminal.progress("Indexing [/b]\x07", 2),
        ):
            terminal.say(f"Wrote {path}")

    shown = "\n".join(shown_on_a_terminal(write))
    assert r"Indexing [/b]\x07" in shown and path in shown
