"""Checking one case of an operator: its values, and then its trials."""

import dataclasses
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from attncheck.properties.autotuning import blame
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling import raised
from attncheck.properties.check import Setup, if_possible
from attncheck.properties.checked_case import NotApplicable
from attncheck.properties.expectations import memory
from attncheck.properties.observer import Observer
from attncheck.properties.operators import trials
from attncheck.properties.operators.call import Call
from attncheck.properties.operators.trials import Checked, Trial
from attncheck.properties.operators.verdict import labelled, verdict
from attncheck.properties.selection import TrialSelection, property_of
from attncheck.properties.signature import watched_call
from attncheck.properties.signature.path import Signature
from attncheck.properties.trials import autotune
from attncheck.properties.verdict.result import SOME_TRIALS, Result
from attncheck.reference.errors import Unsupported
from attncheck.reference.operators.operator import Operator
from attncheck.reference.operators.simulation import Problem, expect, needed_bytes


@dataclass(frozen=True)
class Checker:
    operator: Operator
    trials: Mapping[str, Trial]

    def check_case(self, setup: Setup, case: Any, selection: TrialSelection) -> Result:
        case, device = setup.kernel.adopt(case), setup.device

        def prepare() -> tuple[blame.Check, TrialSelection]:
            return partial(self._check, setup, Problem.of(self.operator, case, device)), selection

        shortage = partial(memory.lack_of, needed_bytes(case.size, device), device)
        return if_possible(setup, case, shortage, prepare)

    def signature(self, setup: Setup, case: Any) -> Signature | None:
        def call(observer: Observer) -> Call:
            problem = Problem.of(self.operator, setup.kernel.adopt(case), setup.device)
            return Call(setup.kernel, problem, observer)

        return watched_call(setup, call, Call.run)

    def _check(
        self, setup: Setup, problem: Problem, tuners: Tuners, selection: TrialSelection
    ) -> Result:
        kernel, case = setup.kernel, problem.case
        call = Call(kernel, problem, tuners.observer)
        try:
            got = call.run()
        except (Exception, SystemExit) as error:
            return raised.result_of_raising(kernel.name, case, error)
        made = ("inputs",) * (selection.has("inputs") and not tuners.exempt.has("inputs"))
        if made and (name := call.changed_input()):
            failure: dict[str, Any] = {"status": "fail", "kind": "overwrite", "trial": "inputs"}
            message = f"the kernel wrote to its input {name}"
            return Result(kernel=kernel.name, case=case, message=message, trials=made, **failure)
        problem = problem.through(call.upstream if got.keys() & problem.gradients else ())
        expectation = expect(problem, kernel.arithmetic)
        result = labelled(kernel, verdict(kernel, case, got, expectation), problem, got)
        result = dataclasses.replace(result, unchecked=call.unchecked, trials=made)
        if result.status != "pass" or not selection.names:
            return result
        tuners.observer.on_compared(result)
        try:
            return self._tried(
                Checked(kernel, tuners, problem, got, expectation), result, selection
            )
        finally:
            tuners.observer.on_trial(None, None)

    def _tried(self, checked: Checked, result: Result, selection: TrialSelection) -> Result:
        done, tuners = [*result.trials], checked.tuners
        deadline, left = time.monotonic() + selection.seconds, selection.most
        names = [x for x in self.trials if selection.has(x) and not tuners.exempt.has(x)]
        if left is not None:
            random.Random(str(result.case)).shuffle(names)
        pins = autotune.chosen(tuners, result.case, selection)
        order = {x: self.trials[x] for x in names}
        order |= {x: partial(trials.pinned, x) for x in pins if not tuners.exempt.has(x)}
        made = 0
        for name, trial in order.items():
            if name in self.trials and made >= (math.inf if left is None else left):
                continue
            if time.monotonic() > deadline:
                result.unchecked[SOME_TRIALS] = "the time ran out"
                break
            try:
                failure = _made(checked, name, trial)
            except NotApplicable:
                continue
            done, made = [*done, name], made + 1
            if failure:
                return dataclasses.replace(failure, case=result.case, trial=name, trials=(*done,))
        return dataclasses.replace(result, trials=(*done,))


def _made(checked: Checked, name: str, trial: Trial) -> Result | None:
    """Return the trial's failure, which may be an error that the kernel raised."""
    checked.tuners.observer.on_trial(name, None)
    try:
        return trial(checked)
    except (Exception, SystemExit) as error:
        if isinstance(error, Unsupported) or memory.is_out_of_memory(error):
            raise NotApplicable from None
        if not raised.is_from_a_call(error):
            raise
        failure = raised.result_of_raising(checked.kernel.name, checked.problem.case, error)
        when = f"That was in a further call for the {property_of(name)} property."
        return dataclasses.replace(failure, message=f"{failure.message}\n{when}")
