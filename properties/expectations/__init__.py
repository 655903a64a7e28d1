"""Where a check gets its expected values: the plain path, the fused path or the cache."""
