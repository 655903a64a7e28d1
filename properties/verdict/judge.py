"""From a kernel's results to a verdict on them, with what the errors look like."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attncheck.properties.expectations.source import ExpectationSource
from attncheck.properties.verdict import precision
from attncheck.properties.verdict.measure import heat_map, measure_all
from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import Result, explain
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.features import FEATURES
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import RESULTS

Got = Mapping[str, Tensor]  # results by name, shaped as the reference's are


@dataclass(frozen=True)
class Judge:
    """It judges one kernel's results, wherever they came from."""

    name: str
    arithmetic: Arithmetic
    empty_lse: float | None = None  # in natural log
    likely: Sequence[Arithmetic] = ()  # looser arithmetics to try first on a failure
    source: ExpectationSource = field(default_factory=ExpectationSource)

    def expect(self, problem: Problem) -> Expectation:
        return self.declared(self.source.quickest(problem, self.arithmetic), problem)

    def declared(self, expectation: Expectation, problem: Problem) -> Expectation:
        """Return the expectation with the LSE that the kernel declares for empty rows."""
        if self.empty_lse is None or problem.sink_logits is not None:
            return expectation
        return _with_empty_lse(expectation, self.empty_lse)

    def fits(self, problem: Problem, got: Got) -> bool:
        """Return whether `got` passes. Most answers are no, which only the plain path may give."""
        expectation = self.declared(self.source.plain(problem, self.arithmetic), problem)
        return all(x.passed for x in measured(got, expectation, problem.case).values())

    def verdict(self, problem: Problem, got: Got, expectation: Expectation) -> Result:
        """Return a pass, an uninformative pass, or a failure of the kind wrong or nan."""
        case, found = problem.case, measured(got, expectation, problem.case)
        empty = bool(expectation.empty_rows.any())
        result = partial(Result, kernel=self.name, case=case, measurements=found, empty_rows=empty)
        if not (failing := [name for name, each in found.items() if not each.passed]):
            if "out" in found and not found["out"].informative:
                message = "an all-zero output would have passed"
                return result(status="uninformative", message=message)
            return result(status="pass")

        name, first = failing[0], found[failing[0]]
        in_empty_row = RESULTS[name].side == "q" and bool(expectation.empty_rows[first.index[:3]])
        lines = [explain(name, RESULTS[name].axes, first)]
        if failing[1:]:
            lines.append(f"Also failing: {', '.join(failing[1:])}.")
        return result(
            status="fail",
            kind="wrong" if math.isfinite(first.got) else "nan",
            tensor=name,
            message="\n".join(lines),
            heat_map=heat_map(RESULTS[name], got[name], expectation.tensors[name], first.index),
            in_empty_row=in_empty_row,
        )

    def as_imprecise(self, failure: Result, problem: Problem, got: Got) -> Result:
        """Return the failure, as merely imprecise if a looser arithmetic accounts for it."""
        if failure.in_empty_row or any(math.isinf(x.worst) for x in failure.measurements.values()):
            return failure

        def fits(arithmetic: Arithmetic) -> bool:
            return dataclasses.replace(self, arithmetic=arithmetic).fits(problem, got)

        in_use = {x.shortcut: x.is_on(problem.case) for x in FEATURES if x.shortcut}
        fitting = precision.fitting(self.arithmetic, problem.case, fits, self.likely, in_use)
        return dataclasses.replace(failure, kind="imprecise", fits=fitting) if fitting else failure


def copied(got: Got) -> Got:
    """Return copies, since a kernel may reuse the memory of its results in its next call."""
    return {name: each.clone() for name, each in got.items()}


def differing(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> list[str]:
    """Return the names of those that are not `torch.equal`. It waits for a GPU only once."""
    if not pairs or any(a.is_cpu or a.shape != b.shape for a, b in pairs.values()):
        return [name for name, (a, b) in pairs.items() if not torch.equal(a, b)]
    differs = torch.stack([(a != b).any() for a, b in pairs.values()]).tolist()
    return list(itertools.compress(pairs, differs))


def measured(got: Got, expectation: Expectation, case: Case) -> dict[str, Measurement]:
    """Measure each result. If any fails, the expectation becomes the plain one first."""
    found = measure_all({x: (got[x], y) for x, y in expectation.tensors.items() if x in got}, case)
    if all(each.passed for each in found.values()) or not expectation.confirm():
        return found
    return measured(got, expectation, case)


def _with_empty_lse(expectation: Expectation, declared: float) -> Expectation:
    lse, empty = expectation.tensors["lse"], expectation.empty_rows
    sigma = 2.0**-23 * abs(declared) if math.isfinite(declared) else 0
    lse = Expected(lse.value.masked_fill(empty, declared), lse.sigma.masked_fill(empty, sigma))
    plain = expectation.recompute_plain
    recompute = (lambda: _with_empty_lse(plain(), declared)) if plain else None
    return Expectation(expectation.tensors | {"lse": lse}, empty, recompute)
