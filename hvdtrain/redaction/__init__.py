"""Keeps secrets out of all text that leaves the process: `text` masks them, and `output` applies that."""
