"""Accuracy reports: one summary, in four formats."""
