"""The pass rule: a tensor's errors in sigmas, and their limits. It has no other home."""

import math
from dataclasses import dataclass

# One sigma is the largest error of a rounding, and at least 1.7 times its RMS error. So 5 sigma
# is over 8 standard deviations. `docs/verdict.md` has the margins measured on sound kernels.
WORST_LIMIT = 5.0
# Over many independent errors the RMS stays under 0.58 and the mean near 0. With few, either can
# be as large as the worst, so both limits start at WORST_LIMIT and fall as 1/sqrt(count).
RMS_LIMIT = 1.0
MEAN_LIMIT = 0.5
# The share of a limit from which a result gets the whole budget, and draws probes. A sound kernel
# seldom uses more.
NEAR = 0.6

# A heat map's digit counts how many of these an error exceeds, in sigmas. 9 is NaN or infinite.
HEAT_LEVELS = (0.5, 1.0, 2.0, WORST_LIMIT, 10.0, 30.0, 100.0, 1000.0)
HEAT_CELLS = 32


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The errors of one tensor. Those not marked otherwise are in sigmas."""

    worst: float  # infinite for a NaN or an infinity that should not be there
    rms: float
    mean: float  # signed, and taken along the expected value's sign or not, whichever is larger
    bias: float  # the mean along the expected value's sign: below 0 is toward zero
    rms_limit: float
    mean_limit: float
    # As plain numbers:
    max_abs_error: float
    rms_abs_error: float
    max_abs_value: float  # of the expected tensor
    informative: bool  # an all-zero answer would have failed, so passing means something
    # The worst element:
    index: tuple[int, ...] = ()
    got: float = math.nan
    expected: float = math.nan
    allowed: float = math.nan

    @property
    def load(self) -> float:
        """The largest share of a limit that is used. Over 1 fails."""
        shares = self.rms / self.rms_limit, abs(self.mean) / self.mean_limit
        return max(self.worst / WORST_LIMIT, *shares)

    @property
    def sigmas(self) -> dict[str, float]:
        """The figures that depend on the budget."""
        return {"worst": self.worst, "rms": self.rms, "mean": self.mean}

    @property
    def passed(self) -> bool:
        return self.load <= 1


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """The errors of one matrix within a tensor. Each cell has the worst of its elements."""

    place: str  # which matrix
    axes: tuple[str, str]  # down, and across
    shape: tuple[int, int]  # in elements
    cells: str  # a digit for each cell, with a space between rows
