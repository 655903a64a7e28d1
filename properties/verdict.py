"""The pass rule: one result against its expected value, in sigmas. It has no other home."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.expected import Expected

# One sigma is the largest error of a rounding, and at least 1.7 times its RMS error. So 5 sigma
# is over 8 standard deviations. `docs/verdict.md` has the margins measured on sound kernels.
WORST_LIMIT = 5.0
# Over many independent errors the RMS stays under 0.58 and the mean near 0. With few, either can
# be as large as the worst, so both limits start at WORST_LIMIT and fall as 1/sqrt(count).
RMS_LIMIT = 1.0
MEAN_LIMIT = 0.5


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The errors of one tensor. All are in sigmas but `max_abs_error`."""

    worst: float  # infinite for a NaN or an infinity that should not be there
    rms: float
    mean: float  # signed, and taken along the expected value's sign or not, whichever is larger
    rms_limit: float
    mean_limit: float
    max_abs_error: float
    #: An all-zero answer would have failed, so passing means something.
    informative: bool
    # The worst element:
    index: tuple[int, ...]
    got: float
    expected: float
    allowed: float

    @property
    def load(self) -> float:
        """The largest share of a limit that is used. Over 1 fails."""
        shares = self.rms / self.rms_limit, abs(self.mean) / self.mean_limit
        return max(self.worst / WORST_LIMIT, *shares)

    @property
    def passed(self) -> bool:
        return self.load <= 1


def measure(name: str, got: Tensor, expected: Expected, case: Case) -> Measurement:
    value, sigma = expected.value, expected.sigma
    largest = torch.finfo(got.dtype).max
    got = got.double()
    # A result that may lie beyond its format may be infinite, or NaN after a sum of infinities.
    may_overflow = value.isfinite() & (value.abs() + WORST_LIMIT * sigma > largest)
    checked = sigma.isfinite() & (got.isfinite() | ~may_overflow)
    error = torch.where(checked & (got != value), got - value, 0)
    z = torch.where(error == 0, 0, error / sigma).nan_to_num(math.inf, math.inf, math.inf)

    # Elements that are exactly 0 by construction, and are so, say nothing about accuracy.
    live = checked & value.isfinite() & ((value != 0) | (got != 0))
    count = live.sum().clamp_min(1)
    finite_z = z.nan_to_num(posinf=0).clamp(-1e100, 1e100)
    zero_z = torch.where(live, value / sigma, 0).abs().clamp_max(1e100)
    place = z.abs().argmax()
    numbers = torch.stack(
        [
            z.abs().amax(),
            (finite_z.square().sum() / count).sqrt(),
            finite_z.sum() / count,
            (finite_z * value.sign()).sum() / count,
            error.abs().nan_to_num(math.inf, math.inf).amax(),
            zero_z.amax(),
            live.any(-1).sum(),
            place,
            *(each.flatten()[place] for each in (got, value, sigma)),
        ]
    ).tolist()
    worst, rms, mean, outward, max_abs_error, zero_worst, rows, flat_index, *element = numbers

    slack = _independent_errors(name, int(rows), value.shape[-1], case) ** -0.5
    # LSE's sigma already adds its errors as if all had one sign, so its mean may use all of it.
    least_mean_limit = RMS_LIMIT if name == "lse" else MEAN_LIMIT
    return Measurement(
        worst=worst,
        rms=rms,
        mean=max(mean, outward, key=abs),
        rms_limit=RMS_LIMIT + (WORST_LIMIT - RMS_LIMIT) * slack,
        mean_limit=least_mean_limit + (WORST_LIMIT - least_mean_limit) * slack,
        max_abs_error=max_abs_error,
        informative=zero_worst > WORST_LIMIT,
        index=_unravel(int(flat_index), value.shape),
        got=element[0],
        expected=element[1],
        allowed=WORST_LIMIT * element[2],
    )


def _independent_errors(name: str, rows: int, columns: int, case: Case) -> int:
    """A low estimate. One weight's error moves a whole row, and one key's a whole column."""
    if name == "lse":  # a key that dominates every row gives them all one error
        columns = case.batch * case.heads_kv
    return max(1, min(rows, columns, case.max_q, case.max_k))


def _unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
