"""What a kernel should give: each result in float64, with a sigma for every element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.blocks import ByRow
from attncheck.reference.attention.values import Attention, ResultSums
from attncheck.reference.budget.backward import BackwardBudget
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.forward import forward_errors
from attncheck.reference.budget.operands import OperandErrors
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.budget.totals import shared_gradient
from attncheck.reference.problem import Problem, in_use
from attncheck.reference.tensors import GRADIENTS, RESULTS


@dataclass(frozen=True)
class Expected:
    """One result. Sigma is infinite where any answer will do, as in padding."""

    value: Tensor
    sigma: Tensor
    #: The rows that it holds, if not all. Only a screen leaves out those that a sample does.
    rows: Tensor | None = None

    def chosen(self, whole: Tensor) -> Tensor:
        """Return the same rows of a tensor that has all."""
        return whole if self.rows is None else whole[:, :, self.rows.to(whole.device)]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Expected":
        return Expected(change(self.value), change(self.sigma), self.rows)

    def at(self, index: Any) -> "Expected":
        return Expected(self.value[index], self.sigma[index])


@dataclass
class Expectation:
    """Results by name, shaped like the inputs of `Problem`. LSE is (batch, heads_q, q, 1)."""

    tensors: dict[str, Expected]
    empty_rows: Tensor  # bool, shaped like LSE: queries that see no key
    #: If this came by a short cut, what computes the next surer one. Only the plain one, which has
    #: none, may fail a kernel.
    recompute: Callable[[], "Expectation"] | None = None
    way: str | None = None  # the short cut: screened, fused or shared
    is_screen: bool = False  # its sigmas are lower bounds
    is_fused: bool = False  # it is a screen from fused kernels, which then measure results too

    def refine(self) -> bool:
        """Become the next surer one, and say whether there was any."""
        if self.recompute is None:
            return False
        vars(self).update(vars(self.recompute()))
        return True

    def confirm(self) -> None:
        """Become the plain one."""
        while self.refine():
            pass

    def to(self, device: torch.device) -> "Expectation":
        moved = {name: x.mapped(lambda y: y.to(device)) for name, x in self.tensors.items()}
        return replace(self, tensors=moved, empty_rows=self.empty_rows.to(device))


@torch.no_grad()
def expect(problem: Problem, arithmetic: Arithmetic, block_rows: int | None = None) -> Expectation:
    """Run the reference and the budget. Gradients are included when the problem has `dout`.

    With shared K and V, `dk` is the gradient of the shared tensor and there is no `dv`.
    """
    if problem.dlse is None:
        return _expect(problem, arithmetic, block_rows)
    # Autograd takes the two gradients by separate ways, so their errors add where they cancel.
    parts = replace(problem, dlse=None), replace(problem, dout=torch.zeros_like(problem["dout"]))
    whole, of_lse = (_expect(each, arithmetic, block_rows) for each in parts)
    for name in whole.tensors.keys() & GRADIENTS:
        first, second = whole.tensors[name], of_lse.tensors[name]
        whole.tensors[name] = Expected(first.value + second.value, first.sigma + second.sigma)
    return whole


def _expect(problem: Problem, arithmetic: Arithmetic, block_rows: int | None) -> Expectation:
    attention = Attention(problem)
    roundings = Roundings(arithmetic, problem.case)
    results = ResultSums(attention)
    duplicates = DuplicateRows(attention)
    operands, features = OperandErrors(attention, roundings), attention.visibility.features
    backward, further = None, ByRow(problem.case, 0)
    if problem.dout is not None:
        backward = BackwardBudget(problem, roundings, duplicates, operands.variances)

    variances, flags = ByRow(problem.case, torch.inf), ByRow(problem.case, False)
    # A hidden score that overflows 16 bits can spoil its row, so then no key is left out.
    for block in attention.blocks(block_rows, skips_keys=not roundings.scores.is_narrow):
        errors = forward_errors(roundings, block, duplicates, operands)
        variances.put("out", errors.out_variance, block.rows)
        undefined = errors.lost_rows | block.lse.isinf()
        variances.put("lse", errors.lse.square().masked_fill(undefined, torch.inf), block.rows)
        flags.put("empty", errors.keys_seen == 0, block.rows)
        for feature in features:
            for name, (value, variance) in feature.row_results(block, errors.scores).items():
                further.put(name, value, block.rows)
                variances.put(name, variance.masked_fill(errors.lse.isinf(), torch.inf), block.rows)
        gradients = None
        if backward is not None:
            gradients = attention.backward(block)
            backward.add(block, gradients, errors)
        results.add(block, gradients)

    values = results.finish() | further
    if backward is not None:
        variances |= backward.finish(values, results.per_head)
    for feature in features:
        feature.finish(problem, roundings, values, variances)
    return assembled(roundings, values, variances, flags["empty"])


def assembled(
    roundings: Roundings,
    values: dict[str, Tensor],
    variances: dict[str, Tensor],
    empty_rows: Tensor,
) -> Expectation:
    """Return the values with their sigmas, which take over the memory of the variances."""
    if roundings.case.shared_kv and "dv" in values:
        shared = (..., slice(roundings.case.value_dim))
        values["dk"][shared] += values.pop("dv")
        variances["dk"][shared] += variances.pop("dv")
        variances["dk"] += shared_gradient(roundings, values["dk"])

    case, device, unused, tensors = roundings.case, empty_rows.device, {}, {}
    if case.ragged_q:
        unused["q"] = ~in_use(case.lengths_q, device)
        empty_rows = empty_rows & ~unused["q"]
    if isinstance(case.seq_k, tuple):
        unused["k"] = ~in_use(case.lengths_k, device)
    for name in (name for name in RESULTS if name in values):
        sigma = variances[name].sqrt_()
        if (side := RESULTS[name].side) in unused:
            sigma.masked_fill_(unused[side], torch.inf)
        tensors[name] = Expected(values[name], sigma)
    return Expectation(tensors, empty_rows)
