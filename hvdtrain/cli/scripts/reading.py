"""Finds which training script a command line or a config file was written for, and reads it as that script would."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.cli.scripts.facebook import CONVNEXT, DEIT
from hvdtrain.cli.scripts.script import Script, Settings, spelled
from hvdtrain.cli.scripts.timm import TIMM
from hvdtrain.cli.scripts.torchvision import TORCHVISION
from hvdtrain.errors import InputError
from hvdtrain.system.keywords import literal

SCRIPTS = {"torchvision": TORCHVISION, "timm": TIMM, "deit": DEIT, "convnext": CONVNEXT}
_FLAG = re.compile(r"--?[A-Za-z]")
_ARE_TEXT = re.compile(r"data|.*_(dir|path|split|map|project|checkpoint|key)|output|experiment|finetune|.*_kwargs")
# Their defaults do not show it.
_ARE_LISTS = re.compile(r"input_size|lr_noise|cutmix_minmax|device_modules|naflex_patch_.*")
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def _defaults(name: str) -> list[Any]:
    """Returns an argument's default value in each of the known training scripts that has it."""
    return [script.defaults[script.aliases.get(name, name)] for script in SCRIPTS.values() if script.knows([name])]


def _is_switch(name: str) -> bool:
    return any(isinstance(default, bool) for default in _defaults(name))


def _typed(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(name, item) for item in value]
    if value is None or _ARE_TEXT.fullmatch(name) or value.lower() == "none":  # as in --sched none
        return value
    if not _is_switch(name):
        return literal(value)
    if value.lower() not in _TRUTHS:
        raise InputError(f"{spelled(name)} is {value!r}, but should be true or false.")
    return _TRUTHS[value.lower()]


def _take_value(name: str, joined: list[str], following: list[str]) -> Any:
    """Returns the value of another script's flag: what is `joined` to it by "=", or words removed from `following`."""
    if _ARE_LISTS.fullmatch(name) or any(isinstance(default, list) for default in _defaults(name)):
        count = len(following)
    elif joined or not following:
        count = 0
    elif _is_switch(name):  # a switch has a value only in ConvNeXt's script
        count = 1 if following[0].lower() in _TRUTHS else 0
    else:
        count = 1
    values = joined + following[:count]
    del following[:count]
    if not (values or _is_switch(name) or name == "torchcompile"):
        raise InputError(f"{spelled(name)} has no value. Give one after it.")
    return _typed(name, values if len(values) > 1 else values[0]) if values else True


def separate(words: Sequence[str], ours: Mapping[str, argparse.Action]) -> tuple[list[str], dict[str, Any]]:
    """Splits a command line into the words for our own parser, and a dict of the arguments that only other scripts
    take.
    """
    groups: list[list[str]] = [[]]
    for word in words:
        if _FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    loose, *groups = groups  # words that belong to no flag
    kept, theirs = list[str](), dict[str, Any]()
    for head, *following in groups:
        flag, sign, first = head.partition("=")
        name, joined = flag.lstrip("-").replace("-", "_"), [first] if sign else []
        is_a_folder = name == "val_split" and not re.search(r"(?i)=|^none$", "".join(joined + following))  # as in timm
        if (flag not in ours or is_a_folder) and _defaults(name):
            theirs[name] = _take_value(name, joined, following)
            loose += following
        else:
            takes_one_at_most = flag in ours and ours[flag].nargs in (0, None)
            count = int(ours[flag].nargs is None and not sign) if takes_one_at_most else len(following)
            kept += [head, *following[:count]]
            loose += following[count:]
    if "model" not in theirs and "val_split" in theirs:
        kept += ["--val-split", theirs.pop("val_split")]
    has_data = {"data_dir", "data_path"} & theirs.keys() or "--data" in (word.partition("=")[0] for word in kept)
    if "model" in theirs and len(loose) == 1 and not has_data:
        theirs["data"] = loose.pop()
    return loose + kept, theirs


def is_timms_file(entries: Mapping[str, Any]) -> bool:
    return len({"model", "opt", "sched"} & entries.keys()) > 1


def _shared(script: Script, own: Settings) -> Settings:
    """Returns those of our own settings that another script's rules depend on, such as the image size."""
    return {name: x for name, x in own.items() if name in script.defaults or name in ("image_size", "model_kwargs")}


def _takes(script: Script, theirs: Mapping[str, Any], own: Settings) -> bool:
    try:
        script.settings(theirs, _shared(script, own), with_defaults=False)
    except InputError:
        return False
    return True


def _candidates(theirs: Mapping[str, Any], own: Settings) -> list[Script]:
    """Returns the known training scripts that a command line's arguments could have been written for."""
    found = [script for script in SCRIPTS.values() if script.knows(theirs)]
    if not found:
        nearest = min(SCRIPTS.values(), key=lambda script: sum(not script.knows([name]) for name in theirs))
        foreign = next(name for name in theirs if not nearest.knows([name]))
        raise InputError(
            f"{spelled(foreign)} is another script's flag than the rest, which are of {nearest.title}. Leave it out."
        )
    if len(found) > 1:  # a value can tell them apart too, as --opt lamb does
        found = [script for script in found if _takes(script, theirs, own)] or found
    model = str(theirs.get("model", ""))
    if len(found) > 1 and model:
        from hvdtrain.models.catalogue import names

        fits = {
            TORCHVISION.title: model in names() and "drop_path" not in own,
            DEIT.title: model.startswith("deit"),
            CONVNEXT.title: model.startswith("convnext"),
        }
        found = [script for script in found if fits.get(script.title, True)] or found
    return found


def settings(
    theirs: Mapping[str, Any], own: Settings, *, file: Mapping[str, Any], script_name: str | None, base: Settings
) -> tuple[list[Settings], list[str]]:
    """Translates another script's arguments, and returns dicts of settings in rising priority, and notices.

    `theirs` are that script's flags and `own` are ours. `file` holds a config file of timm's, and `base` one of ours.
    """
    has_size = file or "image_size" in own or {"model", "img_size", "input_size"} & theirs.keys()
    if not has_size and (crop := {"crop_pct", "eval_crop_ratio"} & theirs.keys()):
        raise InputError(f"{spelled(min(crop))} needs the input's size. Add --image-size, or use --resize-size.")
    found = [SCRIPTS[script_name]] if script_name else [TIMM] if file else _candidates(theirs, own)
    script, is_whole = found[0], bool(script_name or file or ("model" in theirs and not (base or "recipe" in own)))
    with_defaults = is_whole and len(found) == 1
    shared = ({"epochs": base["epochs"]} if "epochs" in base else {}) | _shared(script, own)
    given = {name: _typed(name, value) for name, value in file.items()} | dict(theirs)
    translated, idle = script.settings(given, shared, with_defaults=False)
    defaults, idle = script.settings(given, shared, with_defaults=True) if with_defaults else ({}, idle)
    if "image_size" in base | own:  # the other sizes are then derived from it
        defaults = {name: value for name, value in defaults.items() if name not in ("resize_size", "train_size")}
    built_on = {"output", "model_kwargs"} & shared.keys() & translated.keys()
    rest = {name: value for name, value in own.items() if name not in built_on}
    suffix = ", with its defaults" if with_defaults else ""
    notices = [f"The settings are read as {script.title} means them{suffix}."]
    if is_whole and not with_defaults:
        others = " or ".join(name for name, known in SCRIPTS.items() if any(known is one for one in found))
        notices[0] += f" The defaults are hvdtrain's; --defaults-of {others} gives that script's."
    if script is DEIT and "lr" in own:
        notices.append("--lr is the peak itself. DeiT's script would multiply it by the global batch / 512.")
    twice = [spelled(name) for name in rest if name in translated and name not in shared]
    if twice and not file:
        notices.append(f"{', '.join(twice)}: also set by that script's flags, and ours win.")
    if idle:
        notices.append(f"{', '.join(idle)}: without effect here.")
    return [defaults, base, translated, rest], notices
