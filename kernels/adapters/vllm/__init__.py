"""vLLM's adapters."""

import dataclasses

from attncheck.kernels.adapters.library import Library, Table

VLLM_BUILDS = Library(
    "vllm",
    "pip install vllm",
    "NVIDIA",
    hint="ATTNCHECK_VLLM_SOURCE may name a built checkout or an unpacked wheel",
    source="ATTNCHECK_VLLM_SOURCE",
)
VLLM_TRITON = dataclasses.replace(
    VLLM_BUILDS,
    gpu="any",
    hint="with its folder in ATTNCHECK_VLLM_SOURCE, only the kernels' files are loaded",
    in_triton=True,
)

TABLE: Table = {
    VLLM_TRITON: [
        ("vllm-unified", "unified:plain", "vLLM, Triton unified attention and its cache writer"),
        ("vllm-unified-fp8", "unified:fp8", "The same, with an FP8 cache"),
        ("vllm-unified-per-token", "unified:per_token", "The same, with a scale for each token"),
        ("vllm-unified-int4", "int4:attention", "vLLM, Triton attention on an INT4 cache"),
        ("vllm-merge", "merge_triton:merge", "vLLM, merge_attn_states in Triton"),
    ],
    VLLM_BUILDS: [
        ("vllm-merge-cuda", "merge_cuda:merge", "vLLM, merge_attn_states in CUDA"),
        ("vllm-fa3", "fa3:attention", "vLLM's FlashAttention 3 and its CUDA cache writer"),
        ("vllm-fa3-fp8", "fa3:fp8", "The same, in FP8"),
        ("vllm-fa3-mla", "fa3:mla", "vLLM's FlashAttention 3, MLA"),
        ("vllm-flashmla", "flashmla_dense:decode", "vLLM's FlashMLA, dense decode"),
        ("vllm-flashmla-fp8", "flashmla_dense:fp8", "The same, in FP8"),
        (
            "vllm-flashmla-sparse-decode",
            "flashmla_sparse:decode",
            "vLLM's FlashMLA, top-k decode on records of 656 bytes",
        ),
        (
            "vllm-flashmla-sparse-prefill",
            "flashmla_sparse:prefill",
            "vLLM's FlashMLA, top-k prefill",
        ),
    ],
}
