"""A kernel that works out its own offsets, in 32 bits wherever no real tensor needs more."""

import torch
from torch import Tensor

from attncheck.kernels.sound import flash
from attncheck.kernels.sound.catalogue import EVERY_DTYPE, sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals

_TILE = 256  # rows


def _loaded(matrix: Tensor) -> Tensor:
    """Return a mask or a bias. A tile's start has 64 bits, and a row's place in it has 32."""
    batch, head, row, key = (torch.arange(size, device=matrix.device) for size in matrix.shape)
    starts = batch[:, None, None] * matrix.stride(0) + head[:, None] * matrix.stride(1)
    starts = starts + row // _TILE * _TILE * matrix.stride(2)
    within = ((row % _TILE)[:, None] * matrix.stride(2) + key * matrix.stride(3)).int()
    offsets = starts[..., None] + within
    return matrix.as_strided((int(offsets.max()) + 1,), (1,))[offsets]


@sound(dtypes=EVERY_DTYPE, gradients=[])
def own_offsets(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None,
) -> Results:
    """It reads masks and biases through their strides, and gives the output the strides of Q."""
    visible = diagonals(q, k, causal, (None, None))
    visible = visible if mask is None else visible & _loaded(mask)
    out, lse = flash.attention(
        q, k, v, scale, visible, bias=None if bias is None else _loaded(bias)
    )
    return q.new_empty_strided(q.shape, q.stride()).copy_(out) if all(q.stride()) else out, lse
