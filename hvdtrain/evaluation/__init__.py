"""Runs a model without training it: the one evaluation loop, and the validator that scores its outputs."""
