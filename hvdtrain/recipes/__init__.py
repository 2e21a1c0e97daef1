"""Named sets of settings, each a config file in this folder."""

from pathlib import Path
from typing import Any

from hvdtrain.config import yaml_file
from hvdtrain.errors import InputError, did_you_mean


def load(name: str | None) -> dict[str, Any]:
    if name is None:
        return {}
    files = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
    if name not in files:
        hint = did_you_mean(name, files) or f" They are {', '.join(files)}; a file of your own goes after --config."
        raise InputError(f"There is no recipe called {name}.{hint}")
    return yaml_file.load(str(files[name]))
