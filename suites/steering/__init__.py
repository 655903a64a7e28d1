"""Steering a search by what the kernel does: toward its rare paths, and away from its declines."""
