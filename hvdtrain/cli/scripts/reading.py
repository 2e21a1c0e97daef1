"""Finds which training script a command line or a config file was written for, and reads it as that script would."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain import recipes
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
_ARE_LISTS = re.compile(r"input_size|lr_noise|cutmix_minmax|device_modules|naflex_patch_.*|train_.*_(sizes|probs)")
# A script's rules may turn these settings of ours into other values, as timm puts --experiment below --output.
_ADJUSTED_BY_RULES = ("output", "model_kwargs", "epochs", "warmup_epochs", "min_lr")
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
    has_data = {"data_dir", "data_path"} & theirs.keys() or "--data" in (word.partition("=")[0] for word in kept)
    if "model" in theirs and len(loose) == 1 and not has_data:
        theirs["data"] = loose.pop()
    return loose + kept, theirs


def is_timms_file(entries: Mapping[str, Any]) -> bool:
    return len({"model", "opt", "sched"} & entries.keys()) > 1


def _takes(script: Script, theirs: Mapping[str, Any], own: Settings) -> bool:
    try:
        script.translate(theirs, own, {}, with_defaults=False)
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
    if any(script is TIMM for script in found) and (own.get("warmup_prefix") or own.get("sched_on_updates")):
        return [TIMM]  # No other script has these two flags of ours.
    model = str(theirs.get("model", ""))
    if len(found) > 1 and model:
        from hvdtrain.models.catalogue import names

        fits = {
            TORCHVISION.title: model in names() and own.keys().isdisjoint({"drop_path", "layer_decay"}),
            DEIT.title: model.startswith("deit"),
            CONVNEXT.title: model.startswith("convnext"),
        }
        found = [script for script in found if fits.get(script.title, True)] or found
    return found


def scripts_of(
    theirs: Mapping[str, Any], own: Settings, *, file: Mapping[str, Any], script_name: str | None
) -> list[Script]:
    """Returns the training scripts that a command line may be for, or none if it has only our own flags."""
    if script_name:
        return [SCRIPTS[script_name]]
    if file:
        return [TIMM]
    return _candidates(theirs, own) if theirs else []


def settings(
    theirs: Mapping[str, Any], own: Settings, *, file: Mapping[str, Any], script_name: str | None, base: Settings
) -> tuple[list[Settings], list[str]]:
    """Translates another script's arguments, and returns dicts of settings in rising priority, and notices.

    `theirs` are that script's flags and `own` are ours. `file` holds a config file of timm's, and `base` one of ours.
    """
    has_size = file or "image_size" in own or {"model", "img_size", "input_size"} & theirs.keys()
    if not has_size and (crop := {"crop_pct", "eval_crop_ratio"} & theirs.keys()):
        raise InputError(f"{spelled(min(crop))} needs the input's size. Add --image-size, or use --resize-size.")
    found = scripts_of(theirs, own, file=file, script_name=script_name)
    script, is_whole = found[0], bool(script_name or file or ("model" in theirs and not (base or "recipe" in own)))
    with_defaults = is_whole and len(found) == 1
    below = base if with_defaults else recipes.load((base | own).get("recipe")) | base
    given = {name: _typed(name, value) for name, value in file.items()} | dict(theirs)
    translated = script.translate(given, own, below, with_defaults=False).settings
    whole = script.translate(given, own, below, with_defaults=with_defaults)
    defaults = whole.settings if with_defaults else {}
    if "image_size" in base | own:  # the other sizes are then derived from it
        defaults = {name: value for name, value in defaults.items() if name not in ("resize_size", "train_size")}
    adjusted = [name for name in _ADJUSTED_BY_RULES if name in own and script.shares(name)]
    if "epochs" in base:
        adjusted.append("epochs")
    if "momentum" in own and "optimizer" not in own:  # The scripts' AdamW ignores it, and ours would not.
        adjusted.append("momentum")
    rest = own | {name: whole.settings[name] for name in adjusted if name in whole.settings}
    if "train_dir" in whole.settings and script.shares("data"):  # The script's split names have settled what is used.
        rest.pop("data", None)
    if "lr_scaling" in whole.settings and own.keys() & {"base_lr", "lr_per_256"}:  # timm's root is for its --lr-base.
        rest.setdefault("lr_scaling", "linear")

    notices = [_heading(found, is_whole=is_whole), *whole.notices]
    twice = [spelled(name) for name in own if name in translated and not script.shares(name)]
    if twice and not file:
        notices.append(f"{', '.join(twice)}: also set by that script's flags, and ours win.")
    idle = whole.idle if rest.get("momentum") == own.get("momentum") else [*whole.idle, "--momentum"]
    if idle:
        notices.append(f"{', '.join(idle)}: without effect here.")
    return [defaults, base, translated, rest], notices


def _heading(found: list[Script], *, is_whole: bool) -> str:
    """Tells the user as which script's the flags are read, and whose defaults apply."""
    read_as = f"The settings are read as {found[0].title} means them"
    if not is_whole:
        return f"{read_as}."
    if len(found) == 1:
        return f"{read_as}, with its defaults."
    others = " or ".join(name for name, known in SCRIPTS.items() if any(known is one for one in found))
    return f"{read_as}. The defaults are hvdtrain's; --defaults-of {others} gives that script's."
