"""SageAttention's adapters."""

from attncheck.kernels.adapters.library import Table

TABLE: Table = {}
