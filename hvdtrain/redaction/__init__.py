"""Keeps secrets out of all text that leaves the process. `text.py` masks them, and `output.py` filters the output."""
