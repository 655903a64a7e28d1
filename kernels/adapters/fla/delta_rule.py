"""fla's kernels for the gated delta rule, with a gate for each head (GDN) or channel (KDA)."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

import attncheck

os.environ.setdefault("FLA_DISABLE_BACKEND_DISPATCH", "1")  # or other libraries may take over

import fla
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

_DIMS = range(16, 257)  # its chunked kernels assert at most 256
_CONSTANTS = [
    *("dtype", "heads_k", "heads_v", "head_dim", "value_dim", "chunk", "grad", "final_grad"),
    *("initial_state", "varlen", "normalise", "state_layout"),
]
_COMMON: dict[str, Any] = {
    "op": "delta_rule",
    "dtypes": ["bf16", "fp16", "fp32"],
    "head_dims": _DIMS,
    "value_dims": _DIMS,
    "devices": "cuda",
    "compiles_for": _CONSTANTS,
    "cases_per_configuration": 120,
    "versions": {"fla": fla.__version__},
}
_CHUNKED = _COMMON | {"arithmetic": attncheck.Arithmetic(matmul="tf32")}
_RECURRENT = _COMMON | {"arithmetic": attncheck.Arithmetic(weights="fp32"), "gradients": []}


def _adapter(function: Callable[..., Any], *, is_chunked: bool) -> Callable[..., Any]:
    def delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        scale: float,
        initial_state: Tensor | None,
        normalise: bool,
        state_layout: str,
        chunk_size: int,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        return function(
            **{"q": q, "k": k, "v": v, "g": g, "beta": beta},
            **{"chunk_size": chunk_size} if is_chunked else {},
            scale=scale,
            initial_state=initial_state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalise,
            state_v_first=state_layout == "vk",
            cu_seqlens=cu_seqlens,
        )

    return delta_rule


def _has_a_backward_pass(case: Any) -> bool:
    """fla refuses GDN's on Hopper under Triton 3.4 to 3.7.0, which miscompile it: its issue 640."""
    known = vars(fla.utils)
    is_refused = known.get("IS_NVIDIA_HOPPER") and known.get("TRITON_ABOVE_3_4_0")
    return not (case.grad and is_refused and not known.get("TRITON_ABOVE_3_7_1", True))


gdn = attncheck.kernel(
    _adapter(chunk_gated_delta_rule, is_chunked=True), **_CHUNKED, accepts=_has_a_backward_pass
)
gdn_recurrent = attncheck.kernel(
    _adapter(fused_recurrent_gated_delta_rule, is_chunked=False),
    **_RECURRENT,
    accepts={"chunk": 64, "grad": False},
)
kda = attncheck.kernel(
    _adapter(chunk_kda, is_chunked=True), **_CHUNKED, accepts={"gate": "channel", "chunk": [64, 32]}
)
kda_recurrent = attncheck.kernel(
    _adapter(fused_recurrent_kda, is_chunked=False),
    **_RECURRENT,
    accepts={"gate": "channel", "chunk": 64, "grad": False},
)


# It has no index for padding, and with several tokens it wants a slot for each.
@attncheck.kernel(
    **_RECURRENT,
    strides="contiguous",
    accepts={"gate": "channel", "seq": 1, "padded_slots": False, "pool": ["fp32", "input"]},
)
def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float,
    normalise: bool,
    state_layout: str,
    state_pool: Tensor,
    state_indices: Tensor,
) -> Any:
    return fused_recurrent_kda_fwd(
        **{"q": q, "k": k, "v": v, "g": g, "beta": beta},
        scale=scale,
        initial_state=state_pool,
        ssm_state_indices=state_indices,
        inplace_final_state=True,
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalise,
        state_v_first=state_layout == "vk",
    )[0]
