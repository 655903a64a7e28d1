"""The gated delta rule by chunks, in plain torch, with every feature and its own backward pass."""

import torch
from torch import Tensor

from attncheck.kernels.contract import kernel
from attncheck.kernels.delta_rule.passes import by_chunks
from attncheck.reference.formats import DTYPES

_DIMS = range(1, 257)


@kernel(
    op="delta_rule",
    dtypes=DTYPES,
    head_dims=_DIMS,
    value_dims=_DIMS,
    accepts={
        "gate": ["head", "channel"],
        "pool": ["none", "fp32", "input"],
        "chunk": [64, 16, 32, 128, 8],
    },
    gradients=["q", "k", "v", "g", "beta", "initial_state"],
    deterministic=True,
)
def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    normalise: bool = False,
    state_layout: str = "kv",
    chunk_size: int = 64,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return out and the final state. With a pool, that goes into the pool instead."""
    if normalise:
        q, k = (_normalised(each) for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
    operands = [
        x.transpose(1, 2) for x in (q, k, v, g if g.dim() == 4 else g[..., None], beta[..., None])
    ]
    if state_pool is not None and state_indices is not None:
        initial_state = state_pool[state_indices].float()
    if initial_state is None:
        count = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
        state = v.new_zeros(count, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
    else:
        state = initial_state.mT if state_layout == "vk" else initial_state
    options = (k.shape[3] ** -0.5 if scale is None else scale, chunk_size)

    if cu_seqlens is None:
        out, state = by_chunks(*operands, state, *options)
    else:
        sequences = zip(
            *(x.split(cu_seqlens.diff().tolist(), 2) for x in operands), state.split(1), strict=True
        )
        outs, states = zip(*(by_chunks(*each, *options) for each in sequences), strict=True)
        out, state = torch.cat(outs, 2), torch.cat(states)
    out, state = out.transpose(1, 2), state.mT if state_layout == "vk" else state
    if state_pool is None or state_indices is None:
        return out, state
    has_slot = state_indices >= 0
    state_pool[state_indices[has_slot]] = state[has_slot].detach().to(state_pool.dtype)
    return out, None


def _normalised(x: Tensor) -> Tensor:
    rows = x.float()
    return (rows * (rows.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
