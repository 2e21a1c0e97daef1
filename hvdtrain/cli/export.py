"""The `hvdtrain export` command, which writes a trained model in a format for deployment."""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import MODEL_SETTINGS, Parser, only, require_alone, require_weights
from hvdtrain.errors import InputError

_FORMATS = {".safetensors": "safetensors", ".pt2": "torch.export", ".onnx": "ONNX"}


def main(words: Sequence[str]) -> int:
    parser = Parser("export", "The file is read back, and kept only if it gives the original's outputs.")
    parser.usage = "%(prog)s --weights FILE --output FILE [options]"
    endings = ", ".join(f"{ending} ({name})" for ending, name in _FORMATS.items())
    endings += "; or none, for a folder that timm or transformers loads"
    parser.add_argument("--output", "-o", dest="file", type=Path, required=True, help=f"ends in {endings}")
    config, options = parser.parse_settings(words, MODEL_SETTINGS)
    require_alone()
    if options["file"].suffix not in (*_FORMATS, "") or not options["file"].name.strip("."):
        raise InputError(f"The ending of --output {options['file']} chooses the format: {endings}.")
    config = require_weights(only(config, MODEL_SETTINGS))
    from hvdtrain.inference.export import export

    export(config.replace(device="cpu", channels_last=False), options["file"])
    return 0
