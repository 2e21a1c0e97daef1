"""Describes another training script's arguments, and translates them into hvdtrain's settings."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hvdtrain.errors import InputError

Arguments = Mapping[str, Any]
Settings = dict[str, Any]
# The names of the arguments that trigger a rule, and the function that turns all arguments into settings.
Rule = tuple[tuple[str, ...], Callable[[Arguments], Settings]]
NOTICE = "notice"  # Under this key, a rule adds a sentence for the user to the settings that it returns.

_REMEDIES = {
    "resume": "Give its file as --weights. Our own runs resume from their --output",
    "start_epoch": "Our runs resume from their --output",
    "test_only": "Use `hvdtrain eval`",
    "eval": "Use `hvdtrain eval`",
    "head_init_scale": "--head-init-std sets the size of the head's first weights",
    "kd_model_name": "--teacher distils as DeiT does",
    "train_img_sizes": "--start-size lets the crops grow",
    "stop_epoch": "--max-steps stops a run early",
}
# These flags only adjust what another flag turns on. On their own they trigger no rule, which would turn it off.
_DETAILS = {
    *("remode", "recount", "model_ema_decay", "model_ema_steps", "amp_dtype", "ra_reps", "wandb_project"),
    *("decay_epochs", "decay_milestones", "lr_min", "lr_warmup_method", "lr_warmup_decay"),
    *("teacher_model", "teacher_path"),
}
# All these scripts crop and flip images of any size, and enlarge small ones.
_OF_EVERY_SCRIPT: Settings = {"small_images": False}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


class Translation(NamedTuple):
    settings: Settings
    idle: list[str]  # the flags that have no effect here
    notices: list[str]


@dataclass(frozen=True)
class Script:
    """Another training script's arguments with their defaults, sorted by how they translate into our settings."""

    title: str
    renamed: Mapping[str, tuple[str, Any]]  # for each argument: our setting's name, and the script's default
    combined: Arguments  # the arguments that `rules` read, with their defaults
    rules: tuple[Rule, ...]
    unsupported: Arguments  # refused unless they have these defaults
    idle: Arguments  # ignored, since they do not change what is trained
    built_in: Settings  # what the script always does
    aliases: Mapping[str, str] = field(default_factory=dict)
    idle_families: tuple[str, ...] = ()  # patterns for a newer version's arguments that cannot change what is trained

    @cached_property
    def defaults(self) -> dict[str, Any]:
        renamed = {name: default for name, (_, default) in self.renamed.items()}
        return {**renamed, **self.combined, **self.unsupported, **self.idle}

    def knows(self, names: Collection[str]) -> bool:
        return all(self.aliases.get(name, name) in self.defaults for name in names)

    def shares(self, name: str) -> bool:
        """Returns whether one of our own settings is also this script's argument, or is read by its rules."""
        if name == "val_split":  # Ours names rows of a table, and timm's names a folder.
            return False
        return name in self.defaults or name in ("image_size", "model_kwargs")

    def translate(self, given: Arguments, own: Settings, below: Settings, *, with_defaults: bool) -> Translation:
        """Translates this script's arguments into our settings.

        Without `with_defaults`, only what `given` mentions is set. The rules also see our `own` flags, which override
        `given`, and the settings `below` it, which come from a recipe or a config file of ours.
        """
        given = {self.aliases.get(name, name): value for name, value in given.items()}
        changed = [name for name, value in given.items() if self._is_changed(name, value)]
        idle = [name for name in changed if name in self.idle or self._is_unknown_but_idle(name, given)]
        self._require_supported([name for name in changed if name not in idle])
        every = self.defaults | self._as_arguments(below) | {name: x for name, x in given.items() if x is not None}
        every |= self._as_arguments(own) | {name: value for name, value in own.items() if self.shares(name)}
        used = every if with_defaults else given
        settings = _OF_EVERY_SCRIPT | self.built_in if with_defaults else {}
        settings |= {ours: every[name] for name, (ours, _) in self.renamed.items() if name in used}
        notices = []
        for names, rule in self.rules:
            if not any(name in used and name not in _DETAILS for name in names):
                idle += [name for name in names if name in given]
                continue
            try:
                settings |= rule(every)
            except InputError:
                raise
            except (TypeError, ValueError, ArithmeticError, IndexError, AttributeError):
                shown = ", ".join(f"{spelled(name)} {given[name]}" for name in names if name in changed)
                raise InputError(f"{shown} is not what {self.title} takes. Check the value.") from None
            if NOTICE in settings:
                notices.append(settings.pop(NOTICE))
        # A rule also passes on defaults that nobody asked for, such as --min-lr's with --sched, so drop those.
        unasked = {name: default for name, default in self.combined.items() if name not in used and name not in own}
        settings = {name: x for name, x in settings.items() if x not in (None, "", unasked.get(name))}
        return Translation(settings, list(map(spelled, idle)), notices)

    def _is_changed(self, name: str, value: Any) -> bool:
        """Returns whether an argument differs from its default. An unknown argument's default is taken to be "off"."""
        if name not in self.defaults:
            return bool(value)
        return value is not None and not _is_default(value, self.defaults[name])

    def _as_arguments(self, settings: Settings) -> dict[str, Any]:
        """Returns those of our settings that this script merely calls by another name, under its names."""
        return {name: settings[ours] for name, (ours, _) in self.renamed.items() if ours in settings}

    def _is_unknown_but_idle(self, name: str, given: Arguments) -> bool:
        """Returns whether an argument that a newer version of the script has added cannot change the result.

        That holds if it is off, if it adjusts another new argument that is off, or if it is of an idle family.
        """
        if name in self.defaults:
            return False
        switched_off = tuple(f"{other}_" for other, x in given.items() if x is False and other not in self.defaults)
        is_of_idle_family = any(re.fullmatch(pattern, name) for pattern in self.idle_families)
        return given[name] == "none" or name.startswith(switched_off) or is_of_idle_family

    def _require_supported(self, changed: list[str]) -> None:
        if refused := [name for name in changed if name in self.unsupported]:
            remedy = _REMEDIES.get(refused[0], "Leave it out" if len(refused) == 1 else "Leave them out")
            raise InputError(f"hvdtrain has nothing for {', '.join(map(spelled, refused))} of {self.title}. {remedy}.")
        if unknown := [name for name in changed if name not in self.defaults]:
            raise InputError(
                f"hvdtrain does not know {', '.join(map(spelled, unknown))} of {self.title}, which could change the "
                "result. Leave out what your run can do without."
            )


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, list) and isinstance(default, list) and len(value) == len(default):
        return all(map(_is_default, value, default))
    if isinstance(value, float) and isinstance(default, float):
        return round(value, 2) == round(default, 2) if default == 4 / 3 else value == default
    if default is None:  # A 0 is then a choice, as in --head-init-scale 0.
        return value in ("", [])
    return value == default or not (value or default)


def refusal(name: str, value: Any, known: str) -> InputError:
    return InputError(f"hvdtrain has nothing for {spelled(name)} {value}. Use {known}.")


def device(given: Arguments) -> Settings:
    """Translates --device. The scripts' default of cuda becomes automatic, so that a machine without a GPU works."""
    return {"device": None if given["device"] == "cuda" else given["device"]}
