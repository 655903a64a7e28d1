"""Worker processes, which turn a crash or a hang into the result of one case."""
