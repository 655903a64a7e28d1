"""Offsets and grids that outgrow their integers."""

from collections.abc import Callable

import torch
from torch import Tensor

from attncheck.kernels.faults import dense, memory
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import SMALL_DIMS, Call, Gradients, Results, Saved, attend, band

CLASS = "integer width, launch limits"

GRID_LIMIT = 65535  # of CUDA's second and third axes


def _int16(offsets: Tensor) -> Tensor:
    return (offsets + 2**15) % 2**16 - 2**15


def _int32(offsets: Tensor) -> Tensor:
    return (offsets + 2**31) % 2**32 - 2**31


def _uint32(offsets: Tensor) -> Tensor:
    return offsets % 2**32


def _narrowed(tensor: Tensor, axis: int, narrow: Callable[[Tensor], Tensor]) -> Tensor:
    """Return each element's offset, when index times stride is narrowed along one axis."""
    steps = torch.arange(tensor.shape[axis], device=tensor.device) * tensor.stride(axis)
    errors = (narrow(steps) - steps).view(-1, *[1] * (tensor.dim() - 1 - axis))
    return memory.offsets(tensor) + errors


def _wrapped(tensor: Tensor, axis: int, narrow: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the tensor as it is read at those offsets."""
    last = torch.tensor((tensor.shape[axis] - 1) * tensor.stride(axis))
    return (
        tensor if narrow(last) == last else memory.misread(tensor, _narrowed(tensor, axis, narrow))
    )


@planted(CLASS)
def batch_offset_int32(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """The offset of a batch in K and V is a signed 32-bit product."""
    k, v = _wrapped(k, 0, _int32), _wrapped(v, 0, _int32)
    return attend(Call(q, k, v, scale, band(q, k, causal)))


@planted(CLASS)
def head_offset_uint32(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """The offset of a head in Q is an unsigned 32-bit product."""
    return attend(Call(_wrapped(q, 1, _uint32), k, v, scale, band(q, k, causal)))


@planted(CLASS)
def token_offset_int32_in_backward(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """In the backward pass only, the offset of a token in V is a signed 32-bit product."""

    def backward(call: Call, saved: Saved) -> Gradients:
        return dense.backward(call.replace(v=_wrapped(v, 2, _int32)), saved)

    return attend(Call(q, k, v, scale, band(q, k, causal)), backward=backward)


def _paged(
    pool: Tensor, table: Tensor, lengths: Tensor, narrow: Callable[[Tensor], Tensor]
) -> Tensor:
    starts = narrow(table.long() * memory.pages_in_use(pool, table, lengths) * pool.stride(0))
    pages = memory.read(pool, starts[..., None, None, None] + memory.offsets(pool[0]))
    return memory.up_to(memory.from_pages(pages), lengths)


@planted(CLASS, gradients=[])
def page_offset_int32(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """A page's id times its stride is a signed 32-bit product."""
    k, v = (_paged(pool, block_table, seqlens_k, _int32) for pool in (k, v))
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, lengths_k=seqlens_k)))


@planted(CLASS, gradients=[])
def page_offset_uint32(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """A page's id times its stride is an unsigned 32-bit product."""
    k, v = (_paged(pool, block_table, seqlens_k, _uint32) for pool in (k, v))
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, lengths_k=seqlens_k)))


@planted(CLASS, head_dims=SMALL_DIMS)
def grid_too_large(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """Batch times heads is one axis of the grid, so the launch fails from 65,536 on."""
    if q.shape[0] * q.shape[1] > GRID_LIMIT:
        raise RuntimeError("launch failed: invalid configuration argument")
    return attend(Call(q, k, v, scale, band(q, k, causal)))


@planted(CLASS)
def mask_row_offset_int32(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
) -> Results:
    """The offset of a row in the mask is a signed 32-bit product."""
    visible = band(q, k, causal)
    return attend(
        Call(q, k, v, scale, visible if mask is None else visible & _wrapped(mask, 2, _int32))
    )


@planted(CLASS)
def bias_head_offset_uint32(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None
) -> Results:
    """The offset of a head in the bias is an unsigned 32-bit product."""
    bias = None if bias is None else _wrapped(bias, 1, _uint32)
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, bias=bias)


@planted(CLASS, gradients=[])
def table_row_offset_int16(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_table: Tensor,
    seqlens_k: Tensor,
) -> Results:
    """The offset of a row in the block table is a signed 16-bit product."""
    table = _wrapped(block_table, 0, _int16)
    k, v = (_paged(pool, table, seqlens_k, Tensor.long) for pool in (k, v))
    return dense.forward(Call(q, k, v, scale, band(q, k, causal, lengths_k=seqlens_k)))


@planted(CLASS, gradients=[])
def output_offset_int32(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Results:
    """The output has Q's strides, and the offset of a head in it is a signed 32-bit product."""
    values, lse = dense.forward(Call(q, k, v, scale, band(q, k, causal)))
    if not all(q.stride()):
        return values, lse
    out = q.new_empty_strided(q.shape, q.stride()).zero_()
    memory.write(out, _narrowed(out, 1, _int32), values)
    return out, lse
