"""The band about the diagonal that causality, a window and sink tokens leave visible."""

from typing import NamedTuple

from attncheck.reference.case import Case


class Band(NamedTuple):
    """Query i sees key j if -left <= j - i - shift <= right. The first `sinks` keys ignore left."""

    shifts: tuple[int, ...]  # for each sequence, the key at which its query 0 stands
    left: int | None
    right: int | None
    sinks: int
    far: int  # a bound that hides nothing
    chunk: int | None  # no key further from the diagonal is visible
    has_exceptions: bool  # keys outside it may be revealed

    @classmethod
    def of(cls, case: Case) -> "Band":
        shifts = (0,) * case.batch
        if case.align != "top_left":
            shifts = tuple(k - q for q, k in zip(case.lengths_q, case.lengths_k, strict=True))
        right = 0 if case.causal else case.window_right
        sides = case.window_left, right, case.sink_tokens, case.max_q + case.max_k
        return cls(shifts, *sides, case.attention_chunk, case.bidirectional_ranges != "none")

    def bounds(self) -> tuple[int, int]:
        """Return `left` and `right` as numbers of at most `far`."""
        left, right = (self.far if x is None else min(x, self.far) for x in (self.left, self.right))
        return left, right

    def reach(self) -> range:
        """Return the values of j - i within which every sequence's keys lie, but for the sinks."""
        bounds = (self.far, self.far) if self.has_exceptions else self.bounds()
        left, right = (min(each, self.chunk or each) for each in bounds)
        return range(min(self.shifts) - left, max(self.shifts) + right + 1)
