"""Checking a case of any family that is given as an `Operator`."""
