"""Scores a model: the validator, and the metrics by class."""
