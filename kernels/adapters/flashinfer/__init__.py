"""FlashInfer's adapters."""

import dataclasses

from attncheck.kernels.adapters.library import Library, Table

FLASHINFER_CUDA = Library("flashinfer", "pip install flashinfer-python", "NVIDIA")
FLASHINFER = dataclasses.replace(
    FLASHINFER_CUDA,
    gpu="any",
    on_rocm=Library("flashinfer", "amd-flashinfer, from github.com/ROCm/flashinfer", "AMD"),
)

TABLE: Table = {
    FLASHINFER: [
        ("flashinfer-prefill", "single:prefill", "FlashInfer, prefill of one request"),
        ("flashinfer-decode", "single:decode", "FlashInfer, decode of one request"),
        ("flashinfer-merge", "single:merge_state", "FlashInfer, two halves merged"),
        ("flashinfer-ragged", "batch_prefill:ragged", "FlashInfer, packed prefill"),
        ("flashinfer-paged", "batch_prefill:paged", "FlashInfer, paged prefill"),
        ("flashinfer-batch-decode", "batch_decode:decode", "FlashInfer, paged decode"),
        (
            "flashinfer-batch-decode-tc",
            "batch_decode:tensor_cores",
            "The same, on tensor cores",
        ),
        ("flashinfer-batch-decode-fp8", "batch_decode:fp8", "The same, with FP8 KV"),
    ],
    FLASHINFER_CUDA: [
        (
            "flashinfer-ragged-fp8",
            "batch_prefill:ragged_fp8",
            "FlashInfer, packed prefill, FP8 KV",
        ),
        (
            "flashinfer-paged-fp8",
            "batch_prefill:paged_fp8",
            "FlashInfer, paged prefill, FP8 KV",
        ),
        ("flashinfer-sinks", "batch_prefill:sinks", "FlashInfer, paged prefill, sinks"),
    ],
}
