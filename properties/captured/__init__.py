"""Judging the tensors of a call that ran elsewhere."""
