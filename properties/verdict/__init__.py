"""Measuring and judging results. This file imports nothing, so the gate needs no torch."""
