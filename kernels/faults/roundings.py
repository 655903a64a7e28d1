"""Roundings that are not declared, and wrong answers that are as small as such roundings."""

import dataclasses

import torch
from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import PLANTED, Planted, planted
from attncheck.kernels.faults.dense import Call, Results, attend, band
from attncheck.kernels.sound import SOUND
from attncheck.reference.arithmetic import Arithmetic

UNDECLARED, FAINT = "undeclared roundings", "faint wrong answers"

_LONG = 16384  # keys, from which a kernel takes another path

for _name in (
    *("eager", "prescaled", "truncating", "flushing"),
    *("bias_in_base_2", "narrow_accumulator"),
):
    _own = f"undeclared_{_name}"
    _kernel = dataclasses.replace(
        SOUND[_name],
        name=_own,
        address=f"{__package__}:{_own}",
        arithmetic=Arithmetic(normalised_weights=SOUND[_name].arithmetic.normalised_weights),
    )
    PLANTED[_own] = Planted(_kernel, UNDECLARED, None)


@planted(FAINT, head_dims=dense.SMALL_DIMS, gradients=[])
def last_partition_lost(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
    """At long context the number of partitions is rounded down, which loses the last keys."""
    kept = k.shape[2] if k.shape[2] < _LONG else (k.shape[2] - 1) // 4096 * 4096
    k, v = k[:, :, :kept], v[:, :, :kept]
    return dense.forward(Call(q, k, v, scale, band(q, k, False)))[0]


@planted(FAINT, head_dims=dense.SMALL_DIMS, gradients=[])
def partition_reads_earlier_keys(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
    """At long context, one partition takes its values with the first partition's K."""
    if k.shape[2] >= _LONG:
        k = torch.cat([k[:, :, :8192], k[:, :, :1024], k[:, :, 9216:]], 2)
    return dense.forward(Call(q, k, v, scale, band(q, k, False)))[0]


@planted(FAINT)
def scale_slightly_off(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """log2(e) is written as 1.44, so that the scale is 0.2% too small."""
    return attend(Call(q, k, v, scale * 1.44 / 1.442695, band(q, k, causal)))[0]


@planted(FAINT)
def epsilon_in_denominator(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Results:
    """The softmax's denominator has 0.02 added, to keep it from 0."""
    call = Call(q, k, v, scale, band(q, k, False))

    def forward(call: Call) -> Results:
        out, lse = dense.forward(call)
        total = (lse - call.scores().amax(3)).exp()[..., None]
        return (out * (total / (total + 0.02))).to(q.dtype), lse

    return attend(call, forward=forward)
