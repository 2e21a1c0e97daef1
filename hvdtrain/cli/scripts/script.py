"""Describes another training script's arguments, and translates them into hvdtrain's settings."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hvdtrain.errors import InputError

Arguments = Mapping[str, Any]
Settings = dict[str, Any]
# The names of the arguments that trigger a rule, and the function that turns all arguments into settings.
Rule = tuple[tuple[str, ...], Callable[[Arguments], Settings]]

_REMEDIES = {
    "resume": "Give its file as --weights. Our own runs resume from their --output",
    "start_epoch": "Our runs resume from their --output",
    "test_only": "Use `hvdtrain eval`",
    "eval": "Use `hvdtrain eval`",
    "kd_model_name": "--teacher distils as DeiT does",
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

    @cached_property
    def defaults(self) -> dict[str, Any]:
        renamed = {name: default for name, (_, default) in self.renamed.items()}
        return {**renamed, **self.combined, **self.unsupported, **self.idle}

    def knows(self, names: Collection[str]) -> bool:
        return all(self.aliases.get(name, name) in self.defaults for name in names)

    def settings(self, given: Arguments, own: Arguments, *, with_defaults: bool) -> tuple[Settings, list[str]]:
        """Translates this script's arguments, and returns our settings and the flags that have no effect here.

        Without `with_defaults`, only what `given` mentions is set. `own` are our flags that the script has too, which
        its rules need to see.
        """
        given = {self.aliases.get(name, name): value for name, value in given.items()}
        defaults = self.defaults
        changed = [name for name, value in given.items() if not _is_default(value, defaults.get(name))]
        refused = [name for name in changed if name in self.unsupported or name not in defaults]
        if refused:
            remedy = _REMEDIES.get(refused[0], "Leave it out" if len(refused) == 1 else "Leave them out")
            raise InputError(f"hvdtrain has nothing for {', '.join(map(spelled, refused))} of {self.title}. {remedy}.")
        every = defaults | {name: value for name, value in given.items() if value is not None} | dict(own)
        used = every if with_defaults else given
        settings = _OF_EVERY_SCRIPT | self.built_in if with_defaults else {}
        settings |= {ours: every[name] for name, (ours, _) in self.renamed.items() if name in used}
        idle = [name for name in changed if name in self.idle]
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
        # A rule also passes on defaults that nobody asked for, such as --min-lr's with --sched, so drop those.
        unasked = {name: default for name, default in self.combined.items() if name not in used}
        settings = {name: x for name, x in settings.items() if x not in (None, "", unasked.get(name))}
        return settings, list(map(spelled, idle))


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, list) and isinstance(default, list) and len(value) == len(default):
        return all(map(_is_default, value, default))
    if isinstance(value, float) and isinstance(default, float):
        return round(value, 2) == round(default, 2) if default == 4 / 3 else value == default
    return value == default or value is None or not (value or default)


def refusal(name: str, value: Any, known: str) -> InputError:
    return InputError(f"hvdtrain has nothing for {spelled(name)} {value}. Use {known}.")


def device(given: Arguments) -> Settings:
    """Translates --device. The scripts' default of cuda becomes automatic, so that a machine without a GPU works."""
    return {"device": None if given["device"] == "cuda" else given["device"]}
