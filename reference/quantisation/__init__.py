"""Operands that are stored as small codes, with a scale for each block."""
