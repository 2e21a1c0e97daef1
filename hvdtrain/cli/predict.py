"""The `hvdtrain predict` command, which labels images with a trained model."""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import MODEL_SETTINGS, Parser, only, require_weights, whole_number
from hvdtrain.errors import InputError
from hvdtrain.system.address import public
from hvdtrain.system.resources import quick_imports

_SETTINGS = (
    *MODEL_SETTINGS,
    "flip_tta",
    "batch_size",
    "loader_workers",
    "cache_size",
    "device",
    "precision",
    "tf32",
    "channels_last",
    "stall_timeout",
)


def main(words: Sequence[str]) -> int:
    parser = Parser("predict", "An unreadable image gets a row too, with the reason in its error column.")
    parser.usage = "%(prog)s PATH --weights FILE [options]"
    either = parser.add_mutually_exclusive_group()
    either.add_argument("images", nargs="?", metavar="PATH", help="a folder, an address, shards or one image")
    either.add_argument("--data", dest="flagged", metavar="PATH", help="the same as PATH")
    default = Path("predictions.csv")
    parser.add_argument("--output", "-o", dest="file", type=Path, default=default, help=f".csv or .jsonl ({default})")
    parser.add_argument("--top-k", type=whole_number(1, 1000), default=1, metavar="N", help="classes in a row (1)")
    parser.add_argument("--embeddings", type=Path, metavar="FILE", help="also each image's features: .npz or .parquet")
    parser.add_argument("--heatmaps", type=Path, metavar="DIR", help="also a picture of where the model looked in each")
    config, options = parser.parse_settings(words, _SETTINGS)
    images, features = options["images"] or options["flagged"], options["embeddings"]
    if not images:
        raise InputError("There are no images to label. Name their folder: hvdtrain predict PATH --weights FILE")
    if options["file"].suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"--output {options['file']} should end in .csv or .jsonl.")
    if features and features.suffix.lower() not in (".npz", ".parquet"):
        raise InputError(f"--embeddings {features} should end in .npz or .parquet.")
    config = require_weights(only(config, _SETTINGS))
    with quick_imports():
        from hvdtrain.cluster.stalls.watchdog import watching
        from hvdtrain.cluster.start import connect
        from hvdtrain.cluster.team import Team
        from hvdtrain.inference.predict import Outputs, predict

    outputs = Outputs(options["file"], options["top_k"], embeddings=features, heatmaps=options["heatmaps"])
    team = Team(connect(device=config.device, stall_timeout=config.stall_timeout))
    with watching(team.cluster, config.stall_timeout):
        predict(config, public(images), outputs, team)
    return 0
