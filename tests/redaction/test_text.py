from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.errors import InputError, one_line
from hvdtrain.redaction import text
from hvdtrain.redaction.text import redacted, remember_environment
from hvdtrain.system.address import public, secret_of


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("GET https://me:pw@host/a?sig=1&page=2 failed", "GET https://***@host/a?sig=***&page=2 failed"),
        ("'https://token@host/a@2x.png'", "'https://***@host/a@2x.png'"),
        ("postgresql+psycopg2://me:p@s#s@db:5432/runs", "postgresql+psycopg2://***@db:5432/runs"),
        ("mysql://me:a/b?c@db/runs is down", "mysql://***@db/runs is down"),
        ("redis://:pw@cache", "redis://***@cache"),
        ("No such file: '/home/http:/me:pw@host/a'", "No such file: '/home/http:/***@host/a'"),
        ("/a?X-Amz-Credential=a%2Fb&X-Amz-Signature=0f is", "/a?X-Amz-Credential=***&X-Amz-Signature=*** is"),
        ("mssql://db/runs?driver=x;PWD=pw", "mssql://db/runs?driver=x;PWD=***"),
        ("{'Authorization': 'Basic bWU6cHc='}", "{'Authorization': 'Basic ***'}"),
    ],
)
def test_a_secret_that_was_never_given_is_found_by_its_place(message, shown):
    assert (redacted(message), redacted(shown)) == (shown, shown)


@pytest.mark.parametrize(
    "message",
    [
        "s3://bucket/train-00?.tar and hf://datasets/org/name@v1/x",
        "https://host:8/me@example.org/a@2x.png, or write to me@example.org",
        '{"url":"http://host:80","mail":"me@example.org"}',
        "View it at https://host/runs?page=2&sort=loss",
        "--model-kwargs class_token=True global_pool=token",
    ],
)
def test_text_without_a_secret_stays_as_it_is(message):
    assert redacted(message) == message


@given(st.text(st.sampled_from("/?#:&=%+ '\"\\{}[],;<>é$*"), min_size=1, max_size=4), st.booleans())
def test_a_given_password_is_masked_whatever_its_characters_and_however_it_is_quoted(odd, is_encoded):
    text._masks.clear()
    password = f"Xyzzy{odd}Plugh"
    typed = quote(password, safe="") if is_encoded else password
    address = f"https://me:{typed}@host/a.pt?k=Frotz"
    assert public(address) == "https://host/a.pt" and secret_of("https://host/a.pt") == (f"me:{typed}", "k=Frotz")
    for message in (address, repr(address), str(Path(address)), f"{password} is wrong", quote(password, safe="")):
        assert not any(part in redacted(message) for part in ("Xyzzy", "Plugh", "Frotz")), message


@pytest.mark.parametrize(
    ("name", "value", "message", "shown"),
    [
        ("AWS_SECRET_ACCESS_KEY", "a/b+Xyzzy", "bad key a/b+Xyzzy, or a%2Fb%2BXyzzy", "bad key ***, or ***"),
        ("HF_TOKEN", "hf_Xyzzy123", "hf_Xyzzy123 has expired", "*** has expired"),
        ("https_proxy", "me:Xyzzy@proxy:3128", "cannot reach me:Xyzzy@proxy:3128", "cannot reach ***@proxy:3128"),
        ("AWS_ENDPOINT_URL", "http://me:Xy zy@store", "http://me:Xy zy@store/a", "http://***@store/a"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:p@Xyzzy@db/a", 'no host "Xyzzy@db"', 'no host "***@db"'),
        ("MLFLOW_TRACKING_URI", "mysql://train:train@db/a", "hvdtrain cannot train", "hvdtrain cannot train"),
        ("MLFLOW_TRACKING_URI", "http://me:Xyzzy/a@host", "'Xyzzy' is no port", "'***' is no port"),
        ("MLFLOW_TRACKING_URI", "http://me:test@1234@host", "test loss 0.1234", "test loss 0.1234"),
        ("TOKENIZERS_PARALLELISM", "sometimes", "sometimes", "sometimes"),
    ],
)
def test_the_environments_secrets_are_masked_but_not_ordinary_words(name, value, message, shown, monkeypatch):
    monkeypatch.setenv(name, value)
    remember_environment()
    assert redacted(message) == shown


def test_a_password_that_could_also_be_a_host_and_a_path_is_masked_under_both_readings():
    assert redacted(f"{public('https://me:a@Xyzzy/Plugh@host/a.pt')} is down") == "https://***@host/a.pt is down"


def test_our_errors_hold_no_secret_and_a_shortened_message_no_part_of_one():
    assert str(InputError("https://me:Xyzzy@host is wrong")) == "https://***@host is wrong"
    assert one_line(OSError("x" * 180 + " https://me:XyzzyPlugh@host")).endswith(" https://***@host")
