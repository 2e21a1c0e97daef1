"""A run: its parts put together, its folder, and how it starts, saves and ends."""
