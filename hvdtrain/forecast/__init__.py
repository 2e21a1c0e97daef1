"""Predicts the time, memory and disk that a run will take before it is queued: `--dry-run` and `calibrate`."""
