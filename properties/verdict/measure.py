"""Measuring one result against its expected value."""

import torch
from torch import Tensor

from attncheck.properties.verdict.error_sums import ErrorSums, error_sums, errors
from attncheck.properties.verdict.measurement import (
    AXES,
    HEAT_CELLS,
    HEAT_LEVELS,
    MEAN_LIMIT,
    RMS_LIMIT,
    WORST_LIMIT,
    HeatMap,
    Measurement,
)
from attncheck.reference.case import Case
from attncheck.reference.expected import Expected


def measure_all(results: dict[str, tuple[Tensor, Expected]], case: Case) -> dict[str, Measurement]:
    return {
        name: _measurement(name, sums, results[name][1].value.shape, case)
        for name, sums in zip(results, error_sums(list(results.values())), strict=True)
    }


def _measurement(name: str, sums: ErrorSums, shape: torch.Size, case: Case) -> Measurement:
    count = max(sums.live, 1)
    slack = _independent_errors(name, int(sums.live_rows), shape[-1], case) ** -0.5
    # LSE's sigma already adds its errors as if all had one sign, so its mean may use all of it.
    least_mean_limit = RMS_LIMIT if name == "lse" else MEAN_LIMIT
    return Measurement(
        worst=sums.worst,
        rms=sums.z_norm / count**0.5,
        mean=max(sums.z_sum, sums.z_outward, key=abs) / count,
        bias=sums.z_outward / count,
        rms_limit=RMS_LIMIT + (WORST_LIMIT - RMS_LIMIT) * slack,
        mean_limit=least_mean_limit + (WORST_LIMIT - least_mean_limit) * slack,
        max_abs_error=sums.largest_error,
        rms_abs_error=sums.error_norm / count**0.5,
        max_abs_value=sums.largest_value,
        informative=sums.beyond_zero > 0,
        index=_unravel(int(sums.place), shape),
        got=sums.got,
        expected=sums.expected,
        allowed=WORST_LIMIT * sums.sigma,
    )


def heat_map(name: str, got: Tensor, expected: Expected, worst: tuple[int, ...]) -> HeatMap:
    """Of the head that holds the worst element, or of all heads if each has one column."""
    place = worst[: {"lse": 1, "dsink": 0}.get(name, 2)]
    z = errors(got[place], expected.at(place))[1].abs()
    axes = AXES[name][len(place) :]
    if name == "lse":
        z = z[..., 0]
    elif name == "dsink":
        z, axes = z[None], ("", *axes)
    levels = torch.bucketize(z.contiguous(), z.new_tensor(HEAT_LEVELS)) + z.isinf()
    size = [min(each, HEAT_CELLS) for each in z.shape]
    cells = torch.nn.functional.adaptive_max_pool2d(levels.float()[None], size)[0].int().tolist()
    return HeatMap(
        place=", ".join(f"{axis} {n}" for axis, n in zip(AXES[name], place, strict=False)),
        axes=(axes[0], axes[1]),
        shape=(z.shape[0], z.shape[1]),
        cells=" ".join("".join(map(str, row)) for row in cells),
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
