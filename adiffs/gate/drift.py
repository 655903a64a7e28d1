"""Drift: errors that grew from a baseline while they stayed inside the budget.

Identical cases have identical inputs, so each gives the ratio of two RMS errors. These are plain
numbers, not sigmas, so a looser declaration or another budget hides nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from attncheck.adiffs.gate.comparison import Comparison, touched
from attncheck.adiffs.results import Numbers, Rows

# The chance that errors which grew by just the least effect block, shared equally among all the
# groups of one gate. An unchanged kernel's chance is far smaller.
ALPHA = 0.002
_TAIL_ALPHA = 0.0005  # likewise, among its tests for a few cases
# Growth that does not count, however sure it is. A 16-bit result's error is mostly its last few
# roundings, which the order of the sums does not change. A float32 result's error is the sums'
# own. `docs/gate.md` has the measurements.
LEAST_GROWTH = 1.10
LEAST_GROWTH_IN_FP32 = 2.0
LEAST_PAIRS = 10  # with fewer, no signed-rank test can reach ALPHA
ENOUGH_PAIRS = 100  # with fewer, growth of 25% is often missed
# For each factor, the share of cases whose error may grow by that much when only the order of the
# sums changes.
_TAILS = {1.5: 0.01, 3.0: 0.005, 8.0: 0.002}
_MATERIAL = 0.75  # of the baseline's median error, in sigmas. Smaller errors vary more
_AGAINST = 3  # cases that grew, which one that shrank as much makes up for
_FP32_TENSORS = ("lse", "dsink", "max_logit")
_WIDEST_RATIO = 1000.0  # stands for growth from no error at all
_SIZES = {
    "head_dim": ((1, 32), (33, 64), (65, 128), (129, None)),
    "seq_q": ((0, 16), (17, 256), (257, None)),
    "seq_k": ((0, 16), (17, 256), (257, 2048), (2049, None)),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Drift:
    tensor: str
    where: str
    pairs: int
    ratio: float  # the median
    p: float  # corrected for the number of tests
    rows: Rows  # among the pairs

    def __str__(self) -> str:
        growth = f"{self.ratio - 1:+.0%}" if self.ratio < 3 else f"{self.ratio:,.1f} times"
        p = f"= {self.p:.1g}" if self.p > 1e-12 else "< 1e-12"
        return f"{self.tensor}: RMS error {growth} in {self.where} ({self.pairs:,} pairs, p {p})"


class Pairs:
    """One tensor's errors in the identical cases of a comparison."""

    def __init__(self, comparison: Comparison, tensor: str) -> None:
        old, new = comparison.baseline, comparison.candidate
        self.comparison, self.tensor = comparison, tensor
        before = old.number(tensor, "rms_abs_error")[comparison.before]
        after = new.number(tensor, "rms_abs_error")[comparison.after]
        usable = (old.accurate & old.checked(tensor))[comparison.before]
        usable &= new.accurate[comparison.after] & (before + after > 0)
        for entry, rows in comparison.recorded:
            if tensor in touched(entry):
                usable &= ~rows[comparison.after]
        self.before, self.after, self.rows = before[usable], after[usable], comparison.after[usable]
        with np.errstate(divide="ignore"):
            ratio = np.clip(self.after / self.before, 1 / _WIDEST_RATIO, _WIDEST_RATIO)
        self.log_ratio: Numbers = np.log(ratio)
        fp32 = new.dtypes["fp32"][self.rows] | (tensor in _FP32_TENSORS)
        self.least = np.where(fp32, LEAST_GROWTH_IN_FP32, LEAST_GROWTH)
        self.excess = self.log_ratio - np.log(self.least)
        self._fp32 = fp32
        self._sigmas = [
            side.number(tensor, "rms")[rows[usable]]
            for side, rows in ((old, comparison.before), (new, comparison.after))
        ]
        # A screen's figures are higher than the whole budget's, so they go only with their like.
        is_higher = new.screened[comparison.after] & ~old.screened[comparison.before]
        self._sigmas[1][is_higher[usable]] = 0

    @cached_property
    def material(self) -> Numbers:
        """The log of each change beyond what is usual, or 0 if its error is too small to matter."""
        (old, new), ratio = self._sigmas, np.exp(self.log_ratio)
        # The larger error in the sigmas of either side, so that a looser declaration hides none.
        larger = np.maximum(old * np.maximum(ratio, 1), new * np.maximum(1 / ratio, 1))
        found = np.zeros(len(ratio))
        for rows, slack in ((self._fp32, LEAST_GROWTH_IN_FP32), (~self._fp32, 1)):
            if rows.any():
                usual = np.clip(np.median(self.log_ratio[rows]), 0, np.log(self.least[rows]))
                change = self.log_ratio[rows] - usual
                beyond = np.sign(change) * np.maximum(abs(change) - math.log(slack), 0)
                found[rows] = beyond * (larger[rows] >= _MATERIAL * np.median(old[rows]))
        return found

    @cached_property
    def groups(self) -> dict[str, Rows]:
        """The groups to test by name: all cases and each dtype's, whole and by feature and size."""
        new = self.comparison.candidate
        parts = {f" with {name}": rows[self.rows] for name, rows in new.features.items()}
        parts |= {f" without {name}": ~new.features[name][self.rows] for name in ("causal", "gqa")}
        for fact, ranges in _SIZES.items():
            codes, values = new.column(fact)
            sizes = np.array(values, float)[codes[self.rows]]  # NaN where a family lacks it
            for low, high in ranges:
                name = f" with {fact} {low} " + (f"to {high}" if high else "or more")
                parts[name] = (sizes >= low) & (sizes <= (high or math.inf))
        everything = np.ones(len(self.rows), bool)
        wholes = {"all": everything} | {x: rows[self.rows] for x, rows in new.dtypes.items()}
        groups: dict[bytes, tuple[str, Rows]] = {}
        for part, of_part in ({"": everything} | parts).items():
            for whole, of_whole in wholes.items():
                if (rows := of_whole & of_part).sum() >= LEAST_PAIRS:
                    groups.setdefault(np.packbits(rows).tobytes(), (f"{whole} cases{part}", rows))
        return dict(groups.values())

    def ratio(self, rows: Rows) -> float:
        return math.exp(np.median(self.log_ratio[rows]))


def pairs_of(comparison: Comparison) -> list[Pairs]:
    found = (Pairs(comparison, tensor) for tensor in comparison.baseline.tensors)
    return [each for each in found if each.rows.size]


def drifts(all_pairs: Sequence[Pairs]) -> Iterator[tuple[Pairs, Drift]]:
    """Yield the clearest drift of each tensor, then the clearest in the cases that it leaves."""
    tests = sum(len(pairs.groups) for pairs in all_pairs)
    for pairs in all_pairs:
        left = np.ones(len(pairs.rows), bool)
        while True:
            scores = {name: _z(pairs.excess[rows & left]) for name, rows in pairs.groups.items()}
            where = max(scores, key=scores.__getitem__, default="")
            if not where or (p := tests * math.erfc(scores[where] / math.sqrt(2)) / 2) > ALPHA:
                break
            yield pairs, _drift(pairs, where, pairs.groups[where], p)
            left &= ~pairs.groups[where]
        chance, rows = min((_tail(pairs, left, x) for x in _TAILS), key=lambda each: each[0])
        if (p := len(all_pairs) * len(_TAILS) * chance) <= _TAIL_ALPHA:
            low, high = np.exp([pairs.log_ratio[rows].min(), pairs.log_ratio[rows].max()])
            where = f"{rows.sum():,} of {len(rows):,} cases, from {low:,.1f} to {high:,.1f} times"
            yield pairs, _drift(pairs, where, rows, p)


def _drift(pairs: Pairs, where: str, rows: Rows, p: float) -> Drift:
    size, ratio = int(rows.sum()), pairs.ratio(rows)
    return Drift(tensor=pairs.tensor, where=where, pairs=size, ratio=ratio, p=p, rows=rows)


def _tail(pairs: Pairs, among: Rows, factor: float) -> tuple[float, Rows]:
    """Return the chance that so many errors grow by the factor, by a binomial test, and which."""
    grew, shrank = (among & (sign * pairs.material >= math.log(factor)) for sign in (1, -1))
    if (excess := int(grew.sum() - _AGAINST * shrank.sum())) < 2:
        return 1.0, grew
    from scipy import special

    return float(special.bdtrc(excess - 1, int(among.sum()), _TAILS[factor])), grew


def _z(excess: Numbers) -> float:
    """Return Wilcoxon's signed-rank statistic, whose normal form understates a small sample."""
    if len(excess) < LEAST_PAIRS or 4 * np.count_nonzero(excess > 0) < len(excess):
        return 0.0  # the statistic is below 0
    from scipy import stats

    result: Any = stats.wilcoxon(excess, alternative="greater", method="approx")
    return float(result.zstatistic)
