"""Turning the failures of a run into entries."""
