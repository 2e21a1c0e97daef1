"""Imports OpenCV when it is first needed, and undoes the import's side effects."""

import functools
import os
from typing import Any


@functools.cache
def opencv() -> Any:
    """Imports and returns cv2, and undoes its change to LD_LIBRARY_PATH, which child processes would inherit."""
    before = os.environ.get("LD_LIBRARY_PATH")
    import cv2

    os.environ.pop("LD_LIBRARY_PATH", None)
    if before is not None:
        os.environ["LD_LIBRARY_PATH"] = before
    cv2.setNumThreads(1)  # each loader is a process already, so more threads would only compete
    return cv2
