"""Planted faults of the gated delta rule, RoPE and RMS norm."""

from attncheck.kernels.faults.operators import delta_rule, elementwise  # noqa: F401
