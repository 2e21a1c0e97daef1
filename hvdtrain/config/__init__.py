"""Declares a run's settings, reads them from YAML, and fills in the values that depend on others."""

from hvdtrain.config.schema import TrainConfig

__all__ = ["TrainConfig"]
