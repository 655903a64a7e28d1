"""Runs: suite files, the search and the run folder."""
