"""Implements --adaptive-batch, which picks the batch size with the most progress per second, as Pollux does (OSDI
2021).
"""
