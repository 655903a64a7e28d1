"""Two partial results, in the form that both of vLLM's `merge_attn_states` take."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TWO_STATES: dict[str, Any] = {
    "parts": 2,
    "empty_part": (0, math.inf),  # as FlashAttention 2 gives it. The kernels make that -inf
    "empty_lse": -math.inf,
}


def merged_by(merge: Callable[..., None], outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Call `merge(out, lse, prefix, its LSE, suffix, its LSE)`."""
    prefix, suffix = (each.transpose(1, 2).flatten(0, 1).contiguous() for each in outs)
    prefix_lse, suffix_lse = (each.transpose(0, 1).flatten(1).contiguous() for each in lses)
    out, lse = torch.empty_like(prefix), torch.empty_like(prefix_lse)
    merge(out, lse, prefix, prefix_lse, suffix, suffix_lse)
    batch, heads, queries = lses.shape[1:]
    out, lse = out.view(batch, queries, heads, -1), lse.view(heads, batch, queries)
    return out.transpose(1, 2), lse.transpose(0, 1)
