"""The `autotune` property: each configuration that a Triton autotuner could choose."""
