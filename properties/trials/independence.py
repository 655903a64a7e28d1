"""Dropout: one weight's fate must say nothing of another's.

For pairs of weights, we take those whose first has the rarer fate, and count the drops among their
seconds. No weight is in two pairs, so under independence that count is binomial.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from torch import Tensor

from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.result import Result
from attncheck.reference.attention.masks import Visibility

_AXES = ("sequences", "heads", "queries", "keys")
_MOST_PLANES = 32  # of (sequence, head), which are all compared with each other
_MOST_WEIGHTS = 2**20  # in the corner of the mask that is looked at
_STRIPE = 16
_FEWEST = 64  # visible weights; with fewer, even equal masks could be chance

# Whether each weight was dropped, and whether that is known because its key is visible.
Fates = tuple[NDArray[np.bool_], NDArray[np.bool_]]


def _fates(checked: CheckedCase, keep: Tensor) -> Fates:
    rows = max(64, _MOST_WEIGHTS // keep[:, :, 0].numel())
    keep = keep[:, :, :rows]
    known = Visibility(checked.problem).visible(slice(rows))[..., : keep.shape[3]].expand_as(keep)
    dropped, visible = torch.stack([known & ~keep, known]).cpu().numpy()
    require(np.count_nonzero(visible) >= _FEWEST)
    return dropped, visible


def _at(fates: Fates, index: Sequence[slice]) -> Fates:
    return fates[0][(*index,)], fates[1][(*index,)]


def _slack(p: float) -> float:
    """Return the bias allowed to a generator. A mask that is shared is far beyond it."""
    return max(dropout.RATE_STEP, min(p, 1 - p) / 4)


def _rare(fates: Fates, p: float) -> NDArray[np.bool_]:
    dropped, known = fates
    return dropped if p <= 0.5 else known & ~dropped


def _evidence(dropped: int, count: int, p: float) -> str:
    weights = f"{count:,} weights whose counterpart is {'dropped' if p <= 0.5 else 'kept'}"
    return f"Of {weights}, {dropped / count:.0%} are dropped, at p={p}."


def _go_together(dropped: ArrayLike, count: ArrayLike, p: float) -> NDArray[np.bool_]:
    """Mark the pairs that agree too often. A mask that repeats elsewhere can make any disagree."""
    agree = (np.asarray(dropped) > p * np.asarray(count)) == (p <= 0.5)
    return np.asarray(agree & dropout.is_unlikely(dropped, count, p, _slack(p)))


def _dependence(first: Fates, second: Fates, p: float) -> str | None:
    chosen = _rare(first, p) & second[1]
    count, dropped = (int(np.count_nonzero(x)) for x in (chosen, chosen & second[0]))
    return _evidence(dropped, count, p) if _go_together(dropped, count, p) else None


def _between_planes(fates: Fates, p: float) -> Iterator[str]:
    heads = fates[0].shape[1]
    rare, dropped, known = (
        torch.from_numpy(each).flatten(0, 1)[:_MOST_PLANES].flatten(1).float()
        for each in (_rare(fates, p), *fates)
    )
    counts, drops = ((rare @ each.T).triu(1).numpy() for each in (known, dropped))
    for first, second in np.argwhere(_go_together(drops, counts, p)):
        one, other = ("sequence {}, head {}".format(*divmod(x, heads)) for x in (first, second))
        evidence = _evidence(int(drops[first, second]), int(counts[first, second]), p)
        yield f"The dropout masks of {one} and of {other} are not independent.\n{evidence}"


def _along_axes(fates: Fates, p: float) -> Iterator[str]:
    """Yield repeats with each step or tile of an axis, as when a counter misses a term."""
    for axis, name in enumerate(_AXES):
        length = fates[0].shape[axis]
        for lag in sorted({*(1 << x for x in range(length.bit_length())), 3, 48, 96, 192}):
            if lag >= length:
                break
            firsts = np.flatnonzero(np.arange(length - lag) // lag % 2 == 0)
            one, other = (
                (fates[0].take(at, axis), fates[1].take(at, axis)) for at in (firsts, firsts + lag)
            )
            if evidence := _dependence(one, other, p):
                yield f"The dropout masks of {name} {lag} apart are not independent.\n{evidence}"


def _along_diagonals(fates: Fates, p: float) -> Iterator[str]:
    """Yield repeats where one index rises and another falls, as when a counter adds the two."""
    for one, other in ((0, 1), (1, 2), (1, 3), (2, 3)):
        for step in (1, -1):
            first, second = [slice(None)] * 4, [slice(None)] * 4
            first[one], second[one] = slice(0, fates[0].shape[one] - 1, 2), slice(1, None, 2)
            first[other], second[other] = (slice(-1), slice(1, None))[::step]
            if evidence := _dependence(_at(fates, first), _at(fates, second), p):
                both = f"{_AXES[one]} and {_AXES[other]}"
                yield f"The dropout mask repeats along a diagonal of {both}.\n{evidence}"


def _between_rows(fates: Fates, p: float) -> Iterator[str]:
    """Yield repeats in the next row at any distance, as when a counter has a wrong row stride."""
    rows, keys = fates[0].shape[2] // 2 * 2, fates[0].shape[3]
    if not rows:
        return
    size = fft.next_fast_len(2 * keys, real=True)
    first = fft.rfft(_rare(fates, p)[:, :, :rows:2], size).conj()
    drops, counts = (
        fft.irfft((first * fft.rfft(x[:, :, 1::2], size)).sum((0, 1, 2)), size).round()
        for x in fates
    )
    for shift in _go_together(drops, counts, p).nonzero()[0]:
        distance = f"{shift} later" if shift < keys else f"{size - shift} earlier"
        evidence = _evidence(int(drops[shift]), int(counts[shift]), p)
        yield f"A query's dropout mask recurs in the next query's, at keys {distance}.\n{evidence}"


def _uneven(fates: Fates, p: float) -> Iterator[str]:
    by_query = [each.sum(3, np.int32, keepdims=True) for each in fates]
    by_key = [each.sum(2, np.int32, keepdims=True) for each in fates]
    for axis, name in enumerate(_AXES):
        width, rest = 1 if axis < 2 else _STRIPE, tuple({0, 1, 2, 3} - {axis})
        drops, counts = (
            np.add.reduceat(each.sum(rest), range(0, each.shape[axis], width))
            for each in (by_key if axis == 3 else by_query)
        )
        for place in dropout.is_unlikely(drops, counts, p, _slack(p)).nonzero()[0]:
            some = f"{name} {place * width} to {place * width + width - 1}"
            where = some if width > 1 else f"{name[:-1]} {place}"
            share = drops[place] / counts[place]
            yield f"In {where}, dropout removed {share:.0%} of {counts[place]:,} weights at p={p}."


def _independent(checked: CheckedCase) -> Result | None:
    require(checked.is_random)
    fates, p = _fates(checked, checked.problem["keep"]), checked.case.dropout_p
    for find in (_along_axes, _between_rows, _along_diagonals, _between_planes, _uneven):
        if message := next(find(fates, p), None):
            return checked.failure("wrong", message, tensor="dropout")
    return None


def _reseeded(bit: int, checked: CheckedCase) -> Result | None:
    problem, case = checked.problem, checked.case
    require(checked.is_random)
    keys, other = min(case.max_k, case.value_dim), case.replace(seed=case.seed ^ (1 << bit))
    first = _fates(checked, problem["keep"][..., :keys])
    reseeded = dataclasses.replace(problem, case=other)
    keep = dropout.recover_keep(checked.kernel, reseeded, checked.observer, keys)
    if evidence := _dependence(first, _fates(checked, keep), case.dropout_p):
        seeds = f"seeds {case.seed} and {other.seed}"
        message = f"The dropout masks of {seeds} are not independent.\n{evidence}"
        return checked.failure("wrong", message, tensor="dropout")
    return None


TRIALS = {
    "dropout:positions": Trial(_independent, math.inf),
    "dropout:seed": Trial(partial(_reseeded, 0), 3),
    # No higher, since many generators take a seed of 32 bits.
    "dropout:high-seed": Trial(partial(_reseeded, 24), 1),
}
