"""The commands that work on a data set alone."""
