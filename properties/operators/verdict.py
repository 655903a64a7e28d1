"""Holding an operator's results against their expectation."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

from attncheck.kernels.contract import Kernel
from attncheck.properties.verdict.measure import heat_map, measure_all
from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import Result, explain, worst_of
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase
from attncheck.reference.expected import Expectation
from attncheck.reference.family import FAMILIES
from attncheck.reference.operators.operator import Tensors
from attncheck.reference.operators.simulation import Problem, expect


def verdict(kernel: Kernel, case: BaseCase, got: Tensors, expectation: Expectation) -> Result:
    found = _measured(case, got, expectation)
    if not _all_pass(found) and expectation.refine():
        found = _measured(case, got, expectation)
    result = partial(Result, kernel=kernel.name, case=case, measurements=found)
    if _all_pass(found):
        if "out" in found and not any(x.informative for y, x in found.items() if y[0] != "d"):
            return result(status="uninformative", message="an all-zero output would have passed")
        return result(status="pass")
    specs, worst = FAMILIES[kernel.op].results, worst_of(found)
    first, *_ = failing = [name for name, each in found.items() if not each.passed]
    lines = [explain(worst, specs[worst].axes, found[worst])]
    if others := [name for name in failing if name != worst]:
        lines.append(f"Also failing: {', '.join(others)}.")
    return result(
        status="fail",
        kind="wrong" if math.isfinite(found[worst].got) else "nan",
        tensor=first,
        message="\n".join(lines),
        heat_map=heat_map(specs[first], got[first], expectation.tensors[first], found[first].index),
    )


def labelled(kernel: Kernel, failure: Result, problem: Problem, got: Tensors) -> Result:
    """Return the failure, as merely imprecise if a common shortcut accounts for it."""
    for looser in _shortcuts(kernel.arithmetic, problem) if failure.kind == "wrong" else ():
        if _all_pass(_measured(problem.case, got, expect(problem, looser))):
            return dataclasses.replace(failure, kind="imprecise", fits=(looser,))
    return failure


def _shortcuts(declared: Arithmetic, problem: Problem) -> Iterator[Arithmetic]:
    for name, value in problem.operator.shortcuts.items():
        applies = (name == "matmul") == (problem.case.dtype == "fp32")
        if applies and getattr(declared, name) in ("fp32", "ieee"):
            yield dataclasses.replace(declared, **{name: value})


def _measured(case: BaseCase, got: Tensors, expectation: Expectation) -> dict[str, Measurement]:
    return measure_all({x: (each, expectation.tensors[x]) for x, each in got.items()}, case)


def _all_pass(found: dict[str, Measurement]) -> bool:
    return all(each.passed for each in found.values())
