"""Splitting the keys into parts, whose results the kernel merges."""

from attncheck.reference.features.feature import Feature


class Splits(Feature):
    field, name, percent, favoured = "num_splits", "splits", 30, (2, 3, 4, 7, 16)
    when_on, toggled, least, fused = range(2, 1025), (2, 1), 2, True
