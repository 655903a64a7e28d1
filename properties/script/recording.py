"""The calls in which a failure showed."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import DIFFERENTIABLE, Kernel
from attncheck.properties import check, inputs
from attncheck.properties.calling.call import RECORD, Call
from attncheck.properties.calling.layouts import bytes_of
from attncheck.properties.checked_case import without_unused_backward
from attncheck.properties.readback import dropout
from attncheck.properties.script.data import SPREAD
from attncheck.properties.selection import selection_of
from attncheck.properties.verdict.judge import copied
from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.errors import InputError


@dataclass(frozen=True)
class Pass:
    call: Call
    direction: str
    arguments: dict[str, Any]  # as they were before the call
    leaves: tuple[str, ...]


class Recording:
    def __init__(self, kernel: Kernel, failure: Result, device: torch.device) -> None:
        self._kernel = kernel
        self.passes: list[Pass] = []
        if failure.kind in FATAL:  # it cannot be run, so this is what would be
            call = Call(kernel, inputs.build(failure.variant or failure.case, device))
            wanted = DIFFERENTIABLE if kernel.gradients is None else kernel.gradients
            has_backward = "dout" in call.tensors() and wanted
            leaves = tuple(x for x in wanted if x in call.tensors() and has_backward)
            for direction in ("forward", "backward")[: 1 + bool(leaves)]:
                self.passes.append(Pass(call, direction, call.arguments, leaves))
            return
        with contextlib.ExitStack() as stack:
            stack.callback(RECORD.reset, RECORD.set(self._note))
            selection = selection_of(failure.trial)
            if not check.check_case(kernel, failure.case, device, failure.fits, selection).failed:
                raise InputError("the case did not fail again, so there is nothing to write")
        self.passes = [  # a backward pass that the kernel declined would end the script
            each
            for each in self.passes
            if each.direction == "forward" or "gradients" not in each.call.unchecked
        ]

    def _note(self, call: Call, direction: str) -> None:
        earlier = next((each for each in self.passes if each.call is call), None)
        if earlier and direction == "forward" and earlier.leaves != tuple(call.leaves):
            self.passes.remove(earlier)  # it refused to be differentiated
        copies = earlier.arguments if earlier else {x: _kept(y) for x, y in call.arguments.items()}
        self.passes.append(Pass(call, direction, copies, tuple(call.leaves)))

    def first_wrong(self, calls: Sequence[Call]) -> tuple[Call, str, Measurement, Tensor]:
        """With its first tensor at fault, what was measured of that, and its sigmas."""
        judge = check.judge_of(self._kernel)
        for call, got in [(x, copied(x.results())) for x in calls]:
            call.problem = dropout.with_keep(self._kernel, call.problem)
            expectation = judge.expect(without_unused_backward(call.problem, got))
            if name := (result := judge.verdict(call.problem, got, expectation)).tensor:
                return call, name, result.measurements[name], expectation.tensors[name].sigma
        raise InputError("no single call shows this failure, so there is nothing to write")


def _kept(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.untyped_storage().nbytes() >= SPREAD:
        return value
    memory = bytes_of(value).clone().untyped_storage()
    return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())
