"""Calling a kernel: its arguments in its own form, and its results in the reference's."""
