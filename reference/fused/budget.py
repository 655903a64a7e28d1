"""The variance of each result, from the sums of the budget's kernels.

It leaves out the plain budget's terms for running maxima, for weights that round alike, for
truncated terms of one sign, for a rounded bias, for operands or unnormalised weights that
underflow, and for scores that overflow. So it is mostly the tighter of the two, and only the plain
one can fail a kernel.
"""

from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.grouped import fold_heads
from attncheck.reference.attention.values import Attention
from attncheck.reference.budget import roundings as constants
from attncheck.reference.budget import totals
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.products import SumFactors, dot_additions, sum_factors
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.fused import budget_kernels as kernels
from attncheck.reference.fused.arguments import Costs, Errors
from attncheck.reference.fused.launch import Launcher
from attncheck.reference.fused.values import Values

# The three sums for moved weights cancel. This share of one covers their roundings to bf16.
_SLACK = 2.0**-5
_SURELY_LOST = 1.05  # the plain budget gives up a row whose mean score error is over 1


class Budget:
    def __init__(
        self, attention: Attention, launcher: Launcher, values: Values, roundings: Roundings
    ) -> None:
        self._attention, self._case, self._launcher = attention, attention.case, launcher
        self._values, self._roundings, self._copies = values, roundings, DuplicateRows(attention)
        launcher.for_budget(rounded_operands=roundings.prescaled or roundings.operand_unit > 0)
        self._constants = values.softmax(), Costs(*launcher.table(_costs(roundings), torch.float32))
        copies = launcher.per_row(self._copies.keys[:, :: self._case.group].mT)
        self._errors = Errors(*[copies] * len(Errors._fields))  # each is set before it is read
        self.variances: dict[str, Tensor] = {}
        usual = self._constants
        if not roundings.arithmetic.normalised_weights:
            costs = _costs(roundings)._replace(weight_normal=0.0, weight_tiny=0.0)
            self._constants = usual[0], Costs(*launcher.table(costs, torch.float32))
        self._forward()
        self._constants = usual
        if attention.dout is not None:
            self._backward(attention.dout)

    def _forward(self) -> None:
        roundings, values, out = self._roundings, self._values, self._values.results["out"]
        arithmetic = roundings.arithmetic
        factors = sum_factors(roundings, values.keys_seen, arithmetic.accumulator)
        prescale = roundings.dequantised * roundings.result.unit**2
        (noise, pulls, drift, *mass), by_row, loss = self._sweep("out", factors, prescale, totals=5)
        moved, of_the_sum, row_error, squares, lost = (_finite(x) * loss for x in by_row)

        row_scale = totals.row_scale(roundings, values.keys_seen, values.sink_weight, values.top)
        if arithmetic.rounded_sum:
            rounded = 1 if arithmetic.rounding == "truncate" else (squares * loss).sqrt()
            row_scale += roundings.weight_unit * rounded + lost
        lost_rows = row_error > _SURELY_LOST
        noise = torch.addcmul(noise, out, out * (moved / loss * (1 - _SLACK)) - 2 * pulls)
        variance = _variance(noise.clamp_min_(0), [drift], mass, loss, out, factors)
        self.variances["out"] = variance.addcmul_(out, out * (row_scale + lost_rows).square())

        lse = values.results["lse"]
        self._row_scale, self._row_error = row_scale, row_error
        self._lse = totals.lse_sigma(roundings, lse, of_the_sum + row_scale)
        self.variances["lse"] = self._lse.square().masked_fill(lost_rows | lse.isinf(), torch.inf)

    def _backward(self, dout: Tensor) -> None:
        roundings, values, case, copies = self._roundings, self._values, self._case, self._copies
        accumulator, results = roundings.arithmetic.gradient_accumulator, values.results
        prescale = bool(roundings.prescaled and case.softmax_scale) * roundings.result.unit**2
        self._set(lse=self._lse, log_lift=constants.SCORE_REACH * (self._row_error + self._lse))

        factors = sum_factors(roundings, values.keys_seen, accumulator)
        (noise, drift, pulls, *mass), (keys,), loss = self._sweep("dq", factors, prescale, totals=1)
        of_out = self.variances["out"], self._row_scale
        delta = totals.delta_variance(roundings, dout, results["out"], values.delta, *of_out)
        delta += _finite(keys) * loss.square()
        delta = delta.sqrt()
        signed = [drift, pulls.mul_(delta.float())]
        self.variances["dq"] = _variance(noise, signed, mass, loss, results["dq"], factors)

        factors = sum_factors(roundings, values.queries_seen, accumulator)
        rounded_twice = case.has_dropout * 3 * roundings.weight_unit**2
        self._set(delta=delta, agreement=copies.agreement)
        for name, alike, more in (("dv", "dout", rounded_twice), ("dk", "queries", prescale)):
            self._set(query_copies=getattr(copies, alike))
            sums, _, loss = self._sweep(name, factors, more)
            noise, *rest = (fold_heads(x, case.group) if case.gqa else x for x in sums)
            signed, mass = rest[:2], rest[2:]
            self.variances[name] = _variance(noise, signed, mass, loss, results[name], factors)
        totals.add_last_roundings(roundings, self.variances, values.per_head)

        summed = self._bias_sums(results["dbias"]) if "dbias" in results else {}
        if "dsink" in results:
            sink, rows = (values.sink_weight, values.top), (copies.queries, copies.agreement)
            summed |= totals.sink_sums(*sink, values.delta, (self._lse, delta), *rows)
        for name in results.keys() & {"dbias", "dsink"}:
            self.variances[name] = totals.summed_variance(roundings, name, results[name], summed)

    def _bias_sums(self, dbias: Tensor) -> dict[str, Tensor]:
        roundings, ones = self._roundings, torch.ones_like(self._lse)
        self._set(squares=ones * max(roundings.weight_unit, roundings.result.unit) ** 2)
        if dbias.shape[3] == 1:
            self._set(agreement=ones)
        else:
            single = torch.ones_like(self._errors.key_copies)
            self._errors = self._errors._replace(key_copies=single)
        arguments = *self._constants, self._errors
        sums, _ = self._launcher.sweep(kernels.bias_gradient, "dbias", *arguments, sums=4)
        names = ("noise", "drift", "delta", "mass")
        return {f"dbias_{name}": _finite(each) for name, each in zip(names, sums, strict=True)}

    def _set(self, **per_query: Tensor) -> None:
        laid = {name: self._launcher.per_row(x, self._case.max_q) for name, x in per_query.items()}
        self._errors = self._errors._replace(**laid)

    def _sweep(
        self, result: str, factors: SumFactors, more_squares: float, totals: int = 0
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Return the sums, the totals, and what undoes their gain."""
        launcher, log_peaks = self._launcher, self._values.log_peaks[result]
        log_gain = (kernels.LOG_PEAK.value - log_peaks).clamp_max(kernels.LARGEST_LOG_GAIN.value)
        own = {"log_gain": log_gain, "squares": factors.squares + more_squares}
        repeats = self._case.heads_q // log_gain.shape[1]
        laid = {name: launcher.per_row(x.repeat_interleave(repeats, 1)) for name, x in own.items()}
        errors = self._errors._replace(**laid)
        kernel: Any = kernels.forward if result == "out" else kernels.gradient
        count = 4 if self._case.dtype == "fp32" else 3
        found = launcher.sweep(kernel, result, *self._constants, errors, sums=count, totals=totals)
        return *found, (-log_gain).exp()


def _variance(
    noise: Tensor,
    signed: list[Tensor],
    mass: list[Tensor],
    loss: Tensor,
    value: Tensor,
    factors: SumFactors,
) -> Tensor:
    """Return the variance as `sum_variance` would. It takes over the memory of the sums."""
    for each in (*signed, *(x.mul_(factors.mass.float()) for x in mass)):
        noise.addcmul_(each, each)
    variance = _finite(noise).double().mul_(loss.square())
    return variance.addcmul_(value, value * factors.value).add_(factors.floor)


def _finite(sums: Tensor) -> Tensor:
    """Return the sums with 0 for any that overflowed, so that it allows nothing."""
    return sums.nan_to_num_(0, 0, 0)


def _costs(roundings: Roundings) -> Costs:
    case, arithmetic = roundings.case, roundings.arithmetic
    scale, unit, operand = abs(case.softmax_scale), roundings.scores.unit, roundings.operand_unit
    prescale = roundings.prescaled * roundings.result.unit**2
    alike = 1 if arithmetic.rounding == "truncate" else 1 / case.head_dim
    own_steps = 0 if case.dtype == "fp32" else max(case.head_dim, case.value_dim) / 16
    return Costs(
        score_steps=scale * dot_additions(roundings, case.head_dim),
        score_squares=2 * scale**2 * (operand**2 + prescale),
        score_value=operand**2 + alike * prescale + 2 * unit**2,
        dp_steps=dot_additions(roundings, case.value_dim),
        own_steps=constants.FP32 * (2 + constants.TRUNCATED_STEP * own_steps),
        operand_unit=operand,
        score_unit=unit,
        narrow_unit=roundings.scores.is_narrow * unit,
        tanh_unit=2 * unit + arithmetic.fast_tanh * constants.FAST_TANH,
        exp_unit=(arithmetic.fast_exp and case.dtype != "fp32") * constants.FAST_EXP,
        weight_unit=roundings.weight_unit,
        weight_normal=roundings.weights.normal,
        weight_tiny=roundings.weights.tiny,
        later_scale=roundings.later_scale,
        result_normal=roundings.result.normal,
        result_tiny=roundings.result.tiny,
    )
