"""vLLM's `merge_attn_states` in CUDA, which it prefers to the one in Triton."""

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.vllm.package import vllm_versions
from attncheck.kernels.adapters.vllm.states import TWO_STATES, merged_by

_VERSIONS = vllm_versions("_C_stable_libtorch")  # loading it registers the operator


@attncheck.merge_kernel(
    **TWO_STATES,
    dtypes=("bf16", "fp16", "fp32"),
    head_dims=range(8, 577, 8),  # vLLM sends rows that are no multiple of 16 bytes to Triton
    devices="cuda",
    versions=_VERSIONS,
)
def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return merged_by(lambda *given: torch.ops._C.merge_attn_states(*given, None, None), outs, lses)
