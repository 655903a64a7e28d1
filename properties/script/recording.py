"""The calls in which a failure showed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from attncheck.properties import check, inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import bytes_of
from attncheck.properties.calling.padded import PaddedCall
from attncheck.properties.checked_case import without_unused_backward
from attncheck.properties.readback import dropout
from attncheck.properties.script.data import SPREAD
from attncheck.properties.selection import selection_of
from attncheck.properties.verdict.judge import copied
from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError
from attncheck.reference.expected import Expected
from attncheck.reference.tensors import DIFFERENTIABLE


@dataclass(frozen=True)
class Pass:
    """One pass of a call."""

    call: Call
    direction: str
    arguments: dict[str, Any]  # as they were before the call
    leaves: tuple[str, ...]


class Wrong(NamedTuple):
    """A call's first tensor at fault."""

    call: Call
    tensor: str
    measured: Measurement
    expected: Expected


class Recording:
    def __init__(self, setup: check.Setup, case: Case, failure: Result) -> None:
        self._setup, self._trial, kernel = setup, failure.trial, setup.kernel
        self.passes: list[Pass] = []
        if failure.kind in FATAL:  # it cannot be run, so this is what would be
            case = failure.variant if isinstance(failure.variant, Case) else case
            call = _padded_call(setup, case, failure) if failure.broken == "spare-room" else None
            call = call or Call(kernel, inputs.build(case, setup.device), setup.observer)
            wanted = DIFFERENTIABLE if kernel.gradients is None else kernel.gradients
            has_backward = "dout" in call.tensors() and wanted
            leaves = tuple(x for x in wanted if x in call.tensors() and has_backward)
            for direction in ("forward", "backward")[: 1 + bool(leaves)]:
                self.passes.append(Pass(call, direction, call.arguments, leaves))
            return
        recorded = setup._replace(observer=setup.observer._replace(on_pass=self._note))
        if not check.check_case(recorded, case, selection_of(failure.trial, failure.fits)).failed:
            raise InputError("the case did not fail again, so there is nothing to write")
        # A backward pass that the kernel declined would end the script.
        declined = {x.call for x in self.passes if "gradients" in x.call.unchecked}
        self.passes = [x for x in self.passes if x.direction == "forward" or x.call not in declined]

    def _note(self, call: Call, direction: str) -> None:
        earlier = next((each for each in self.passes if each.call is call), None)
        if earlier and direction == "forward" and earlier.leaves != tuple(call.leaves):
            self.passes.remove(earlier)  # it refused to be differentiated
        copies = earlier.arguments if earlier else {x: _kept(y) for x, y in call.arguments.items()}
        self.passes.append(Pass(call, direction, copies, tuple(call.leaves)))

    def first_wrong(self, calls: Sequence[Call]) -> Wrong:
        kernel, observer = self._setup.kernel, self._setup.observer
        judge = check.judge_of(kernel)
        if self._trial in ("merge:ranks", "merge:empty") and judge.empty_lse is None:
            judge = replace(judge, empty_lse=-math.inf)
        for call, got in [(x, copied(x.results())) for x in calls if x.given]:
            call.problem = dropout.with_keep(kernel, call.problem, observer)
            expectation = judge.expect(without_unused_backward(call.problem, got))
            if name := (result := judge.verdict(call.problem, got, expectation)).tensor:
                return Wrong(call, name, result.measurements[name], expectation.tensors[name])
        raise InputError("no single call shows this failure, so there is nothing to write")


class _Reached(BaseException):
    """It ends a check before a call is made. No trial takes it for an error of the kernel's."""


def _padded_call(setup: check.Setup, case: Case, failure: Result) -> Call | None:
    """Return the call that a trial of spare room would make, without making it."""
    found: list[Call] = []

    def stop(call: Call, direction: str) -> None:
        if isinstance(call, PaddedCall):
            found.append(call)
            raise _Reached

    with suppress(_Reached):
        stopping = setup._replace(observer=setup.observer._replace(on_pass=stop))
        check.check_case(stopping, case, selection_of(failure.trial))
    return next(iter(found), None)


def _kept(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.untyped_storage().nbytes() >= SPREAD:
        return value
    memory = bytes_of(value).clone().untyped_storage()
    return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())
