"""Run folders, and the other things that one run leaves for the next."""
