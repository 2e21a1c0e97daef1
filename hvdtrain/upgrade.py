"""Brings the files of earlier releases up to date as they are read, so that other code knows only today's keys.

Whoever adds a key to the checkpoint, or a setting whose default changes what runs do, adds a line here.
"""

from collections.abc import Mapping
from typing import Any

# The settings without which nobody can prepare an image for a model.
NEEDED_PREPROCESSING = ("image_size", "resize_size", "mean", "std")

# What runs did before each of these settings existed, which is what they must go on doing when they are resumed.
_EARLIER_INPUT = {"shrink_turned_jpegs": False, "channels": 3, "resize_mode": "crop", "near_duplicates": False}
_EARLIER_FAST_RECIPE = {"blur_pool": False, "flip_tta": False}
_EARLIER_SETTINGS = {"shuffle": "global", "small_images": False, "fit_schedule": False}
_EARLIER_SETTINGS |= _EARLIER_INPUT | _EARLIER_FAST_RECIPE


def upgrade(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint with every key that today's release writes. The keys that it had keep their values."""
    added: dict[str, Any] = {
        "stream_positions": [],
        "lane_width": None,
        "adaptive": None,
        "exact": None,
        "weights_digest": None,
        "sampled_targets": {},
    }
    if "models" in saved:  # a Loop has written it
        optimizers = len(saved.get("optimizers", ()))
        added |= {"parameter_lists": [None] * optimizers, "scalers": [None] * optimizers}
    else:
        added |= {
            "parameters": None,
            "scheduler": None,
            "unlogged": None,
            "measures_divisors": False,
            "unreadable": [],
            "margins": None,
            "held_out": "",
            "target_scale": None,
            "image_sizes": {},
            "unknown_preprocessing": list(NEEDED_PREPROCESSING) if _had_users_data_set(saved) else [],
            "ema_is_better": False,
            "best_epoch": 0,
            "tested_step": 0,
            "test": None,
        }
    return added | dict(saved) | {"settings": _EARLIER_SETTINGS | dict(saved.get("settings", {}))}


def upgrade_config(written: Mapping[str, Any]) -> dict[str, Any]:
    """Completes the config.yaml that an earlier release's run wrote, so that `--config` still repeats that run."""
    of_input = {} if "shrink_turned_jpegs" in written else _EARLIER_INPUT
    return of_input | _EARLIER_FAST_RECIPE | dict(written)


def _had_users_data_set(saved: Mapping[str, Any]) -> bool:
    """Tells from a checkpoint's stored fingerprint whether it was trained on a data set passed in from Python."""
    fingerprint = saved.get("fingerprints", {}).get("training data") or ""
    return fingerprint == "a stream" or " samples, " in fingerprint


def predates_pixel_range(settings: Mapping[str, Any]) -> bool:
    """Tells whether a checkpoint or export is from before --pixel-range, when 16 bits always meant 0 to 65535.

    No value of the setting can stand in for that, since such a run read floating-point images from 0 to 1.
    """
    return "pixel_range" not in settings
