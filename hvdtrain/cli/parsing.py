"""Builds each command's flags from the fields of `TrainConfig`, and reports a mistake in one short message."""

import argparse
import shutil
import textwrap
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from hvdtrain.cli import COMMANDS, old_flags
from hvdtrain.cli.scripts import reading
from hvdtrain.cluster import launcher
from hvdtrain.config import yaml_file
from hvdtrain.config.resolve import show
from hvdtrain.config.schema import TrainConfig, about, flag, given, layered
from hvdtrain.config.secrets import require_no_secrets
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.address import is_address
from hvdtrain.system.keywords import literal
from hvdtrain.system.terminal import note
from hvdtrain.system.wrapping import wrapped

MODEL_SETTINGS = (
    *("weights", "ema", "arch", "model_kwargs", "pretrained", "classes", "num_classes"),
    *("multi_label", "regression"),
    *("exif_rotate", "image_size", "resize_size", "squash", "interpolation", "mean", "std", "pixel_range"),
    *("resize_mode", "channels", "bands", "stored_bands"),
)
DATA_SETTINGS = (
    *("train_dir", "val_dir", "train_labels", "val_labels", "classes", "class_folders", "label_column", "val_split"),
    *("label_pattern", "group_column", "exclude", "regression"),
    *("multi_label", "hold_out", "exif_rotate", "pixel_range", "loader_workers", "cache_size", "stall_timeout"),
)
_HELP_OUTSIDE_TRAINING = {
    "weights": "a file, or a run's folder, which brings its model, preprocessing and classes",
    "output": "the folder for the results (runs/<arch>-<time>)",
}


class Parser(argparse.ArgumentParser):
    """The argument parser of one command. It raises an InputError where argparse would exit."""

    def __init__(self, command: str, epilog: str | None = None) -> None:
        self._command = command
        # With abbreviations, each new flag could break someone's command line.
        super().__init__(
            prog=f"hvdtrain {command}",
            usage="%(prog)s [options]",
            description=COMMANDS[command][1],
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=35),
        )

    def format_help(self) -> str:
        width = shutil.get_terminal_size().columns  # argparse breaks only the lines of the flags
        return "".join(f"{piece}\n" for line in super().format_help().splitlines() for piece in wrapped(line, width))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See {self.prog} --help.")

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(old_flags.with_dashes(words))
        if unknown:
            word = unknown[0].partition("=")[0]
            is_typo = word.startswith("-") and word not in ("--", *map(flag, settings_of("train")))
            hint = did_you_mean(word, self._option_string_actions) if is_typo else ""
            raise InputError(f"{self.prog} does not take {word}.{hint or f' See {self.prog} --help.'}")
        return vars(values)

    def parse_settings(
        self, words: Sequence[str], names: Sequence[str], unlisted: Sequence[str] = ()
    ) -> tuple[TrainConfig, dict[str, Any]]:
        """Parses a command line with the named settings as flags, and returns the config and the command's other
        options.

        Flags override the values of a --config file. The `unlisted` settings are taken too, but not shown in the help.
        """
        self.add_argument("--config", "-c", metavar="FILE", help="settings in YAML, such as a run's config.yaml")
        words, groups = old_flags.with_dashes(words), dict[str, Any]()
        is_training = self._command == "train"
        is_brief = not (is_training and "--help-all" in words)
        if is_training:
            self.add_argument("--help-all", action="help", help="show every setting")
        elif rare := [flag(name) for name in names if not about(name).common]:
            text = f"It also takes these, which `hvdtrain --help-all` describes: {', '.join(rare)}."
            self.epilog = "\n\n".join(filter(None, (textwrap.fill(text, 80, break_on_hyphens=False), self.epilog)))
        for name in names:
            title = "settings" if is_brief else about(name).group
            groups[title] = groups.get(title) or self.add_argument_group(title)
            own_text = None if is_training else _HELP_OUTSIDE_TRAINING.get(name)
            _add_setting(groups[title], name, argparse.SUPPRESS if is_brief and not about(name).common else own_text)
        for name in unlisted:
            _add_setting(self, name, argparse.SUPPRESS)
        old_flags.add(self, names)
        theirs: dict[str, Any] = {}
        if is_training:
            text = "the flags and defaults of that training script (as the flags suggest)"
            self.add_argument("--defaults-of", choices=reading.SCRIPTS, help=argparse.SUPPRESS if is_brief else text)
            words, theirs = reading.separate(words, self._option_string_actions)
        options = self.parse(words)
        flags = given(TrainConfig(**{name: options.pop(name) for name in TrainConfig.model_fields if name in options}))
        if is_address(options["config"]):
            raise InputError(f"--config {options['config']} is an address, but must be on a disk. Download it first.")
        entries = {} if options["config"] is None else yaml_file.read(options["config"])
        of_timm = entries if is_training and reading.is_timms_file(entries) else {}
        from_file = {} if of_timm else yaml_file.settings(entries, options["config"])
        from_file = yaml_file.below_flags(from_file, flags)
        levels = [from_file, flags]
        if theirs or of_timm or options.get("defaults_of"):
            levels = _with_another_script(theirs, flags, options, of_timm=of_timm, from_file=from_file)
        config = layered(levels)
        require_no_secrets(config)
        return config, options


def _with_another_script(
    theirs: dict[str, Any],
    flags: dict[str, Any],
    options: dict[str, Any],
    *,
    of_timm: dict[str, Any],
    from_file: dict[str, Any],
) -> list[dict[str, Any]]:
    """Returns the levels of settings of a command line that has another script's flags, and prints its notices.

    If that script has a --workers of its own, the flag is taken out of the dry run's `options`.
    """
    script_name, notices = options["defaults_of"], []
    if theirs.keys() == {"val_split"} and not (of_timm or script_name):  # Nothing suggests that it is timm's flag.
        return [from_file, flags | theirs]
    scripts = reading.scripts_of(theirs, flags, file=of_timm, script_name=script_name)
    if options.get("workers") is not None and any(script.knows(["workers"]) for script in scripts):
        theirs = theirs | {"workers": literal(options.pop("workers"))}
        if not options["forecast_workers"]:
            notices.append("--workers is that script's number of loaders. For a forecast, add --forecast-workers N.")
    levels, of_script = reading.settings(theirs, flags, file=of_timm, script_name=script_name, base=from_file)
    if launcher.rank() == 0:
        for notice in (*of_script, *notices):
            note(notice)
    return levels


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} should be a whole number from {least} to {most}")
        return int(text)

    return parse


def _add_setting(group: Any, name: str, text: str | None) -> None:
    """Adds the flag for one setting to an argument group. `text`, if given, replaces the setting's own help."""
    field, facts = TrainConfig.model_fields[name], about(name)
    kinds = (field.annotation, *typing.get_args(field.annotation))
    options: dict[str, Any] = {"metavar": facts.metavar}
    if bool in kinds:
        options = {"action": argparse.BooleanOptionalAction}
    elif choices := [kind for kind in kinds if typing.get_origin(kind) is Literal]:
        options = {"metavar": "|".join(typing.get_args(choices[0]))}
    elif any(... in typing.get_args(part) for kind in kinds for part in (kind, *typing.get_args(kind))):
        options |= {"nargs": "*", "action": "extend" if name.endswith(("_kwargs", "exclude")) else "store"}
    elif facts.if_bare:
        options |= {"nargs": "?", "const": facts.if_bare}
    default = "" if field.default in (None, ()) or bool in kinds else f" ({show(field.default)})"
    text = text or (facts.help + default).replace("%", "%%")
    group.add_argument(flag(name), *facts.aliases, dest=name, default=argparse.SUPPRESS, help=text, **options)
    if facts.old_flags:
        group.add_argument(*facts.old_flags, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def settings_of(command: str) -> list[str]:
    flags = [name for name in TrainConfig.model_fields if about(name).group != "python"]
    return [name for name in flags if command == "train" or about(name).in_eval]


def only(config: TrainConfig, names: Sequence[str]) -> TrainConfig:
    """Returns a config with only the named settings, which drops the rest of a run's config file."""
    return TrainConfig(**{name: value for name, value in given(config).items() if name in names})


def require_weights(config: TrainConfig) -> TrainConfig:
    if not (config.weights or config.pretrained or config.arch.startswith("hf:")):
        raise InputError("There are no weights to use. Give --weights FILE or a run's folder, or --pretrained.")
    return config


def require_alone() -> None:
    if launcher.size() > 1:
        raise InputError("This command needs no launcher, and would run once for each worker. Run it without one.")
