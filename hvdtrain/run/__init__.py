"""Builds a run from its settings, keeps its folder, and starts, saves, resumes and ends it."""
