"""Walking over the tiles of the scores that hold something visible.

A tile is (own rows, other rows), whether the program owns queries or keys. So only the indices
`query` and `key` know which way round it lies.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.reference.fused.arguments import Form, Job, Matrix, Scales, Sizes


class Work(NamedTuple):
    """One program's share."""

    sizes: Sizes
    scales: Scales
    batch: Any
    head: Any
    start: Any  # its first own row
    column: Any  # its first column of the result
    length_q: Any
    length_k: Any
    shift: Any  # the key at which query 0 stands
    slope: Any
    # The head's first row in each kind of tensor.
    first_query: Any
    first_key: Any
    first_own: Any
    # It visits `visits` tiles: the first `leading`, and then those after `skipped` more.
    visits: Any
    leading: Any
    skipped: Any


class Tile(NamedTuple):
    start: Any  # its first other row
    query: Any
    key: Any
    visible: Any
    any_visible: Any
    bias: Any
    dropout: Any  # keep / (1 - p)


@triton.jit
def begin(job: Job, form: Form) -> Work:
    sizes = Sizes(*[tl.load(each) for each in job.sizes])
    scales = Scales(*[tl.load(each) for each in job.scales])
    parts = 1 if form.result == "dbias" else width(sizes, form) // form.columns
    column, rest = tl.program_id(0) % parts * form.columns, tl.program_id(0) // parts
    sequence_head, tile = rest % (sizes.batch * sizes.heads), rest // (sizes.batch * sizes.heads)
    batch, head = sequence_head // sizes.heads, sequence_head % sizes.heads
    length_q, length_k = tl.load(job.lengths_q + batch), tl.load(job.lengths_k + batch)
    shift = (length_k - length_q) * sizes.bottom_right

    first_query = sequence_head.to(tl.int64) * sizes.padded_q
    if form.by_keys:
        start, first_own = tile * form.own, sequence_head.to(tl.int64) * sizes.padded_k
        low, high = start - shift - sizes.right, start + form.own - shift + sizes.left
        high = tl.where(start < sizes.sinks, length_q, tl.minimum(high, length_q))
        high, sinks = tl.where(start < length_k, high, 0), 0
    else:  # under a causal mask the last queries take longest, so they go first
        start, first_own = sizes.padded_q - (tile + 1) * form.own, first_query
        low, high = start + shift - sizes.left, start + form.own + shift + sizes.right
        high, sinks = tl.where(start < length_q, tl.minimum(high, length_k), 0), sizes.sinks
    stop = tl.cdiv(tl.maximum(high, 0), form.other)
    first = tl.minimum(tl.maximum(low, 0) // form.other, stop)
    leading = tl.minimum(tl.cdiv(sinks, form.other), first)
    return Work(
        sizes,
        scales,
        batch,
        head,
        start,
        column,
        length_q,
        length_k,
        shift,
        tl.load(job.slopes + head),
        first_query,
        (sequence_head // sizes.group).to(tl.int64) * sizes.padded_k,
        first_own,
        leading + stop - first,
        leading,
        first - leading,
    )


@triton.jit
def width(sizes: Sizes, form: Form) -> tl.tensor:
    return sizes.steps * form.depth if form.wide else form.depth


@triton.jit
def visit(job: Job, work: Work, number: tl.tensor, form: Form) -> Tile:
    sizes = work.sizes
    start = tl.where(number < work.leading, number, number + work.skipped) * form.other
    own = (work.start + tl.arange(0, form.own))[:, None]
    other = (start + tl.arange(0, form.other))[None, :]
    query, key = other if form.by_keys else own, own if form.by_keys else other
    diagonal = query + work.shift
    visible = (query < work.length_q) & (key < work.length_k) & (key <= diagonal + sizes.right)
    visible &= (key >= diagonal - sizes.left) | (key < sizes.sinks)
    any_visible, bias, dropout = True, 0.0, 1.0
    if form.extras:
        bias = tl.zeros(visible.shape, tl.float32)
        dropout = tl.zeros(visible.shape, work.scales.dropout.dtype) + work.scales.dropout
        if sizes.mask_group != 0:
            place = offsets(job.mask, work.batch, work.head // sizes.mask_group, query, key)
            visible &= tl.load(job.mask.pointer + place, visible, 0) != 0
        if sizes.has_bias != 0:
            place = offsets(job.bias, work.batch, work.head, query, key)
            bias = tl.load(job.bias.pointer + place, visible, 0.0)
            visible &= bias != float("-inf")
            bias = tl.where(visible, bias, 0.0)
        if sizes.has_dropout != 0:
            place = offsets(job.keep, work.batch, work.head, query, key)
            dropout = tl.where(tl.load(job.keep.pointer + place, visible, 0) != 0, dropout, 0.0)
        any_visible = tl.max(visible.to(tl.int32)) != 0
    return Tile(start, query, key, visible, any_visible, bias, dropout)


@triton.jit
def offsets(
    matrix: Matrix, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    strides = matrix.strides  # of 64 bits
    first = batch * tl.load(strides) + head * tl.load(strides + 1)
    return first + query * tl.load(strides + 2) + key * tl.load(strides + 3)


@triton.jit
def alibi(work: Work, tile: Tile) -> tl.tensor:
    return -work.slope * tl.abs(tile.key - tile.query - work.shift).to(work.slope.dtype)


@triton.jit
def of_queries(pointer: tl.tensor, work: Work, tile: Tile) -> tl.tensor:
    return tl.load(pointer + work.first_query + tile.query)


@triton.jit
def own_rows(pointer: tl.tensor, work: Work, form: Form) -> tl.tensor:
    """Return pointers into a tensor with one number for each query head and own row."""
    return pointer + work.first_own + work.start + tl.arange(0, form.own)


@triton.jit
def _block(
    pointer: tl.tensor,
    work: Work,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    form: Form,
) -> tl.tensor:
    stride = width(work.sizes, form)
    within = tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]
    return pointer + (row * stride + column) + within


@triton.jit
def factors(
    queried: tl.tensor, keyed: tl.tensor, work: Work, tile: Tile, step: tl.tensor, form: Form
) -> tuple[tl.tensor, tl.tensor]:
    """Return what is multiplied in one step of the tile's product over the head dim."""
    own, other = keyed if form.by_keys else queried, queried if form.by_keys else keyed
    own_row = (work.first_key if form.by_keys else work.first_query) + work.start
    other_row = (work.first_query if form.by_keys else work.first_key) + tile.start
    own = _block(own, work, own_row, step * form.depth, form.own, form.depth, form)
    other = _block(other, work, other_row, step * form.depth, form.other, form.depth, form)
    return tl.load(own), tl.trans(tl.load(other))


@triton.jit
def summed_operand(job: Job, work: Work, tile: Tile, form: Form) -> tl.tensor:
    """Return the rows of which the result is a weighted sum, in the program's columns."""
    if form.by_keys:
        pointer = job.q if form.result == "dk" else job.dout
    else:
        pointer = job.k if form.result == "dq" else job.v
    return other_rows(pointer, work, tile, form)


@triton.jit
def other_rows(pointer: tl.tensor, work: Work, tile: Tile, form: Form) -> tl.tensor:
    """Return the tile's rows of an operand, in the program's columns."""
    row = (work.first_query if form.by_keys else work.first_key) + tile.start
    return tl.load(_block(pointer, work, row, work.column, form.other, form.columns, form))


@triton.jit
def own_step(pointer: tl.tensor, work: Work, step: tl.tensor, form: Form) -> tl.tensor:
    """Return the program's own rows of a tensor for each query head, in one step's columns."""
    row = work.first_own + work.start
    return tl.load(_block(pointer, work, row, step * form.depth, form.own, form.depth, form))


@triton.jit
def store(pointer: tl.tensor, work: Work, sums: tl.tensor, form: Form) -> None:
    row = work.first_own + work.start
    tl.store(_block(pointer, work, row, work.column, form.own, form.columns, form), sums)


@triton.jit
def store_totals(pointer: tl.tensor, work: Work, totals: tl.tensor, form: Form) -> None:
    if work.column == 0:
        tl.store(own_rows(pointer, work, form), totals)


@triton.jit
def tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return tanh and its slope. Near 0, dividing by the log cancels exp's rounding (Kahan)."""
    exponent = -2 * tl.abs(x)
    decay = tl.exp(exponent)
    near = tl.where(decay == 1, exponent, (decay - 1) * exponent / tl.log(decay))
    less_one = tl.where(decay < 0.5, decay - 1, near)
    size = -less_one / (2 + less_one)
    return tl.where(x < 0, -size, size), 4 * decay / ((1 + decay) * (1 + decay))
