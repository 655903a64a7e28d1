"""Addressing: what a program works on, and where each token lies. Every offset is 64-bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.triton.arguments import Call, Matrix, Operand, Sizes, unseal
from attncheck.kernels.triton.numbers import narrow
from attncheck.kernels.triton.variants import Variant


class Work(NamedTuple):
    """One program's KV head of one sequence."""

    call: Call
    sizes: Sizes
    batch: Any
    head_kv: Any
    start_q: Any
    start_k: Any
    length_q: Any
    length_k: Any
    shift: Any  # query i stands at key position i + shift


class Tokens(NamedTuple):
    """The queries or keys of a tile."""

    position: Any  # within the sequence
    head: Any
    outer: Any  # the batch or page that stores it ...
    slot: Any  # ... and its place there
    valid: Any
    first: Any  # the first position, where the positions run on from it


@triton.jit
def open_sizes(sealed: Sizes) -> Sizes:
    return Sizes(*[unseal(each).to(tl.int32) for each in sealed])


@triton.jit
def locate(call: Call, sizes: Sizes, number: tl.tensor) -> Work:
    """Return the work for KV head `number`, counted through the batch."""
    batch = number // sizes.heads_kv
    start_q = tl.load(call.starts_q + batch, sizes.has_starts_q != 0, 0)
    start_k = tl.load(call.starts_k + batch, sizes.has_starts_k != 0, 0)
    length_q = tl.load(call.lengths_q + batch, sizes.has_lengths_q != 0, sizes.max_q)
    length_k = tl.load(call.lengths_k + batch, sizes.has_lengths_k != 0, sizes.max_k)
    # Buffers are sized by the maxima, so a length that exceeds its own must not be followed.
    length_q, length_k = tl.minimum(length_q, sizes.max_q), tl.minimum(length_k, sizes.max_k)
    shift = (length_k - length_q) * sizes.bottom_right
    return Work(
        call, sizes, batch, number % sizes.heads_kv, start_q, start_k, length_q, length_k, shift
    )


@triton.jit
def locate_rows(
    call: Call, sizes: Sizes, number: tl.tensor, variant: Variant
) -> tuple[Work, tl.tensor, tl.tensor, tl.tensor]:
    """Return the work for row tile `number`, its index there, and its first and last query."""
    count = tl.cdiv(sizes.max_q * sizes.rows_per_token, variant.rows)
    tile = count - 1 - number % count  # under a causal mask the last rows take longest, so go first
    first = tile * variant.rows // sizes.rows_per_token
    last = ((tile + 1) * variant.rows - 1) // sizes.rows_per_token
    return locate(call, sizes, number // count), tile, first, last


@triton.jit
def queries_from(work: Work, first: tl.tensor, member: tl.tensor, variant: Variant) -> Tokens:
    """Return a tile of queries from one head of the KV head's group."""
    index = tl.arange(0, variant.rows) + first
    head = work.head_kv * work.sizes.group + member
    return Tokens(index, head, work.batch, work.start_q + index, index < work.length_q, first)


@triton.jit
def packed_queries(work: Work, tile: tl.tensor, variant: Variant) -> Tokens:
    """Return a tile whose rows run through each token's group of heads, so as to share K and V."""
    rows, sizes = tl.arange(0, variant.rows) + tile * variant.rows, work.sizes
    index, member = rows // sizes.rows_per_token, rows % sizes.rows_per_token
    valid = (index < work.length_q) & (member < sizes.group)
    head, first = work.head_kv * sizes.group + member, tile * variant.rows // sizes.rows_per_token
    return Tokens(index, head, work.batch, work.start_q + index, valid, first)


@triton.jit
def keys_from(work: Work, first: tl.tensor, query: tl.tensor, variant: Variant) -> Tokens:
    """Return a tile of keys. With top-k, it is a tile of those that `query` chose."""
    index = tl.arange(0, variant.keys) + first
    if variant.general and work.sizes.topk != 0:
        chosen = element(work.call.topk_indices, work.batch, work.head_kv, query, index)
        index = tl.load(chosen, index < work.sizes.topk, -1)
    valid = index < work.length_k
    outer, slot = work.batch, work.start_k + index
    if variant.general:
        valid &= index >= 0
        outer = outer + tl.zeros_like(index)
        if work.sizes.page_size != 0:
            outer, slot = in_pages(work, index, valid)
    elif variant.paged:
        outer, slot = in_pages(work, index, valid)
    return Tokens(index, work.head_kv, outer, slot, valid, first)


@triton.jit
def in_pages(work: Work, index: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the page of each key, and its slot there."""
    size = work.sizes.page_size
    return tl.load(work.call.pages + work.start_k + index // size, valid, 0), index % size


@triton.jit
def element(
    matrix: Matrix, outer: tl.tensor, head: tl.tensor, row: tl.tensor = 0, key: tl.tensor = 0
) -> tl.tensor:
    """Return pointers into a matrix. The indices broadcast."""
    return matrix.pointer + offset(matrix, outer, head, row, key)


@triton.jit
def offset(
    matrix: Matrix, outer: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor
) -> tl.tensor:
    start = outer * unseal(matrix.outer) + head * unseal(matrix.head)
    return start + row * unseal(matrix.row) + key * unseal(matrix.key)


@triton.jit
def per_query(matrix: Matrix, queries: Tokens) -> tl.tensor:
    """Return pointers to one number for each query, as in LSE, contiguous along a head."""
    return element(matrix, queries.outer, queries.head) + queries.slot


@triton.jit
def _rows(
    operand: Operand, tokens: Tokens, first: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to `width` columns from `first`, and which of those columns exist."""
    vector: tl.constexpr = 128 // operand.pointer.dtype.element_ty.primitive_bitwidth
    vectors = tokens.outer * unseal(operand.outer) + tokens.head * unseal(operand.head)
    vectors += tokens.slot * unseal(operand.token)
    columns = first + tl.arange(0, width)[None, :]
    exist = columns < unseal(operand.dim).to(tl.int32) * vector
    return operand.pointer + (vectors * vector)[:, None] + columns, exist


@triton.jit
def load(
    operand: Operand, tokens: Tokens, width: tl.constexpr, first: tl.constexpr = 0
) -> tl.tensor:
    """Load a (tokens, width) tile, with zeros for tokens and columns that do not exist."""
    pointers, exist = _rows(operand, tokens, first, width)
    return tl.load(pointers, exist & tokens.valid[:, None], 0.0)


@triton.jit
def store(operand: Operand, tokens: Tokens, values: tl.tensor) -> None:
    pointers, exist = _rows(operand, tokens, 0, values.shape[1])
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), exist & tokens.valid[:, None])


@triton.jit
def stream(
    operand: Operand,
    work: Work,
    start: tl.tensor,
    length: tl.tensor,
    size: tl.constexpr,
    variant: Variant,
) -> Any:
    """Return a source from which `fetch` loads one sequence's tiles, each of `size` tokens."""
    source = operand
    if variant.copy_engine:
        vector: tl.constexpr = 128 // operand.pointer.dtype.element_ty.primitive_bitwidth
        head, token = unseal(operand.head) * vector, unseal(operand.token) * vector
        dim = unseal(operand.dim).to(tl.int32) * vector
        source = tl.make_tensor_descriptor(
            operand.pointer + work.batch * (unseal(operand.outer) * vector) + start * token,
            [work.sizes.heads_kv * work.sizes.group, tl.maximum(length, 1), dim],
            [head, token, 1],
            [1, size, variant.dim],
        )
    return source


@triton.jit
def fetch(source: tl.tensor_descriptor, tokens: Tokens, variant: Variant) -> tl.tensor:
    """Load one tile of a loop from a `stream`, through the copy engine if the variant uses it."""
    if variant.copy_engine:
        tile = source.load([tokens.head, tokens.first, 0])
        tile = tile.reshape(tokens.position.shape[0], variant.dim)
    else:
        tile = load(source, tokens, variant.dim)
    return tile
