"""Builds models by name, finds their heads, and loads their weights from files."""
