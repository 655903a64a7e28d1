"""From a kernel's results to a verdict on them, with what the errors look like."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attncheck.properties.expectations.source import ExpectationSource
from attncheck.properties.verdict import empty_rows, precision
from attncheck.properties.verdict.measure import heat_map, measure_all, screened
from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import Result, explain, worst_of
from attncheck.properties.verdict.waiting import read_later
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.budget import earlier_budgets
from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation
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
    empty_rows: bool = True  # they are defined
    likely: Sequence[Arithmetic] = ()  # looser arithmetics to try first on a failure
    source: ExpectationSource = field(default_factory=ExpectationSource)

    def expect(self, problem: Problem) -> Expectation:
        return self.declared(self.source.quickest(problem, self.arithmetic), problem)

    @property
    def unscreened(self) -> "Judge":
        """The same judge, whose expectations have the whole budget's sigmas."""
        path = "plain" if self.source.options.path == "plain" else "auto"
        options = dataclasses.replace(self.source.options, path=path, screens_from=math.inf)
        return dataclasses.replace(self, source=dataclasses.replace(self.source, options=options))

    def declared(self, expectation: Expectation, problem: Problem) -> Expectation:
        """Return the expectation with what the kernel declares of empty rows."""
        if not self.empty_rows:
            return empty_rows.changed(expectation, partial(empty_rows.undefined, problem.case))
        if self.empty_lse is None or problem.sink_logits is not None:
            return expectation
        return empty_rows.changed(expectation, partial(empty_rows.with_lse, self.empty_lse))

    def under(self, arithmetic: Arithmetic, problem: Problem, got: Got) -> dict[str, Measurement]:
        """Measure `got` under another arithmetic. It takes the plain path, which alone may fail."""
        expectation = self.declared(self.source.plain(problem, arithmetic), problem)
        return measured(got, expectation, problem.case)

    def fits(self, problem: Problem, got: Got) -> bool:
        return all(each.passed for each in self.under(self.arithmetic, problem, got).values())

    def verdict(self, problem: Problem, got: Got, expectation: Expectation) -> Result:
        """Return a pass, an uninformative pass, or a failure of the kind wrong or nan."""
        return self.judging(problem, got, expectation)()

    def judging(
        self, problem: Problem, got: Got, expectation: Expectation, most: float = 1.0
    ) -> Callable[[], Result]:
        """Start the verdict without waiting for a GPU, and return what finishes it."""
        has_empty_rows = read_later(expectation.empty_rows.any())
        found = measuring(got, expectation, problem.case, most)
        return lambda: self._result(problem.case, got, found(), expectation, bool(has_empty_rows()))

    def _result(
        self,
        case: Case,
        got: Got,
        found: dict[str, Measurement],
        expectation: Expectation,
        empty: bool,
    ) -> Result:
        result = partial(Result, kernel=self.name, case=case, measurements=found, empty_rows=empty)
        if not (failing := [name for name, each in found.items() if not each.passed]):
            if "out" in found and not found["out"].informative:
                message = "an all-zero output would have passed"
                return result(status="uninformative", message=message)
            return result(status="pass")

        first, name = failing[0], worst_of(found)  # the others may follow from the first
        spec, index = RESULTS[first], found[first].index
        lines = [explain(name, RESULTS[name].axes, worst := found[name])]
        if others := [each for each in failing if each != name]:
            lines.append(f"Also failing: {', '.join(others)}.")
        in_empty_row = spec.side == "q" and bool(expectation.empty_rows[index[:3]])
        if in_empty_row and first != name:  # advice on that row may follow
            lines.append(explain(first, spec.axes, found[first]))
        return result(
            status="fail",
            kind="wrong" if math.isfinite(worst.got) else "nan",
            tensor=first,
            message="\n".join(lines),
            heat_map=heat_map(spec, got[first], expectation.tensors[first], index),
            in_empty_row=in_empty_row,
        )

    def as_imprecise(
        self, failure: Result, problem: Problem, got: Got, evidence: precision.Evidence
    ) -> Result:
        """Return the failure, as merely imprecise if a looser arithmetic accounts for it."""
        if failure.in_empty_row or any(math.isinf(x.worst) for x in failure.measurements.values()):
            return failure
        under = functools.cache(lambda arithmetic: self.under(arithmetic, problem, got))

        def load(arithmetic: Arithmetic) -> float:
            return max(under(arithmetic)[name].load for name in failure.failing)

        def fits(arithmetic: Arithmetic) -> bool:
            return all(each.passed for each in under(arithmetic).values())

        in_use = {x.shortcut: x.is_on(problem.case) for x in FEATURES if x.shortcut}
        steps = precision.possible_steps(self.arithmetic, problem.case, in_use)
        found = precision.fitting(self.arithmetic, steps, fits, load, evidence, self.likely)
        if not found:
            return failure
        earlier = {
            version: {name: under(each)[name].sigmas for name in failure.failing}
            for version, each in earlier_budgets(self.arithmetic).items()
        }
        return dataclasses.replace(failure, kind="imprecise", fits=found, earlier=earlier)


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
    """Measure each result. While that leaves doubt, the expectation becomes a surer one first."""
    return measuring(got, expectation, case)()


def measuring(
    got: Got, expectation: Expectation, case: Case, most: float = 1.0
) -> Callable[[], dict[str, Measurement]]:
    """Start what `measured` does without waiting for a GPU, and return what finishes it.

    A screen leaves doubt if a result uses more than the share `most` of a limit.
    """
    tensors, settled = expectation.tensors, None
    pairs = {x: (y.chosen(got[x]), y) for x, y in tensors.items() if x in got}
    if expectation.is_screen:
        settled = screened(pairs, case, is_fused=expectation.is_fused, most=most)

    def finish() -> dict[str, Measurement]:
        if expectation.tensors is tensors:  # or it has been refined meanwhile
            found = settled() if settled else measure_all(pairs, case)
            if found is not None and all(each.passed for each in found.values()):
                return found
            if not expectation.refine() and found is not None:
                return found
        return measuring(got, expectation, case, most)()

    return finish
