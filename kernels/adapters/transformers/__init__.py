"""Hugging Face's attention interface. It has no adapter, and only `watch` reads it."""

from attncheck.kernels.adapters.library import Table

TABLE: Table = {}
