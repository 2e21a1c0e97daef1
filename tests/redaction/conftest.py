import pytest

from hvdtrain.redaction import text
from hvdtrain.system import address


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    """A process remembers secrets for good, and one test's would make the next one pass."""
    monkeypatch.setattr(text, "_masks", {})
    monkeypatch.setattr(address, "_secrets", {})
