"""The error budget of the backward pass: from the errors of dS to dQ, dK, dV, dBias and dSink."""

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
from attncheck.reference.problem import Problem


class BackwardBudget:
    def __init__(self, problem: Problem, roundings: Roundings, duplicates: DuplicateRows) -> None:
        self._problem, self._roundings, self._duplicates = problem, roundings, duplicates
        case = problem.case
        self._accumulator = roundings.arithmetic.gradient_accumulator
        self._prescale = case.softmax_scale if roundings.prescaled else 0.0
        self._by_row, self._sums = ByRow(case, torch.inf), Sums(case)
        self._terms = {"dk": Sums(case), "dv": Sums(case)}  # the fields of their Terms
        self._has_equal_keys = bool((duplicates.k > 1).any())
        self._over_queries = partial(over_queries, heads_kv=case.heads_kv)

    def add(self, block: Rows, exact: RowGradients, row: RowErrors) -> None:
        roundings, duplicates = self._roundings, self._duplicates
        ds = DsErrors(roundings, block, exact, row, duplicates.keys[..., block.keys])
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
        if self._has_equal_keys:
            total += ds.equal_keys(k_copies)
        self._by_row.put("dq", total + delta_in_dq(from_delta, block.k), block.rows)

        errors, copies = (noise + from_delta.square(), drift), duplicates.queries[:, :, block.rows]
        dk = terms_of(roundings, self._over_queries, w, block.q, errors, copies, self._prescale)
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


def delta_in_dq(from_delta: Tensor, k: Tensor) -> Tensor:
    """Return the variance that delta gives dQ. Its error has one sign for all the keys."""
    return over_keys(from_delta, k).square()


def twice_rounded_weights(roundings: Roundings, applied: Tensor) -> Tensor:
    """Return the further variance of a weight that is rounded again after dropout rescales it."""
    return 3 * (roundings.weight_unit * applied).square()


def stored_ds(roundings: Roundings, ds: Tensor, lost: Tensor) -> Tensor:
    """Return the variance of storing dS in the input dtype before dBias sums it."""
    return (max(roundings.weight_unit, roundings.result.unit) * ds).square() + lost.square()
