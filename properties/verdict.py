"""Measuring one result against its expected value."""

import math

import torch
from torch import Tensor

from attncheck.properties.measurement import (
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

_HUGE = 1e100  # sigmas, whose square float64 still holds


def errors(got: Tensor, expected: Expected) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's error as a plain number and in sigmas, and whether it is checked at all."""
    value, sigma = expected.value, expected.sigma
    # A result that may lie beyond its format may be infinite, or NaN after a sum of infinities.
    largest = torch.finfo(got.dtype).max
    beyond = value.abs() + WORST_LIMIT * sigma > largest
    got = got.double()
    checked = sigma.isfinite() & (got.isfinite() | ~(value.isfinite() & beyond))
    # One that does lie there stops at the largest number if it is truncated.
    checked &= ~(value.isfinite() & (value.abs() > largest) & (got == largest * value.sign()))
    error = torch.where(checked & (got != value), got - value, 0)
    z = torch.where(error == 0, 0, error / sigma).nan_to_num(math.inf, math.inf, math.inf)
    return error, z, checked


def _statistics(got: Tensor, expected: Expected) -> list[float]:
    """Most results are within their limit in every element, and take a third of the passes."""
    value, sigma = expected.value, expected.sigma
    checked = sigma < math.inf
    error = torch.where(checked, got.double() - value, 0)
    z = error / sigma
    worst, place = z.abs().flatten().max(0)
    if worst <= WORST_LIMIT:
        finite_z, finite_error, largest_error = z, error, error.abs().amax()
    else:
        error, z, checked = errors(got, expected)
        worst, place = z.abs().flatten().max(0)
        finite_z = z.nan_to_num(posinf=0).clamp(-_HUGE, _HUGE)
        finite_error = error.nan_to_num(0, 0, 0)
        largest_error = error.abs().nan_to_num(math.inf, math.inf).amax()
        checked &= value.isfinite()
    value = torch.where(checked, value, 0)
    size = value.abs()
    # Elements that are exactly 0 by construction, and are so, say nothing about accuracy.
    live = (size + error.abs()).bool() & checked
    count = live.count_nonzero().clamp_min(1)
    numbers = [
        worst,
        torch.linalg.vector_norm(finite_z) / count.double().sqrt(),
        finite_z.sum() / count,
        finite_z.flatten() @ expected.value.sign().flatten() / count,
        largest_error,
        torch.linalg.vector_norm(finite_error) / count.double().sqrt(),
        size.amax(),
        (size > WORST_LIMIT * sigma).count_nonzero(),
        live.view(torch.uint8).amax(-1).count_nonzero(),
        place,
        *(each.take(place).double() for each in (got, expected.value, sigma)),
    ]
    return torch.stack(numbers).tolist()


def measure(name: str, got: Tensor, expected: Expected, case: Case) -> Measurement:
    value, numbers = expected.value, _statistics(got, expected)
    worst, rms, mean, outward, max_abs_error, rms_abs_error, max_abs_value, *rest = numbers
    beyond_zero, rows, flat_index, *element = rest

    slack = _independent_errors(name, int(rows), value.shape[-1], case) ** -0.5
    # LSE's sigma already adds its errors as if all had one sign, so its mean may use all of it.
    least_mean_limit = RMS_LIMIT if name == "lse" else MEAN_LIMIT
    return Measurement(
        worst=worst,
        rms=rms,
        mean=max(mean, outward, key=abs),
        bias=outward,
        rms_limit=RMS_LIMIT + (WORST_LIMIT - RMS_LIMIT) * slack,
        mean_limit=least_mean_limit + (WORST_LIMIT - least_mean_limit) * slack,
        max_abs_error=max_abs_error,
        rms_abs_error=rms_abs_error,
        max_abs_value=max_abs_value,
        informative=beyond_zero > 0,
        index=_unravel(int(flat_index), value.shape),
        got=element[0],
        expected=element[1],
        allowed=WORST_LIMIT * element[2],
    )


def heat_map(name: str, got: Tensor, expected: Expected, worst: tuple[int, ...]) -> HeatMap:
    """Of the head that holds the worst element, or of all heads if each has one column."""
    z = errors(got, expected)[1].abs()
    axes, place = AXES[name], worst[:2]
    if name == "lse":
        z, axes, place = z[worst[0], :, :, 0], axes[1:], worst[:1]
    elif name == "dsink":
        z, axes, place = z.reshape(1, -1), ("", *axes), ()
    else:
        z, axes = z[place], axes[2:]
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
