"""The online softmax. Tiles, KV splits and the sink logit all join it in the same way."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.triton.addressing import Tokens, Work, per_query, store
from attncheck.kernels.triton.arguments import Matrix, Operand
from attncheck.kernels.triton.numbers import LOG2_E
from attncheck.kernels.triton.variants import Variant


class Softmax(NamedTuple):
    """Sums over the keys so far of exp(score - top): alone, and times the values."""

    top: Any
    total: Any
    weighted: Any


@triton.jit
def empty(variant: Variant) -> Softmax:
    total = tl.zeros((variant.rows,), tl.float32)
    return Softmax(total + float("-inf"), total, tl.zeros((variant.rows, variant.dim), tl.float32))


@triton.jit
def raise_top(softmax: Softmax, candidate: tl.tensor) -> tuple[Softmax, tl.tensor]:
    """Return the sums rescaled to a new maximum, and that maximum, or 0 in rows that have none."""
    top = tl.maximum(softmax.top, candidate)
    finite = tl.where(top == float("-inf"), 0.0, top)
    decay = tl.exp2((softmax.top - finite) * LOG2_E)
    return Softmax(top, softmax.total * decay, softmax.weighted * decay[:, None]), finite


@triton.jit
def merge(softmax: Softmax, other: Softmax) -> Softmax:
    softmax, top = raise_top(softmax, other.top)
    share = tl.exp2((other.top - top) * LOG2_E)
    values = softmax.weighted + other.weighted * share[:, None]
    return Softmax(softmax.top, softmax.total + other.total * share, values)


@triton.jit
def finish(work: Work, queries: Tokens, softmax: Softmax, out: Operand, lse: Matrix) -> None:
    """Add the sink, a key with no value, and store the results. Only this step counts it."""
    has_sink = tl.where(queries.valid, work.sizes.has_sink_logits, 0) != 0
    sink = tl.load(work.call.sink_logits + queries.head, has_sink, float("-inf"))
    softmax = merge(softmax, Softmax(sink, 1.0, 0.0))
    total = tl.where(softmax.total == 0, 1.0, softmax.total)  # a row that sees nothing
    store(out, queries, softmax.weighted * (work.call.dropout_scale / total)[:, None])
    tl.store(per_query(lse, queries), softmax.top + tl.log(total), queries.valid)
