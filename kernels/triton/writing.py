"""What is written before attention: new tokens into the cache, and a turned copy of Q.

One small kernel does both. It takes any strides and alignment, since a cache cannot be copied.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels.triton import launch
from attncheck.kernels.triton.addressing import (
    element,
    in_pages,
    locate_rows,
    offset,
    open_sizes,
    packed_queries,
)
from attncheck.kernels.triton.arguments import Matrix, Sizes, in_place, seal, unseal
from attncheck.kernels.triton.checks import Optionals, require
from attncheck.kernels.triton.numbers import narrow, to_codes
from attncheck.kernels.triton.serving import Rotary, heads_first
from attncheck.kernels.triton.variants import MAX_LENGTH, Variant

# It walks along the channels, so one shape serves every head dim.
_VARIANT = Variant(rows=16, keys=0, warps=4, stages=1, dim=64)


class Places(NamedTuple):
    """The fields of a `Call` that say where the sequences lie, in their order there."""

    starts_q: Tensor
    starts_k: Tensor
    lengths_q: Tensor
    lengths_k: Tensor
    pages: Tensor


class Job(NamedTuple):
    """Rows to write. It has the `Places`, so it stands for a `Call` in addressing."""

    starts_q: Any
    starts_k: Any
    lengths_q: Any
    lengths_k: Any
    pages: Any
    source: Matrix  # stored as the queries are
    target: Matrix
    cos: Matrix
    sin: Matrix
    descale: Matrix  # by sequence and head
    scales: Matrix  # by page or token
    dim: Any  # this and the rest are sealed
    pairs: Any  # 0 without RoPE
    positions: Any  # in the tables
    interleaved: Any
    to_cache: Any  # otherwise the target is stored as the queries are
    has_descale: Any
    has_scales: Any

    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Return the dtypes that tell its compilations apart. This runs on the host."""
        return self.source.pointer.dtype, self.target.pointer.dtype, self.cos.pointer.dtype


class Writer:
    """Launches the kernel for the sequences of one call."""

    def __init__(self, places: Places, sizes: Sizes, batch: int, optional: Optionals) -> None:
        rows = sizes.max_q * sizes.heads_kv * sizes.group
        require(max(rows, sizes.max_k) < MAX_LENGTH, "a sequence is too long")
        self._places, self._sizes, self._batch, self._optional = places, sizes, batch, optional

    def turned(self, q: Tensor, rotary: Rotary) -> Tensor:
        """Return a copy of Q, turned at its diagonal. Rows of no sequence are left unset."""
        target = q.new_empty(q.shape)
        self._write(q, target, None, None, rotary, to_cache=False)
        return target

    def append(
        self,
        new: Tensor,
        cache: Tensor,
        descale: Tensor | None,
        scales: Tensor | None,
        rotary: Rotary | None,
    ) -> None:
        """Store each sequence's new tokens as its last ones, turned and divided by their scales."""
        self._write(new, cache, descale, scales, rotary, to_cache=True)
        if not cache.is_inference():  # so that autograd notices, if it has saved the cache
            torch.autograd.graph.increment_version(cache)

    def _write(
        self,
        source: Tensor,
        target: Tensor,
        descale: Tensor | None,
        scales: Tensor | None,
        rotary: Rotary | None,
        *,
        to_cache: bool,
    ) -> None:
        cos, sin, interleaved = rotary or (None, None, False)
        positions, pairs = (0, 0) if cos is None else cos.shape
        heads, dim = source.shape[1], source.shape[-1]
        switches = (interleaved, to_cache, descale is not None, scales is not None)
        job = Job._make(
            (
                *self._places,
                *(_strides(each) for each in (source, target)),
                *(self._optional.matrix(x, torch.float32) for x in (cos, sin, descale, scales)),
                *(seal(int(each)) for each in (dim, pairs, positions, *switches)),
            )
        )
        # All heads count as one group, so that a tile is full even when a sequence has one token.
        sizes = self._sizes._replace(heads_kv=1, group=heads, rows_per_token=heads)
        sizes = sizes._replace(bottom_right=True) if to_cache else sizes._replace(page_size=0)
        programs = self._batch * -(-sizes.max_q * heads // _VARIANT.rows)
        launch.run(write_rows, programs, (job, launch.sealed(sizes), source, target), _VARIANT)


def _strides(tensor: Tensor) -> Matrix:
    """Describe the tensor's strides. For a pointer it has an empty tensor, which is aligned."""
    return in_place(heads_first(tensor))._replace(pointer=tensor.new_empty(0))


# Within a tuple, a pointer's alignment would make another variant, so these two stand alone.
@triton.jit(do_not_specialize_on_alignment=["source", "target"])
def write_rows(
    job: Job, sealed: Sizes, source: tl.tensor, target: tl.tensor, variant: Variant
) -> None:
    """Write the rows, in one program for each tile of a sequence's tokens times heads."""
    sizes = open_sizes(sealed)
    work, tile, first, _ = locate_rows(job, sizes, tl.program_id(0), variant)
    if first >= work.length_q:
        return

    rows = packed_queries(work, tile, variant)
    position, to_cache = rows.position + work.shift, unseal(job.to_cache) != 0
    # A new token that would stand before key 0 pads the batch, and has no slot.
    written = rows.valid & (tl.where(to_cache, position, 0) >= 0)
    outer = work.batch + tl.zeros_like(position)
    slot = tl.where(to_cache, work.start_k + position, rows.slot)
    if sizes.page_size != 0:
        outer, slot = in_pages(work, tl.maximum(position, 0), written)
    divisor = _factor(element(job.descale, work.batch, rows.head), job.has_descale, written)
    divisor *= _factor(element(job.scales, outer, rows.head, slot), job.has_scales, written)

    source_rows = (source + offset(job.source, work.batch, rows.head, rows.slot, 0))[:, None]
    target_rows = (target + offset(job.target, outer, rows.head, slot, 0))[:, None]
    dim = unseal(job.dim).to(tl.int32)
    for start in range(0, dim, variant.dim):
        channel = start + tl.arange(0, variant.dim)[None, :]
        exists = written[:, None] & (channel < dim)
        values = _turned(job, source_rows, position[:, None], channel, exists)
        if target.dtype.element_ty.primitive_bitwidth == 8:
            stored = to_codes(tl.div_rn(values, divisor[:, None]), target.dtype.element_ty)
        else:
            stored = narrow(values, target.dtype.element_ty)
        tl.store(target_rows + channel * unseal(job.target.key), stored, exists)


@triton.jit
def _factor(pointers: tl.tensor, switch: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointers, tl.where(wanted, unseal(switch), 0) != 0, 1.0)


@triton.jit
def _turned(
    job: Job, rows: tl.tensor, position: tl.tensor, channel: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Load these channels of the rows as float32, and turn those that the tables cover.

    A row before key 0 has no angle and stays as it is. One past the tables' end becomes NaN.
    """
    step, pairs = unseal(job.source.key), unseal(job.pairs).to(tl.int32)
    values = tl.load(rows + channel * step, exists, 0.0).to(tl.float32)
    if pairs != 0:
        interleaved = unseal(job.interleaved) != 0
        is_second = tl.where(interleaved, channel % 2, channel // pairs) != 0
        pair = tl.where(interleaved, channel // 2, channel % pairs)
        distance = tl.where(interleaved, 1, pairs)
        turns = exists & (channel < 2 * pairs) & (position >= 0)
        partner = channel + tl.where(is_second, -distance, distance)
        other = tl.load(rows + partner * step, turns, 0.0).to(tl.float32)
        has_angle = position < unseal(job.positions)
        cos = tl.load(element(job.cos, position, pair), turns & has_angle, 0.0).to(tl.float32)
        sin = tl.load(element(job.sin, position, pair), turns & has_angle, 0.0).to(tl.float32)
        turned = values * cos + other * tl.where(is_second, sin, -sin)
        values = tl.where(turns, tl.where(has_angle, turned, float("nan")), values)
    return values
