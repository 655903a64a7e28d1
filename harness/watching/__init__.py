"""Checking the attention calls that a program makes, on its own tensors."""
