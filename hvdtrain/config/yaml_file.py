"""Reads settings from a `--config` YAML file, and writes them as a run's config.yaml in the same format."""

from collections.abc import Collection
from typing import Any

import yaml

from hvdtrain.config.schema import TrainConfig, given
from hvdtrain.errors import InputError
from hvdtrain.system import limits
from hvdtrain.system.files import read_text
from hvdtrain.system.keywords import literal
from hvdtrain.upgrade import upgrade_config

FORMAT_VERSION = 1


def dump(config: TrainConfig, unknown: Collection[str] = ()) -> str:
    """Returns the settings as YAML, without --output, so that the file starts a new run when it is used again.

    The `unknown` settings are left out too: their values are defaults that the run has not used.
    """
    entries = config.model_dump(mode="json", exclude_none=True, exclude={"output", *unknown})
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **entries}, sort_keys=False, allow_unicode=True)


def load(path: str) -> dict[str, Any]:
    return settings(read(path), path)


def settings(entries: dict[str, Any], path: str) -> dict[str, Any]:
    chosen = {name: value for name, value in entries.items() if value is not None}
    if "format_version" in chosen:  # a run wrote this file
        chosen = upgrade_config(chosen)
    try:
        version = chosen.pop("format_version", "1")
        if version not in [str(n) for n in range(1, FORMAT_VERSION + 1)]:
            raise InputError(f"its format_version is {version}, which this hvdtrain cannot read. Upgrade hvdtrain.")
        return given(TrainConfig(**chosen))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def below_flags(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Drops what the run that wrote a file had worked out from a setting which a flag now changes."""
    changed = {name for name, value in flags.items() if from_file.get(name) != value}
    has_bands = flags.get("bands") or from_file.get("stored_bands")
    outdated: set[str] = set()
    if "channels" in from_file and (changed & {"bands", "channels"} or (has_bands and "pixel_range" in changed)):
        outdated |= {"mean", "std", "channels"}
    if "resize_mode" in changed and "resize_mode" in from_file:
        outdated |= {"min_crop_area", "resize_size", "squash"}
    elif "image_size" in changed and from_file.get("resize_mode") in ("pad", "squash"):
        outdated.add("resize_size")
    return {name: value for name, value in from_file.items() if name not in outdated}


def read(path: str) -> dict[str, Any]:
    """Reads a YAML config file into a dict whose values are strings, lists of strings, or None."""
    text = read_text(path, "--config", limits.CONFIG_BYTES)
    try:
        return _parse(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from None
    except (InputError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    # Values stay text until the setting's own type reads them. YAML's guesses would turn a seed of 010
    # into 8, a folder called `no` into False, and keep only the last of two lines with one key.
    _require_shallow(text)
    document = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(document, yaml.MappingNode):
        raise InputError("it should hold one `setting: value` a line, such as `batch_size: 64`.")
    entries: dict[str, Any] = {}
    for key, node in document.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"line {key.start_mark.line + 1} has a list where a setting's name should be.")
        name = str(key.value).lstrip("-").replace("-", "_")
        if name in entries:
            raise InputError(f"line {key.start_mark.line + 1} sets {name} a second time. Keep one.")
        entries[name] = _value(name, node)
    return entries


def _require_shallow(text: str) -> None:
    """Refuses deeply nested YAML before it is composed, which would overflow Python's stack."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.NESTING:
            raise InputError(
                f"it is nested deeper than the limit of {limits.NESTING}. Write each setting at the top level."
            )


def _value(name: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    if isinstance(node, yaml.MappingNode) and name.endswith("_kwargs"):
        return [f"{_argument(name, key)}={_argument(name, value)}" for key, value in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{name} holds nested settings. Write each one at the top level.")
    return None if node.tag.endswith(":null") else node.value


def _argument(name: str, node: yaml.Node) -> str:
    value = _value(name.removesuffix("_kwargs"), node)
    return str(list(map(literal, value)) if isinstance(value, list) else value)
