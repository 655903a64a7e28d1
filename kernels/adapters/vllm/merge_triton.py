"""vLLM's `merge_attn_states` in Triton."""

from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.vllm.package import vllm_module, vllm_versions
from attncheck.kernels.adapters.vllm.states import TWO_STATES, merged_by

_FILE = "v1.attention.ops.triton_merge_attn_states"
_merge_attn_states = vllm_module(_FILE).merge_attn_states


@attncheck.merge_kernel(
    **TWO_STATES,
    dtypes=(*TRITON_DTYPES, "fp32"),
    head_dims=range(1, 577),
    devices=TRITON_DEVICES,
    compiles_for=[] if INTERPRETED else ["dtype", "head_dim"],
    cases_per_configuration=60,
    versions=vllm_versions(_FILE),
)
def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return merged_by(lambda out, lse, *parts: _merge_attn_states(out, *parts, lse), outs, lses)
