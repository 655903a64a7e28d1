"""The families beside attention. Each has a `case`, which needs no torch, and an `operator`."""
