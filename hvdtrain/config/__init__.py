"""A run's settings: declared once, read from YAML, and resolved."""

from hvdtrain.config.schema import TrainConfig

__all__ = ["TrainConfig"]
