"""What the host passes to the kernels, in a form that Triton cannot specialise on.

Triton compiles a kernel anew when an integer is 1, is a multiple of 16, or outgrows 32 bits, and
`do_not_specialize` does not reach into tuples. So every integer travels sealed, as a large
multiple of 16, and the number of compiled variants does not depend on any size or stride.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BASE = 2**62
_SEAL = tl.constexpr(_BASE)
VECTOR_BYTES = 16  # the widest load


def seal(number: int) -> int:
    return _BASE + 16 * number


@triton.jit
def unseal(sealed: tl.tensor) -> tl.tensor:
    """Return the number that was sealed, as int64."""
    return (sealed - _SEAL) >> 4


class Operand(NamedTuple):
    """A tensor (batch or page, head, token, dim). Strides and dim are sealed counts of vectors."""

    pointer: Any
    outer: Any
    head: Any
    token: Any
    dim: Any


class Matrix(NamedTuple):
    """Single numbers at (batch or page, head, row, key). The strides are sealed."""

    pointer: Any
    outer: Any
    head: Any
    row: Any
    key: Any


class Sizes(NamedTuple):
    """The integers and switches of a call. They are sealed on the host and int32 in a kernel."""

    heads_kv: Any
    group: Any  # query heads for each KV head
    rows_per_token: Any  # the group, or with top-k whole tiles, so that a tile has one token
    max_q: Any
    max_k: Any
    left: Any  # an unbounded window is one that is wider than the sequences
    right: Any
    sink_tokens: Any
    bottom_right: Any
    splits: Any
    page_size: Any  # 0 without paging
    topk: Any  # 0 without top-k
    drop_below: Any  # dropout_p in units of 2^-24
    seed_low: Any
    seed_high: Any
    has_starts_q: Any
    has_starts_k: Any
    has_lengths_q: Any
    has_lengths_k: Any
    has_sink_logits: Any
    has_mask: Any
    has_bias: Any
    has_alibi: Any
    has_page_descales: Any
    chunk: Any = 0  # 0 without chunks
    ranges: Any = 0  # how many each sequence has
    has_tree_mask: Any = False
    block_rows: Any = 0  # 0 without a block mask
    block_keys: Any = 0


class Call(NamedTuple):
    """The inputs. A tensor that is absent is an empty one, and a switch in `Sizes` says so."""

    q: Operand
    k: Operand
    v: Operand
    starts_q: Any  # each sequence's first token
    starts_k: Any  # the same, or with paging its first entry in `pages`
    lengths_q: Any
    lengths_k: Any
    pages: Any
    topk_indices: Matrix
    mask: Matrix
    ranges: Matrix  # (batch, range, end)
    tree_mask: Matrix  # (batch, query, draft)
    block_mask: Matrix
    bias: Matrix
    alibi_slopes: Any
    sink_logits: Any
    qk_descale: Matrix  # q's times k's
    v_descale: Matrix
    k_scales: Matrix  # by page, or in a variant with `token_scales` by token
    v_scales: Matrix
    scale: Any
    softcap: Any  # 0 without a cap
    dropout_scale: Any  # 1 / (1 - p)

    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Return the dtypes that tell its compilations apart. This runs on the host."""
        return self.q.pointer.dtype, self.k.pointer.dtype

    def tensors(self) -> dict[str, Tensor]:
        """Return the call's tensors by field name. This runs on the host."""
        fields = self._asdict().items()
        held = {name: each[0] if isinstance(each, tuple) else each for name, each in fields}
        return {name: each for name, each in held.items() if isinstance(each, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Call":
        """Return a call with the same strides and numbers, but other tensors in these fields."""
        fields = self._asdict()
        for name, tensor in tensors.items():
            old = fields[name]
            has_strides = isinstance(old, Operand | Matrix)
            fields[name] = type(old)(tensor, *old[1:]) if has_strides else tensor
        return Call(**fields)


def vector_length(tensor: Tensor) -> int:
    return VECTOR_BYTES // tensor.element_size()


def vectorised(tensor: Tensor) -> Tensor:
    """Return the tensor if its rows are whole aligned vectors, or else a zero-padded copy."""
    length, dim = vector_length(tensor), tensor.shape[-1]
    *steps, last_step = tensor.stride()
    if last_step == 1 and math.gcd(length, dim, *steps) == length and _is_aligned(tensor):
        return tensor
    copy = tensor.new_zeros((*tensor.shape[:-1], dim + -dim % length))
    copy[..., :dim] = tensor
    return copy


def operand(tensor: Tensor) -> Operand:
    """Describe a vectorised tensor. A packed one, (token, head, dim), is one batch for all."""
    steps = tensor.stride()
    outer, head, token = steps[:3] if len(steps) == 4 else (0, steps[1], steps[0])
    length = vector_length(tensor)
    return Operand(tensor, *[seal(n // length) for n in (outer, head, token, tensor.shape[-1])])


def matrix(tensor: Tensor) -> Matrix:
    """Describe a tensor that has the leading axes of a `Matrix`. Axes of size 1 are broadcast."""
    return in_place(aligned(tensor))


def in_place(tensor: Tensor) -> Matrix:
    """Describe the tensor as `matrix` does, but never a copy of it."""
    steps = [step * (size > 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True)]
    return Matrix(tensor, *map(seal, steps + [0] * (4 - len(steps))))


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, copied if it is unaligned, for which Triton would compile again."""
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0
