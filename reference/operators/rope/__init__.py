"""Rotary position embedding of Q and K, from tables that are already gathered by position."""
