"""hvdtrain train"""

from collections.abc import Sequence

from hvdtrain.cli import COMMANDS, old_flags
from hvdtrain.cli.parsing import parse_config
from hvdtrain.system.resources import quick_imports

_EPILOG = "commands:\n" + "\n".join(f"  {name:18}{text}" for name, (_, text) in COMMANDS.items())


def main(words: Sequence[str]) -> int:
    config = parse_config("train", words, _EPILOG)
    old_flags.remark(words)
    with quick_imports():
        import torch._dynamo  # noqa: F401 (any optimizer imports it)

        from hvdtrain.trainer import Trainer

    Trainer(config).fit()
    return 0
