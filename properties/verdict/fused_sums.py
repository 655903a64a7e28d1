"""The sums over each result's errors, in one launch. They serve only to pass a screened result."""

import math
from collections.abc import Callable, Sequence

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.properties.verdict.error_sums import NOWHERE, ErrorSums
from attncheck.properties.verdict.waiting import read_later
from attncheck.reference.expected import Expected
from attncheck.reference.fused import launch

_ROWS, _COLUMNS, _FIGURES = tl.constexpr(8), tl.constexpr(64), tl.constexpr(10)
_MOST_PROGRAMS = 512
_SIZES = ["lines", "heads", "rows", "columns"]
_STEPS = [f"{tensor}_{axis}" for tensor in ("got", "value", "sigma") for axis in range(4)]


def error_sums(results: Sequence[tuple[Tensor, Expected]]) -> list[ErrorSums]:
    """Return the sums, without the place and the numbers of the worst element."""
    return started(results)()


def started(results: Sequence[tuple[Tensor, Expected]]) -> Callable[[], list[ErrorSums]]:
    """Launch the sums, and return what waits for them."""
    if not results:
        return list
    counts = [
        min(triton.cdiv(math.prod(x.shape[:-1]), _ROWS.value), _MOST_PROGRAMS) for x, _ in results
    ]
    figures = results[0][1].value.new_empty((sum(counts), _FIGURES.value))
    with torch.cuda.device_of(figures):
        for (got, expected), its in zip(results, figures.split(counts), strict=True):
            got = got if got.element_size() == 2 else got.double()
            tensors = [
                x if x.dim() == 4 else x[None, None, None]
                for x in (got, expected.value, expected.sigma)
            ]
            batch, heads, rows, columns = tensors[0].shape
            steps = (step for each in tensors for step in each.stride())
            sizes = batch * heads * rows, heads, rows, columns
            launch.run_simple(_add_up, (len(its),), *tensors, its, *sizes, *steps)
    read = read_later(figures)
    return lambda: _joined(read(), counts)


@numpy.errstate(all="ignore")  # the sums of a result that fails may be anything
def _joined(figures: Tensor, counts: list[int]) -> list[ErrorSums]:
    found = []
    for each in (x.numpy() for x in figures.split(counts)):
        worst, largest_error, largest_value, clearance = each[:, :4].max(0).tolist()
        z_squares, z_sum, outward, squares, live, live_rows = each[:, 4:].sum(0).tolist()
        z_norm, error_norm = numpy.sqrt([z_squares, squares]).tolist()
        spread = z_norm, z_sum, outward, error_norm
        largest = largest_error, largest_value, clearance
        found.append(ErrorSums._make([worst, *spread, *largest, live, live_rows, *NOWHERE]))
    return found


@triton.jit(
    do_not_specialize=[*_SIZES, *_STEPS],
    do_not_specialize_on_alignment=["got", "value", "sigma", "figures"],
)
def _add_up(
    got: tl.tensor, value: tl.tensor, sigma: tl.tensor, figures: tl.tensor,
    lines: int, heads: int, rows: int, columns: int,
    got_0: int, got_1: int, got_2: int, got_3: int,
    value_0: int, value_1: int, value_2: int, value_3: int,
    sigma_0: int, sigma_1: int, sigma_2: int, sigma_3: int,
) -> None:  # fmt: skip
    """Store this program's four maxima, and then its six sums."""
    zero = tl.zeros((_ROWS, _COLUMNS), tl.float64)
    worst, largest_error, largest_value, clearance = zero, zero, zero, zero
    z_squares, z_sum, outward, squares, live = zero, zero, zero, zero, zero
    live_rows = tl.zeros((_ROWS,), tl.float64)
    for first in range(tl.program_id(0) * _ROWS, lines, tl.num_programs(0) * _ROWS):
        line = first + tl.arange(0, _ROWS)[:, None]
        b, h, row = line // rows // heads, line // rows % heads, line % rows
        b, h, row, before = b.to(tl.int64), h.to(tl.int64), row.to(tl.int64), live
        for start in range(0, columns, _COLUMNS):
            column = (start + tl.arange(0, _COLUMNS)[None, :]).to(tl.int64)
            inside = (line < lines) & (column < columns)
            x = tl.load(got + b * got_0 + h * got_1 + row * got_2 + column * got_3, inside)
            if x.dtype != tl.float64:
                x = x.to(tl.float32).to(tl.float64)
            place = b * value_0 + h * value_1 + row * value_2 + column * value_3
            right = tl.load(value + place, inside)
            place = b * sigma_0 + h * sigma_1 + row * sigma_2 + column * sigma_3
            unit = tl.load(sigma + place, inside, float("inf")).to(tl.float64)
            checked = unit != float("inf")
            error = tl.where(checked & ~(x == right), x - right, 0.0)
            size = tl.where(checked & (tl.abs(right) < float("inf")), tl.abs(right), 0.0)
            inverse = 1 / unit
            z = tl.where(error == 0, 0.0, error * inverse)
            worst = tl.maximum(worst, tl.where(z == z, tl.abs(z), float("inf")))
            largest_error = tl.maximum(largest_error, tl.abs(error))
            largest_value = tl.maximum(largest_value, size)
            clearance = tl.maximum(clearance, tl.where(size == 0, 0.0, size * inverse))
            z_squares, z_sum, squares = z_squares + z * z, z_sum + z, squares + error * error
            outward += tl.where(right > 0, z, tl.where(right < 0, -z, 0.0))
            live += tl.where((size == 0) & (error == 0), 0.0, 1.0)
        live_rows += tl.minimum(tl.max(live - before, 1), 1.0)
    figures += tl.program_id(0) * _FIGURES
    maxima = (worst, largest_error, largest_value, clearance)
    sums = (z_squares, z_sum, outward, squares, live, live_rows)
    for index in tl.static_range(4):
        tl.store(figures + index, tl.max(maxima[index]))
    for index in tl.static_range(6):
        tl.store(figures + 4 + index, tl.sum(sums[index]))
