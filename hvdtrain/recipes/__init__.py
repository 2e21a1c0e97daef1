"""The recipes that --recipe names. Each is a YAML file of settings in this folder."""

from pathlib import Path
from typing import Any

from hvdtrain.config import yaml_file
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.recipes import speedrun


def _files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load(name: str | None) -> dict[str, Any]:
    if name is None:
        return {}
    files = _files()
    if name not in files:
        hint = did_you_mean(name, files) or f" They are {', '.join(files)}; a file of your own goes after --config."
        raise InputError(f"There is no recipe called {name}.{hint}")
    return yaml_file.load(str(files[name]))


def for_run(name: str | None, epochs: int | None, arch: str | None, *, has_weights: bool) -> dict[str, Any]:
    """Returns a recipe's settings for a run. Where `epochs` or `arch` is None, the run takes the recipe's."""
    settings = load(name)
    return speedrun.adapted(settings, epochs, arch, has_weights=has_weights) if name == "speedrun" else settings


def keeps_stored_orientation(name: str | None) -> bool:
    """Returns whether a recipe ignores EXIF orientation, as the ImageNet ones do so that published accuracies hold."""
    return name in _files() and load(name).get("exif_rotate") is False
