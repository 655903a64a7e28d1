"""The pytest plugin, where tests run: a suite's units as items, and each item's outcome."""

import re
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.verdict.result import Result
from attncheck.properties.verdict.tested import is_accurate
from attncheck.reference.errors import InputError, Unavailable
from attncheck.running import text
from attncheck.running.plan import Plan, Request
from attncheck.suites.runs.run_folder import record_of
from attncheck.suites.search.checker import Checker, Poisoned
from attncheck.suites.units import Unit
from attncheck.suites.workers import devices
from attncheck.suites.workers.runners import Runner

MOST_ITEMS = 100_000
_OPTIONS = ("cases", "seed", "timeout", "shard", "like", "adiffs", "properties", "reference")


@dataclass(eq=False)
class _Test:
    """What one call of `as_tests` stands for."""

    plan: Plan
    checker: Checker
    about: dict[str, Any]  # what the controller needs to write the run folder


class Items:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._kernels: dict[str, Kernel] = {}  # two that share a name must not share results
        #: The number of items of each test, also of those that are deselected later.
        self._collected: dict[str, int] = {}
        self._current: tuple[_Test, Runner] | None = None

    def collect(self, name: str, arguments: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        """Return the arguments of `run` by id. A test that cannot run gets one failing item."""
        option = self._config.getoption
        given = {key: x for key in _OPTIONS if (x := option(f"attncheck_{key}")) is not None}
        given = ({"suite": None, "cases": None} if "like" in given else {}) | given
        request = Request(**arguments | given, workers=0 if option("attncheck_in_process") else 1)
        try:
            plan = Plan(request, [self._device()])
            (kernel,) = plan.kernels
            first = self._kernels.setdefault(kernel.name, kernel)
            is_other = (
                first.function is not kernel.function or first.declarations != kernel.declarations
            )
            if is_other and not isinstance(arguments["kernels"][0], str):
                kernel = replace(kernel, name=f"{kernel.name} in {name.rpartition(':')[2]}")
                plan.kernels = [kernel]
            if plan.suite.cases > MOST_ITEMS * plan.shard.count:
                raise InputError(f"pass cases= of at most {MOST_ITEMS:,} for {plan.suite.name}")
            if not (units := list(plan.units(kernel))):
                raise Unavailable("the suite has no case for it")
        except (InputError, Unavailable) as error:
            self._collected[name] = 1
            return {"not-tested": (f"attncheck tested nothing: {error}", None)}
        self._collected[name] = len(units)
        checker = plan.checker(plan.tally(kernel))
        about = {
            "test": name,
            "collected": self._collected,
            "least": checker.tally.least,
            "left_out": checker.tally.left_out,
        }
        test = _Test(plan, checker, about | {"header": plan.header()})
        return {f"{unit.number}-{str(unit.case).replace(' ', '-')}": (test, unit) for unit in units}

    def run(self, test: _Test | str, unit: Unit, sent: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if isinstance(test, str):
            sent["untested"] = test
            pytest.fail(test, pytrace=False)
        kernel, device, results = test.checker.tally.kernel, test.plan.devices[0], []
        sent |= test.about | {"unit": unit.number, "records": [], "accurate": 0}

        def store(result: Result, *, shrunk: bool = False, unconfirmed: bool = False) -> None:
            if unconfirmed:  # results leave only as the item ends
                return
            record = record_of(result, unit=unit.number, shrunk=shrunk, device=str(device))
            sent["records"].append(record)
            if not shrunk:
                results.append(result)
                sent["accurate"] += is_accurate(result, under_defect=result.under_defect)

        try:
            cause = test.checker.do(self._runner(test), unit, store)
        except Poisoned:
            cause = test.checker.tally.causes[-1]
        except (InputError, Unavailable) as error:
            message = f"attncheck tested nothing: {error}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        result = results[-1]
        if cause:
            own = [] if cause.example.case == result.case else [text.verdict(kernel, result, ())]
            pytest.fail("\n\n".join([*own, text.failure(kernel, cause, device)]), pytrace=False)
        entries = [x for x in test.plan.known.entries(kernel) if x.name in result.known]
        if any(entry.blocks for entry in entries):
            pytest.fail(text.verdict(kernel, result, entries), pytrace=False)
        if entries:
            pytest.xfail("; ".join(f"{x.label} {x.name}: {x.reason}" for x in entries))
        if result.status != "pass":
            pytest.skip(f"{result.status}: {result.message}")

    def close(self) -> None:
        if self._current:
            self._current[1].close()
            self._current = None

    def _runner(self, test: _Test) -> Runner:
        """Return the test's runner. One lives at a time, so that kernels do not fill the GPU."""
        if self._current is None or self._current[0] is not test:
            self.close()
            sharers = getattr(self._config, "workerinput", {}).get("workercount", 1)
            self._current = test, test.plan.runners(test.checker.tally.kernel, sharers)[0]
        self._current[1].start()
        return self._current[1]

    def _device(self) -> torch.device:
        """Return this process's device. xdist's workers take one architecture's in turn."""
        group = devices.resolve_all(self._config.getoption("attncheck_device") or "all")[0]
        name = getattr(self._config, "workerinput", {}).get("workerid", "")
        number = re.search(r"\d+$", name)
        return group[int(number[0]) % len(group) if number else 0]
