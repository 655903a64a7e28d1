"""AITER's adapters."""

from attncheck.kernels.adapters.library import Library, Table

# The name `aiter` on PyPI is another project's.
AITER = Library("aiter.ops.mha", "AITER, from github.com/ROCm/aiter", "AMD", has_run=False)
AITER_TRITON = Library(
    "aiter.ops.triton",
    "AITER, from github.com/ROCm/aiter",
    "any",
    hint="these adapters follow the files of AITER 0.1.20",
    source="ATTNCHECK_AITER_SOURCE",
    in_triton=True,
)

TABLE: Table = {
    AITER: [
        ("aiter-dense", "attention:dense", "Composable Kernel, dense"),
        ("aiter-varlen", "attention:varlen", "Composable Kernel, packed or strided"),
        ("aiter-paged", "attention:paged", "Composable Kernel, block table"),
        ("aiter-prefill", "prefill:prefill", "Composable Kernel, batch prefill"),
        ("aiter-fp8", "fp8:dense", "Composable Kernel, dense, FP8"),
        ("aiter-prefill-fp8", "fp8:prefill", "Composable Kernel, batch prefill, FP8"),
    ],
    AITER_TRITON: [
        ("aiter-triton-mha", "triton_mha:mha", "AITER's Triton MHA; off ROCm, only its algorithm"),
        ("aiter-triton-flash", "triton_mha:flash", "Likewise, its backend for FlashAttention"),
        ("aiter-triton-unified", "triton_paged:unified", "Likewise, its unified attention"),
        ("aiter-triton-decode", "triton_paged:decode", "Likewise, its paged decode"),
    ],
}
