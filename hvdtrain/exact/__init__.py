"""Implements --exact, which gives bit-identical training on any number of workers by summing in fixed point."""
