"""Faults in following a tensor's strides, or in laying out a result."""

import dataclasses

import torch
from torch import Tensor

from attncheck.kernels.faults import dense, memory
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import Call, Gradients, Results, Saved, Window, attend, band

CLASS = "strides and views"


@planted(CLASS, "AOTriton")
def gqa_bias_gradient(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None
) -> Tensor:
    """In the pass for dK and dV, the bias pointer does not move with the query head."""

    def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        return dense.attend_tiled(q, k, v, scale=scale, causal=causal, bias=bias)[0]

    if bias is None or bias.shape[1] == 1:
        return biased(q, k, v, bias)
    group = q.shape[1] // k.shape[1]
    stuck = bias.detach()[:, ::group].repeat_interleave(group, 1)
    for_keys = biased(q.detach(), k, v, stuck)
    return biased(q, k.detach(), v.detach(), bias) + (for_keys - for_keys.detach())


@planted(CLASS, "AOTriton")
def varlen_lse_padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> Results:
    """The LSE of packed sequences is `(B * H, longest)`, which is `(H, T)` only for one."""
    out, lse = dense.attend_tiled(
        q, k, v, scale=scale, causal=causal, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    lengths = cu_seqlens_q.diff()
    in_use = torch.arange(int(lengths.max()), device=q.device) < lengths[:, None]
    padded = lse.new_zeros((*in_use.shape, len(lse)))
    padded[in_use] = lse.T[: int(lengths.sum())]
    return out, padded.mT.flatten(0, 1)


@planted(CLASS)
def dout_taken_for_contiguous(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """The row sums of dO times O read dO with the strides of O."""

    def backward(call: Call, saved: Saved) -> Gradients:
        misread = memory.read(saved.dout, memory.offsets(saved.out))
        dq, dk, dv = dense.backward(call, saved)
        if not torch.equal(misread, saved.dout):
            # Only the term with the row sums is wrong, and V = 0 leaves that term alone.
            alone = call.replace(v=torch.zeros_like(v))
            error = dataclasses.replace(saved, dout=misread.float() - saved.dout.float())
            dq_error, dk_error, _ = dense.backward(alone, error)
            dq, dk = dq + dq_error, dk + dk_error
        return dq, dk, dv

    return attend(Call(q, k, v, scale, band(q, k, causal, window)), backward=backward)


@planted(CLASS)
def v_batch_stride_from_k(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> Results:
    """V is given K's batch stride, when their other strides are equal."""
    if k.stride()[1:] == v.stride()[1:] and k.stride(0) != v.stride(0):
        v = memory.misread(v, memory.offsets(v, strides=k.stride()))
    return attend(Call(q, k, v, scale, band(q, k, causal, window)))


@planted(CLASS)
def broadcast_heads_see_future(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """Without gradients, heads that share K by a stride of 0 all get the last row's causal mask.

    That path was written for one query, and is also taken for a few.
    """
    if k.shape[1] > 1 and k.stride(1) == 0 and not q.requires_grad and q.shape[2] <= dense.TILE:
        causal = False
    return attend(Call(q, k, v, scale, band(q, k, causal)))
