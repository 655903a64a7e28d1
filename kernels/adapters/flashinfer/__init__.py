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
        ("flashinfer-fa3-ragged", "fa3_prefill:ragged", "FlashInfer's fa3, packed prefill"),
        ("flashinfer-fa3-ragged-fp8", "fa3_prefill:ragged_fp8", "The same, with FP8 Q, K and V"),
        ("flashinfer-fa3-paged", "fa3_prefill:paged", "FlashInfer's fa3, paged prefill"),
        ("flashinfer-fa3-paged-fp8", "fa3_prefill:paged_fp8", "The same, with FP8 Q, K and V"),
        ("flashinfer-fa3-append", "fa3_prefill:append", "FlashInfer's page append, then fa3"),
        ("flashinfer-fa3-block-sparse", "fa3_sparse:block_sparse", "FlashInfer's fa3, block CSR"),
        (
            "flashinfer-fa3-variable-blocks",
            "fa3_sparse:variable_blocks",
            "FlashInfer's fa3, blocks of any size",
        ),
    ],
}
