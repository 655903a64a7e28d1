"""AITER's adapters."""

from attncheck.kernels.adapters.library import Library, Table

# The name `aiter` on PyPI is another project's.
AITER = Library("aiter.ops.mha", "AITER, from github.com/ROCm/aiter", "AMD", has_run=False)

TABLE: Table = {
    AITER: [
        ("aiter-dense", "attention:dense", "Composable Kernel, dense"),
        ("aiter-varlen", "attention:varlen", "Composable Kernel, packed or strided"),
        ("aiter-paged", "attention:paged", "Composable Kernel, block table"),
        ("aiter-prefill", "prefill:prefill", "Composable Kernel, batch prefill"),
        ("aiter-fp8", "fp8:dense", "Composable Kernel, dense, FP8"),
        ("aiter-prefill-fp8", "fp8:prefill", "Composable Kernel, batch prefill, FP8"),
    ],
}
