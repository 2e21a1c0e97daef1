"""The version number of checkpoints, exports and packs. docs/formats.md says what each version may hold."""

from collections.abc import Mapping
from typing import Any

NEWEST = 2


def needed_for(settings: Mapping[str, Any]) -> int:
    """Returns the oldest version whose readers prepare the images, and read the outputs, as these settings ask."""
    has_other_pixels = any(settings.get(name) for name in ("stored_bands", "bands", "pixel_range"))
    is_rgb = not has_other_pixels and settings.get("channels") in (None, 3)
    is_square_crop = settings.get("resize_mode") in (None, "crop") and isinstance(settings.get("image_size") or 0, int)
    return 1 if is_rgb and is_square_crop and not settings.get("regression") else 2
