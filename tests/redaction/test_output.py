import logging
import subprocess
import sys
import threading
import traceback
import urllib.error

import pytest

from hvdtrain.redaction.output import redacting

ADDRESS, SHOWN = "https://me:Xyzzy@host/a?sig=Xyzzy", "https://***@host/a?sig=***"


class WordsFromElsewhere(Exception):
    def __str__(self):
        return f"cannot get {ADDRESS}"


def test_both_streams_are_masked_for_all_threads_and_only_meanwhile(capsys):
    stdout, earlier_handler = sys.stdout, logging.StreamHandler(sys.stderr)
    with redacting():
        with redacting():
            sys.stdout.writelines([ADDRESS, "\n"])
        thread = threading.Thread(target=print, args=[ADDRESS])
        thread.start()
        thread.join()
        earlier_handler.emit(logging.LogRecord("library", logging.ERROR, "", 0, ADDRESS, (), None))
        assert sys.stdout is stdout
    print(ADDRESS)
    assert capsys.readouterr() == (f"{SHOWN}\n{SHOWN}\n{ADDRESS}\n", f"{SHOWN}\n")


def test_a_librarys_log_is_masked_wherever_it_goes(caplog):
    with redacting():
        try:
            raise ConnectionError(ADDRESS)
        except ConnectionError:
            logging.getLogger("library").exception("Retrying %s for 100%% sure", ADDRESS)
    assert f"Retrying {SHOWN} for 100% sure" in caplog.text and f"ConnectionError: {SHOWN}" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError(ADDRESS),
        lambda: KeyError(ADDRESS),
        lambda: FileNotFoundError(2, "No such file", ADDRESS),
        lambda: ConnectionError(TimeoutError(ADDRESS)),
        lambda: urllib.error.URLError(ADDRESS),
        lambda: subprocess.CalledProcessError(1, ["curl", ADDRESS]),
        lambda: ExceptionGroup("several", [ValueError(ADDRESS)]),
        WordsFromElsewhere,
    ],
)
def test_an_error_keeps_its_class_and_loses_its_secrets_with_its_causes_and_notes(make):
    error = make()
    error.add_note(ADDRESS)
    with pytest.raises(type(error)) as caught, redacting():
        raise error from make()
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.value is error and "Xyzzy" not in shown + repr(error) and shown.count(SHOWN) == 3
