"""Measuring one result against its expected value."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attncheck.properties.verdict import measurement
from attncheck.properties.verdict.error_sums import ErrorSums, error_sums, errors, passing_sums
from attncheck.properties.verdict.measurement import RMS_LIMIT, WORST_LIMIT, HeatMap, Measurement
from attncheck.reference.base_case import BaseCase
from attncheck.reference.expected import Expected
from attncheck.reference.family import FAMILIES
from attncheck.reference.tensors import ROW_STATISTICS, TensorSpec

_CLEARLY_INFORMATIVE = 4 * WORST_LIMIT  # zeros fail even if the whole sigma is 4 times the screen's


def measure_all(
    results: dict[str, tuple[Tensor, Expected]], case: BaseCase
) -> dict[str, Measurement]:
    sums = zip(results, error_sums(list(results.values())), strict=True)
    return {name: _measurement(name, x, results[name][1].value.shape, case) for name, x in sums}


def screened(
    results: dict[str, tuple[Tensor, Expected]], case: BaseCase, *, is_fused: bool, most: float
) -> Callable[[], dict[str, Measurement] | None]:
    """Start to measure against lower bounds of the sigmas, and return what finishes that.

    It gives None unless that settles every result, with none over the share `most` of a limit.
    """
    add_up: Callable[[], list[ErrorSums]] = partial(passing_sums, list(results.values()))
    if is_fused:
        from attncheck.properties.verdict import fused_sums  # it needs Triton

        add_up = fused_sums.started(list(results.values()))

    def finish() -> dict[str, Measurement] | None:
        found = {}
        for name, sums in zip(results, add_up(), strict=True):
            if not sums.worst <= WORST_LIMIT or WORST_LIMIT < sums.clearance < _CLEARLY_INFORMATIVE:
                return None
            found[name] = each = _measurement(name, sums, results[name][1].value.shape, case)
            # Larger sigmas lower every error, but may raise their signed mean, up to their RMS.
            if not (each.load <= most and each.rms <= each.mean_limit):
                return None
        return found

    return finish


def _measurement(name: str, sums: ErrorSums, shape: torch.Size, case: BaseCase) -> Measurement:
    count = max(sums.live, 1)
    independent = FAMILIES[case.schema.op].independent_errors
    slack = independent(case, name, int(sums.live_rows), shape[-1]) ** -0.5
    # LSE's sigma already adds its errors as if all had one sign, so its mean may use all of it.
    least_mean_limit = RMS_LIMIT if name in ROW_STATISTICS else measurement.MEAN_LIMIT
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
        informative=sums.clearance > WORST_LIMIT,
        index=tuple(map(int, np.unravel_index(int(sums.place), shape))),
        got=sums.got,
        expected=sums.expected,
        allowed=WORST_LIMIT * sums.sigma,
    )


def heat_map(spec: TensorSpec, got: Tensor, expected: Expected, worst: tuple[int, ...]) -> HeatMap:
    """Map the errors of the head with the worst element, or of all heads if each has one column."""
    place = worst[: max(len(spec.axes) - 2, 0)]
    z = errors(got[place], expected.at(place))[1].abs()
    axes = spec.axes[len(place) :]
    if z.dim() > len(axes):
        z = z[..., 0]
    elif len(axes) == 1:
        z, axes = z[None], ("", *axes)
    levels = torch.bucketize(z.contiguous(), z.new_tensor(measurement.HEAT_LEVELS)) + z.isinf()
    size = [min(each, measurement.HEAT_CELLS) for each in z.shape]
    cells = torch.nn.functional.adaptive_max_pool2d(levels.float()[None], size)[0].int().tolist()
    return HeatMap(
        place=", ".join(f"{axis} {n}" for axis, n in zip(spec.axes, place, strict=False)),
        axes=(axes[0], axes[1]),
        shape=(z.shape[0], z.shape[1]),
        cells=" ".join("".join(map(str, row)) for row in cells),
    )
