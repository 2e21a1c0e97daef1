"""The `hvdtrain train` command, which trains a model or resumes a run. It is the default command."""

from collections.abc import Sequence
from typing import Any

from hvdtrain.cli import COMMANDS, dry_run, old_flags
from hvdtrain.cli.parsing import Parser, settings_of
from hvdtrain.config import TrainConfig
from hvdtrain.system.resources import quick_imports

_EPILOG = "commands:\n" + "\n".join(f"  {name:18}{text}" for name, (_, text) in COMMANDS.items())


def parse(words: Sequence[str]) -> tuple[TrainConfig, dict[str, Any]]:
    parser = Parser("train", _EPILOG)
    dry_run.add_flags(parser, old_flags.with_dashes(words))
    config, options = parser.parse_settings(words, settings_of("train"))
    dry_run.settle_flags(options)
    return config, options


def main(words: Sequence[str]) -> int:
    config, options = parse(words)
    old_flags.note_differences(words)
    with quick_imports():
        import torch._dynamo  # noqa: F401 (any optimizer imports it)

        from hvdtrain.trainer import Trainer

    if options["dry_run"]:
        dry_run.run(config, options)
    else:
        Trainer(config).fit()
    return 0
