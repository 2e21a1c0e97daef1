"""Decides what each step trains on, as pure functions of the seed and the run's progress."""
