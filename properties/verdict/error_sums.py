"""The errors of a result, added up on its device. The host waits for them only once."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.reference.expected import Expected

_HUGE = 1e100  # sigmas, whose square float64 still holds
PIECE_ELEMENTS = 2**22  # a piece has about seven temporaries of its size


class ErrorSums(NamedTuple):
    """The sums over one result's errors, where z is an element's error in sigmas."""

    worst: float
    z_norm: float
    z_sum: float
    z_outward: float  # the sum, with errors away from 0 counted as positive
    error_norm: float
    largest_error: float
    largest_value: float
    clearance: float  # the largest expected value, in sigmas: how badly zeros would fail
    live: float  # elements that are not exactly 0 by construction
    live_rows: float
    # The worst element: its place in the flattened tensor, and what it holds.
    place: float
    got: float
    expected: float
    sigma: float


NOWHERE = (0, math.nan, math.nan, math.nan)  # for the last four, where they are not looked for


def errors(got: Tensor, expected: Expected) -> tuple[Tensor, Tensor, Tensor]:
    """Return each element's error as a plain number and in sigmas, and whether it is checked."""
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


def error_sums(results: Sequence[tuple[Tensor, Expected]]) -> list[ErrorSums]:
    pieces = [(n, *piece) for n, result in enumerate(results) for piece in _pieces(*result)]
    if not pieces:
        return []
    usual = torch.stack([_sums(got, expected) for _, _, got, expected in pieces]).tolist()
    totals: dict[int, ErrorSums] = {}
    for (number, start, got, expected), numbers in zip(pieces, usual, strict=True):
        if not numbers[0] <= WORST_LIMIT:
            numbers = _sums(got, expected, with_care=True).tolist()
        sums = ErrorSums(*numbers)
        sums = sums._replace(place=start + sums.place)
        totals[number] = _joined(totals[number], sums) if number in totals else sums
    return list(totals.values())


def passing_sums(results: Sequence[tuple[Tensor, Expected]]) -> list[ErrorSums]:
    """Return the sums without the worst element's place. They hold only if `worst` is finite."""
    pieces = [(n, *piece) for n, result in enumerate(results) for piece in _pieces(*result)]
    found = [_passing_sums(got, expected) for _, _, got, expected in pieces]
    totals: dict[int, ErrorSums] = {}
    for (number, *_), numbers in zip(
        pieces, torch.stack(found).tolist() if found else [], strict=True
    ):
        low, high, least_error, most_error, *rest = numbers
        worst = math.inf if math.isnan(most_error) else max(-low, high)
        z_norm, z_sum, z_outward, error_norm, *sizes = rest
        largest_error = max(-least_error, most_error)
        sums = ErrorSums._make(
            [worst, z_norm, z_sum, z_outward, error_norm, largest_error, *sizes, *NOWHERE]
        )
        totals[number] = _joined(totals[number], sums) if number in totals else sums
    return list(totals.values())


def _passing_sums(got: Tensor, expected: Expected) -> Tensor:
    value, sigma = expected.value, expected.sigma.double()
    error = torch.empty_like(value).copy_(got).sub_(value)
    if not (got.is_cpu and sigma.amax() < math.inf and value.shape[-1] > 1):
        idle = (sigma == math.inf) | ((got == value) & value.isinf())  # as an empty row's LSE is
        error, value = error.masked_fill_(idle, 0), value.masked_fill(idle, 0)
    z, size = (error / sigma).nan_to_num_(0, math.inf, -math.inf), value.abs()
    live = size + error.abs()
    sums = (
        *torch.aminmax(z),
        *torch.aminmax(error),
        torch.linalg.vector_norm(z),
        z.sum(),
        z.mul_(value.sign()).sum(),
        torch.linalg.vector_norm(error),
        size.amax(),
        size.div_(sigma).nan_to_num_(0, math.inf).amax(),
        live.sign_().sum(),
        live.amax(-1).sum(),
    )
    return torch.stack(sums)


def _pieces(got: Tensor, expected: Expected) -> Iterator[tuple[int, Tensor, Expected]]:
    """Yield pieces of whole rows, each with the place at which it starts."""
    if got.numel() <= PIECE_ELEMENTS or got.dim() == 1:
        yield 0, got, expected
        return
    each = got[0].numel()
    step = max(1, PIECE_ELEMENTS // each)
    for first in range(0, len(got), step):
        some = first if step == 1 else slice(first, first + step)
        for start, piece, its in _pieces(got[some], expected.at(some)):
            yield first * each + start, piece, its


def _sums(got: Tensor, expected: Expected, *, with_care: bool = False) -> Tensor:
    """Return the `ErrorSums` as a tensor. Without care they hold only if all are within limits."""
    value, sigma = expected.value, expected.sigma
    if with_care:
        error, z, checked = errors(got, expected)
        worst, place = z.abs().flatten().max(0)
        z = z.nan_to_num(posinf=0).clamp(-_HUGE, _HUGE)
        largest_error = error.abs().nan_to_num(math.inf, math.inf).amax()
        checked &= value.isfinite()
        size = torch.where(checked, value, 0).abs_()
        live = (size + error.abs()).bool() & checked
        error = error.nan_to_num(0, 0, 0)
    else:
        checked = sigma < math.inf
        error = torch.where(checked, got - value, 0)
        z = error / sigma
        worst, place = z.abs().flatten().max(0)
        largest_error = error.abs_().amax()
        size = torch.where(checked, value, 0).abs_()
        live = torch.logical_or(size, error)
    sums = (
        worst,
        torch.linalg.vector_norm(z),
        z.sum(),
        z.flatten() @ value.sign().flatten(),
        torch.linalg.vector_norm(error),
        largest_error,
        size.amax(),
        size.div_(sigma).nan_to_num_(0, math.inf).amax(),
        live.sum(dtype=torch.float64),
        live.view(torch.uint8).amax(-1).sum(dtype=torch.float64),
        place.double(),
        got.take(place).double(),
        value.take(place),
        sigma.take(place),
    )
    return torch.stack(sums)


def _joined(a: ErrorSums, b: ErrorSums) -> ErrorSums:
    return (b if b.worst > a.worst else a)._replace(
        z_norm=math.hypot(a.z_norm, b.z_norm),
        z_sum=a.z_sum + b.z_sum,
        z_outward=a.z_outward + b.z_outward,
        error_norm=math.hypot(a.error_norm, b.error_norm),
        largest_error=max(a.largest_error, b.largest_error),
        largest_value=max(a.largest_value, b.largest_value),
        clearance=max(a.clearance, b.clearance),
        live=a.live + b.live,
        live_rows=a.live_rows + b.live_rows,
    )
