"""The command line: `hvdtrain COMMAND`, or `python -m hvdtrain COMMAND`. With no command it trains."""

import importlib.metadata
import sys
from collections.abc import Sequence

from hvdtrain.cluster import ending, launcher
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.redaction.output import redacting
from hvdtrain.system.address import public, register_secrets

# For each command: its module in this package, and its line of help.
COMMANDS = {
    "train": ("train", "train a model, or resume a run (the default)"),
    "eval": ("evaluate", "score weights on the validation set"),
    "predict": ("predict", "label a folder of images, into CSV or JSON lines"),
    "export": ("export", "write safetensors, torch.export, ONNX or a hub folder"),
    "report": ("report", "draw one or more runs on an HTML page"),
    "check-data": ("check_data", "read every image; report counts, bad files and duplicates"),
    "pack": ("pack", "resize a data set once, into shards that load much faster"),
    "calibrate": ("calibrate", "check a cluster's sums and network, and find a slow worker"),
    "doctor": ("doctor", "check this machine, with a remedy for each problem"),
    "install-horovod": ("install_horovod", "build and install Horovod for this PyTorch"),
}


def _flag_and_value(word: str) -> tuple[str, str]:
    """Splits "--flag=value" into "--flag=" and "value". A word that is no flag is returned as the value."""
    flag, sign, value = word.partition("=")
    return (flag + sign, value) if word.startswith("-") else ("", word)


@redacting()
def main(arguments: Sequence[str] | None = None) -> int:
    given = [_flag_and_value(word) for word in (sys.argv[1:] if arguments is None else arguments)]
    words = [flag + public(value) for flag, value in given]  # No parser or message sees an address's secrets.
    if words == ["--version"]:
        print(f"hvdtrain {importlib.metadata.version('hvdtrain')}")
        return 0
    flags = {word.partition("=")[0] for word in words}
    is_timms = "--model" in flags and words[0] not in COMMANDS  # timm's script takes its data as the first word
    name = words.pop(0) if words and not words[0].startswith("-") and not is_timms else "train"
    launcher.processes()  # cached now, since the launcher may be gone by the time that torch has loaded
    try:
        register_secrets(value for _, value in given)
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}; data goes after --data."
            raise InputError(f"There is no command called {name}.{hint}")
        return importlib.import_module(f"hvdtrain.cli.{COMMANDS[name][0]}").main(words)
    except KeyboardInterrupt:
        return 143
    except Exception as error:
        return ending.report(error)
