"""What the adapters of vLLM's Triton attention share: their claims, and most arguments."""

import math
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DEVICES, TRITON_DTYPES

_MOST_SPLIT_QUERIES = 8  # MAX_3D_QUERY_LEN. Longer calls are never split
_TILE_ROWS = 16
# Nearly everything is a constant of the kernel, and Triton also specialises on the strides.
_CONSTANTS = [
    *("dtype", "heads_q", "group", "head_dim", "page_size", "num_splits", "causal", "alibi"),
    *("window_left", "window_right", "attention_chunk", "bidirectional_ranges", "sink_logits"),
    *("fp8_operands", "quantised", "append", "out_dtype"),
    *("layout_q", "layout_k", "layout_v", "out_buffer"),
]

LAUNCH: dict[str, Any] = {
    "dtypes": TRITON_DTYPES,
    "head_dims": range(32, 513),  # from 32 by TritonAttentionBackend.supports_head_size
    "gradients": [],
    "empty_rows": False,  # in vLLM a causal query is itself a key
    "deterministic": True,
    "cuda_graphs": True,
    "devices": TRITON_DEVICES,
    "compiles_for": [] if INTERPRETED else _CONSTANTS,
    "compiles_with": [] if INTERPRETED else ["softcap", "tree_mask", "sink_tokens"],
    "cases_per_configuration": 90,
}
LAUNCH_FIELDS: dict[str, Any] = {
    "page_size": range(16, 2**16, 16),  # TritonAttentionBackend.supports_block_size
    "num_splits": [2**n for n in range(8)],  # the merge takes them as one block
    "group": range(1, 129),  # one tile holds all the query heads of a KV head
}


def is_expressible(case: attncheck.Case) -> bool:
    """Return whether the masks mean to vLLM what they mean to us: see `compute_kv_seq_mask`."""
    has_ranges = case.bidirectional_ranges != "none"
    if not case.causal and case.window_left != case.window_right:  # one width bounds both sides
        return False
    if case.sink_tokens and not case.causal:  # a window that keeps a prefix has no right bound
        return False
    # Chunks are causal, take the window's place, and give way to ranges.
    if case.attention_chunk and (not case.causal or case.window_left is not None or has_ranges):
        return False
    if case.alibi and (not case.causal or has_ranges):  # its distance has a sign
        return False
    if case.tree_mask != "none":
        if case.batch > 1 and case.tree_mask != "binary":  # all sequences share `qq_bias`
            return False
        # The interpreter takes `a and b` of two blocks for `b`, and so reads a bias for the prefix.
        if INTERPRETED and case.unequal_lengths:
            return False
    return case.num_splits == 1 or case.max_q <= _MOST_SPLIT_QUERIES


def qq_bias_of(tree_mask: Tensor | None) -> Tensor | None:
    """Return the tree as a bias. The kernel reads a whole tile of its rows, so it gets spares."""
    if tree_mask is None:
        return None
    return torch.nn.functional.pad(torch.where(tree_mask[0], 0, -math.inf), (0, 0, 0, _TILE_ROWS))


def split_arguments(q: Tensor, num_splits: int) -> dict[str, Any]:
    """Return the scratch for split keys, and a threshold that no batch reaches."""
    peaks = totals = partials = None
    if num_splits > 1:
        shape, dim = (*q.shape[:2], num_splits), 1 << (q.shape[2] - 1).bit_length()
        peaks, totals, partials = (
            q.new_empty(each, dtype=torch.float32) for each in (shape, shape, (*shape, dim))
        )
    return {
        "seq_threshold_3D": 2**31,
        "num_par_softmax_segments": num_splits,
        "softmax_segm_output": partials,
        "softmax_segm_max": peaks,
        "softmax_segm_expsum": totals,
    }
