"""Data sets that the user hands in, as a plain loop would see them."""
