"""Whole runs and replays, as the command, `check` and the pytest plugin share them."""
