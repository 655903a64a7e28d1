"""The error budget of the backward pass: from the errors of dS to dQ, dK, dV, dBias and dSink."""

import copy
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import ByRow, Positions, Sums
from attncheck.reference.attention.grouped import fold_heads, over_keys, over_queries
from attncheck.reference.attention.masks import counted
from attncheck.reference.attention.values import RowGradients, Rows
from attncheck.reference.budget import totals
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.forward import RowErrors
from attncheck.reference.budget.products import Terms, sum_variance, terms_of
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.budget.score_gradients import DsErrors
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem


class BackwardBudget:
    def __init__(
        self,
        problem: Problem,
        roundings: Roundings,
        duplicates: DuplicateRows,
        operands: Mapping[str, Tensor],
    ) -> None:
        """`operands` has the variances of those of Q, K and V that have errors of their own."""
        case, self._operands = problem.case, operands
        if roundings.weights.unit >= FORMATS["e4m3fn"].unit:
            roundings = copy.copy(roundings)
            roundings.later_scale = max(roundings.later_scale, _fp8_ds_scale(problem, roundings))
        self._problem, self._roundings, self._duplicates = problem, roundings, duplicates
        self._accumulator = roundings.arithmetic.gradient_accumulator
        self._prescale = case.softmax_scale if roundings.prescaled else 0.0
        self._by_row, self._sums = ByRow(case, torch.inf), Sums(case)
        self._terms = {"dk": Sums(case), "dv": Sums(case)}  # the fields of their Terms
        self._has_equal_keys = bool((duplicates.k > 1).any())
        self._over_queries = partial(over_queries, heads_kv=case.heads_kv)

    def add(self, block: Rows, exact: RowGradients, row: RowErrors) -> None:
        roundings, duplicates = self._roundings, self._duplicates
        of_v = self._operands["v"][:, :, block.keys] if "v" in self._operands else None
        ds = DsErrors(roundings, block, exact, row, duplicates.keys[..., block.keys], of_v)
        self._add_dq_and_dk(block, exact, row, ds)

        applied, drift = block.applied, (ds.p_error + ds.p_lost) * block.dropout
        noise, copies = drift.square(), duplicates.dout[:, :, block.rows]
        if isinstance(block.dropout, Tensor):
            noise += twice_rounded_weights(roundings, applied)
        dv = terms_of(roundings, self._over_queries, applied, exact.dout, (noise, drift), copies, 0)
        self._add_terms("dv", dv, block.keys)
        self._sums.add("queries", counted(block.visible, 2).mT.clone(), block.keys)

        if self._problem.bias is not None:
            self._add_dbias(block, exact, ds, self._problem.bias)
        if self._problem.sink_logits is not None:
            sigmas, sink = (row.lse, ds.delta_sigma), (block.sink_weight, block.top)
            alike = duplicates.queries[:, :, block.rows], duplicates.agreement
            for name, part in totals.sink_sums(*sink, exact.delta, sigmas, *alike).items():
                self._sums.add(name, part)

    def _add_dq_and_dk(
        self, block: Rows, exact: RowGradients, row: RowErrors, ds: DsErrors
    ) -> None:
        roundings, duplicates, w = self._roundings, self._duplicates, exact.dproducts
        drift, noise = ds.drift * exact.chain, ds.noise * exact.chain**2
        lost, from_delta = ds.underflow(), ds.from_delta * exact.chain
        for error in (ds.uncertain_slopes(), lost) if row.slopes else (lost,):
            drift, noise = drift + error, noise + error.square()
        noise += ds.rounded_delta_error(from_delta)

        copies, k_copies = duplicates.keys[..., block.keys], duplicates.k[..., block.keys]
        if isinstance(block.dropout, Tensor):  # dropped keys of equal K have one dS, whatever V is
            copies = torch.where(block.dropout == 0, k_copies, copies)
        dq = terms_of(roundings, over_keys, w, block.k, (noise, drift), copies, self._prescale)
        total = sum_variance(roundings, dq, over_keys(w, block.k), row.keys_seen, self._accumulator)
        if isinstance(block.dropout, Tensor):
            total += ds.near_equal_dropped_keys((block.dropout == 0) & block.visible, lost)
        if "k" in self._operands:
            total += over_keys(k_copies * w.square(), self._operands["k"][:, :, block.keys])
        if self._has_equal_keys:
            total += ds.equal_keys(k_copies)
        self._by_row.put("dq", total + delta_in_dq(from_delta, block.k), block.rows)

        errors, copies = (noise + from_delta.square(), drift), duplicates.queries[:, :, block.rows]
        dk = terms_of(roundings, self._over_queries, w, block.q, errors, copies, self._prescale)
        if "q" in self._operands:
            dk.noise.add_(
                self._over_queries(copies * w.square(), self._operands["q"][:, :, block.rows])
            )
        self._add_terms("dk", dk, block.keys)
        self._sums.add("dk_delta", self.delta_in_dk(from_delta, block.q), block.keys)

    def delta_in_dk(self, from_delta: Tensor, q: Tensor) -> Tensor:
        """Return the drift of dK from the deltas, whose errors agree as far as dO's rows do."""
        return self._over_queries(from_delta * self._duplicates.agreement, q)

    def _add_dbias(self, block: Rows, exact: RowGradients, ds: DsErrors, bias: Tensor) -> None:
        duplicates, along_keys = self._duplicates, bias.shape[3] == 1
        lost = self._roundings.result.underflow(exact.dscores)
        noise = ds.noise + stored_ds(self._roundings, exact.dscores, lost) + ds.from_delta.square()
        noise = noise * duplicates.queries[:, :, block.rows]
        parts = {
            "noise": noise * (duplicates.keys[..., block.keys] if along_keys else 1),
            "drift": ds.drift + lost,
            "delta": ds.from_delta * (1 if along_keys else duplicates.agreement),
            "mass": exact.dscores.abs(),
        }
        if block.modified:
            slope, unsure = block.modified.slope, ds.uncertain_last_slope()
            parts = {x: y * slope for x, y in parts.items()} | {"mass": parts["mass"] * slope.abs()}
            parts["noise"] = parts["noise"] * slope + unsure.square()
            parts["drift"] = parts["drift"] + unsure + lost
        for name, part in parts.items():
            self._sums.add_like(f"dbias_{name}", part, bias, block.place)

    def _add_terms(self, name: str, terms: Terms, keys: Positions) -> None:
        for field, term in vars(terms).items():
            if isinstance(term, Tensor):
                self._terms[name].add(field, term, keys)

    def finish(self, values: dict[str, Tensor], per_head: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the variance of each gradient."""
        roundings, sums, variances = self._roundings, self._sums, dict(self._by_row)
        queries = fold_heads(sums["queries"], roundings.case.group)
        for name, fields in self._terms.items():
            terms, value = Terms(**fields), values[name]
            variances[name] = sum_variance(roundings, terms, value, queries, self._accumulator)
        variances["dk"] += sums["dk_delta"].square()
        totals.add_last_roundings(roundings, variances, per_head)
        for name in values.keys() & {"dbias", "dsink"}:
            variances[name] = totals.summed_variance(roundings, name, values[name], sums)
        return variances


def _fp8_ds_scale(problem: Problem, roundings: Roundings) -> float:
    """Return by how much dS may shrink before it is rounded to FP8, so that its largest fits.

    No dS exceeds twice the longest row of dO times that of V.
    """
    longest = (float(x.norm(dim=3).amax()) for x in (problem["dout"].double(), problem.real("v")))
    largest = 2 * math.prod(longest) * abs(problem.case.softmax_scale) / problem.case.keep_p
    return largest * roundings.arithmetic.fp8_weight_scale / roundings.weights.largest


def delta_in_dq(from_delta: Tensor, k: Tensor) -> Tensor:
    """Return the variance that delta gives dQ. Its error has one sign for all the keys."""
    return over_keys(from_delta, k).square()


def twice_rounded_weights(roundings: Roundings, applied: Tensor) -> Tensor:
    """Return the further variance of a weight that is rounded again after dropout rescales it."""
    return 3 * (roundings.weight_unit * applied).square()


def stored_ds(roundings: Roundings, ds: Tensor, lost: Tensor) -> Tensor:
    """Return the variance of storing dS in the input dtype before dBias sums it."""
    return (max(roundings.weight_unit, roundings.result.unit) * ds).square() + lost.square()
