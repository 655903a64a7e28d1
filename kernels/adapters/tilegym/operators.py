"""TileGym's gated delta rule, RoPE and RMS norm, on its `cutile` backend."""

import os
from typing import Any

import tilegym
import torch
from tilegym import ops
from torch import Tensor

import attncheck

os.environ.setdefault("TILEGYM_DISABLE_AUTOTUNE", "1")  # read on each call

_COMMON: dict[str, Any] = {
    "dtypes": ["bf16", "fp16", "fp32"],
    "devices": "cuda",
    "cases_per_configuration": 120,
    "versions": {"tilegym": tilegym.__version__},
}
_GDN: dict[str, Any] = {
    **_COMMON,
    "op": "delta_rule",
    "head_dims": range(16, 257),
    "value_dims": range(16, 257),
    "gradients": [],
    "compiles_for": ["dtype", "head_dim", "value_dim", "chunk", "initial_state", "normalise"],
}


# Its intermediates are bf16 for fp16 inputs too. For fp32 they are not, so that is left out here.
@attncheck.kernel(
    **_GDN | {"dtypes": ["bf16", "fp16"]},
    gqa=False,
    accepts={"grad": False},
    arithmetic=attncheck.Arithmetic(weights="bf16", matmul="tf32"),
)
def gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None,
    normalise: bool,
    chunk_size: int,
) -> Any:
    options = _options(initial_state, normalise)
    return ops.chunk_gated_delta_rule(q, k, v, g, beta, chunk_size=chunk_size, **options)


@attncheck.kernel(
    **_GDN,
    accepts={"grad": False},
    arithmetic=attncheck.Arithmetic(weights="fp32"),
    cases_per_shape=4,  # the length is compiled in
)
def gdn_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None,
    normalise: bool,
) -> Any:
    return ops.recurrent_gated_delta_rule(q, k, v, g, beta, **_options(initial_state, normalise))


def _options(initial_state: Tensor | None, normalise: bool) -> dict[str, Any]:
    return {
        "initial_state": initial_state,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": normalise,
        "backend": "cutile",
    }


@attncheck.kernel(
    **_COMMON,
    op="rope",
    head_dims=range(8, 257, 2),
    gradients=["q", "k"],
    exempt=["inputs"],  # it turns Q and K in place
    arithmetic=attncheck.Arithmetic(rotation="input"),  # with 16-bit tables it casts nothing up
    compiles_for=["dtype", "head_dim", "rotary_dim", "heads_q", "heads_kv", "table_dtype"],
    cases_per_shape=4,  # the length is compiled in
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int) -> Any:
    """Its tables hold each angle twice, and it takes the turned channels as a share."""
    cos, sin = (torch.cat([each, each], -1) for each in (cos, sin))
    share = min(1.0, (rotary_dim + 0.5) / q.shape[-1])
    return ops.apply_rope_base(q, k, cos, sin, partial_rotary_factor=share, backend="cutile")


def _has_a_backward_pass(case: Any) -> bool:
    """`_RMSNorm.backward` says that it is not implemented with an offset."""
    return not (case.grad and case.offset)


@attncheck.kernel(
    **_COMMON,
    op="rms_norm",
    accepts=_has_a_backward_pass,
    compiles_for=["dtype", "dim", "eps", "offset"],
)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float, offset: float) -> Any:
    return ops.rms_norm(x, x.shape[-1:], weight, eps, offset=offset, backend="cutile")
