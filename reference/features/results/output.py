"""The output in a buffer of the caller's, or in another format than the inputs."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.reference import fields
from attncheck.reference.budget.products import rounded_result
from attncheck.reference.budget.roundings import FP32, Roundings
from attncheck.reference.case import Case
from attncheck.reference.features.feature import READABLE_CODE, Keywords, Limits, Slip, Tensors
from attncheck.reference.features.serving import Serving
from attncheck.reference.formats import FORMATS, FP8_FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem


class OutBuffer(Serving):
    field, name, percent, toggled = "out_buffer", "out", 8, ("contiguous", "none")
    favoured = when_on = never_off = fields.OUT_BUFFERS[1:]
    plainest, fused = "contiguous", True

    def keywords(self) -> Keywords:
        return {"out": []}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {"out": None}  # `Translation` stores it as it does the queries


class OutDtype(Serving):
    field, name, percent, screened = "out_dtype", "out-dtype", 8, False
    favoured = when_on = ("fp32", "fp32", "e4m3fn", "e4m3fn", "e5m2", "e4m3fnuz")
    toggled = ("fp32", "input")

    def keywords(self) -> Keywords:
        return {"out_dtype": [], "out_descale": []}

    def expressible(self, named: frozenset[str]) -> Limits:
        return {"out_dtype": ("input", "fp32", *FP8_FORMATS * ("out_descale" in named))}

    def claimed(self, named: frozenset[str]) -> Limits:
        if "out_dtype" in named:
            return {}  # any that it can be told
        return {"out_dtype": "e4m3fn" if "out_descale" in named else "input"}

    def tensors(self, case: Case, noise: Noise, so_far: Callable[[], Problem]) -> Tensors:
        """No output exceeds the largest value, so none saturates."""
        if not case.has_fp8_out:
            return {}
        peak = so_far().stored("v").abs().amax().view(1, 1)
        headroom = 1.25 + noise.uniform("out descale", (1, 1))
        return {"out_descale": _descale(case, torch.where(peak > 0, peak, 1) * headroom)}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        descale = problem.out_descale
        dtype = FORMATS[problem.case.format_of("out")].dtype
        return {"out_dtype": dtype, "out_descale": None if descale is None else descale[0]}

    def finish(
        self, problem: Problem, roundings: Roundings, values: Tensors, variances: Tensors
    ) -> None:
        """An FP8 output may be rounded to the input dtype first. A float32 one may not."""
        out, variance = values["out"], variances["out"]
        if problem.out_descale is not None:
            variances["out"] = variance + fp8_output(problem.case, out, problem.out_descale)
        elif roundings.result.is_narrow:
            spared = rounded_result(roundings) - max(FP32, roundings.weight_unit) ** 2
            variances["out"] = variance - spared * out.square()

    def slips(self, case: Case) -> Iterator[Slip]:
        if case.has_fp8_out:
            remedy = "The output is divided by it before it is stored."
            yield Slip("a kernel that ignores out_descale", remedy, partial(_scaled, 1))
            yield Slip("an output that is multiplied by out_descale", remedy, partial(_scaled, 2))


def fp8_output(case: Case, out: Tensor, descale: Tensor) -> Tensor:
    """Return the variance of storing the output in FP8."""
    stored = FORMATS[case.out_dtype]
    return (stored.unit * out.abs().maximum(stored.smallest_normal * descale.double())).square()


def readable(problem: Problem) -> Tensors:
    """Return the descale under which the output holds the read-back's codes."""
    if problem.out_descale is None:
        return {}
    peak = torch.full_like(problem.out_descale, 2 * READABLE_CODE)
    return {"out_descale": _descale(problem.case, peak)}


def _descale(case: Case, peak: Tensor) -> Tensor:
    return (peak * (1 / (case.keep_p * FORMATS[case.out_dtype].largest))).float()


def _scaled(power: int, problem: Problem) -> Problem:
    """Return the problem whose output is the descale to that power times this one's."""
    factor = problem["out_descale"] ** power
    usual = torch.ones(problem.case.batch, problem.case.heads_kv, 1, device=factor.device)
    descales = problem.descales | {"v": problem.descales.get("v", usual) * factor}
    return dataclasses.replace(problem, descales=descales)
