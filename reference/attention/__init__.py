"""Attention in float64: which keys a query sees, and the values, a block of rows at a time."""
