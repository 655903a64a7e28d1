"""What can be said of a kernel's rounding from its tensors alone."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import torch

from attncheck.properties.verdict.judge import Got, Judge, measured
from attncheck.properties.verdict.precision import ACCUMULATING
from attncheck.properties.verdict.result import Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.expected import Expectation
from attncheck.reference.problem import Problem

_MOST_UNCONFIRMED_LOAD = 10
_LONG = 1024  # keys, from which the room for a shortcut may hide some that are lost
_TILE = 64
_CLEARLY = 2  # times the limit. What other lost keys would do varies by about as much


@dataclass
class NoFurtherCalls:
    """Without the kernel, no shortcut is offered whose room would hide lost keys too."""

    judge: Judge
    problem: Problem
    failure: Result
    is_decisive = False

    def shows(self, shortcut: str, *, alone: bool = False) -> bool:
        if shortcut == "prescaled":  # a power of two scales exactly
            return abs(math.frexp(self.problem.case.softmax_scale)[0]) != 0.5
        return shortcut not in ACCUMULATING or self.failure.load <= _MOST_UNCONFIRMED_LOAD

    def holds(self, arithmetic: Arithmetic) -> bool:
        if self.problem.case.max_k < _LONG:
            return True
        looser = dataclasses.replace(self.judge, arithmetic=arithmetic).expect(self.problem)
        zeros = {x: torch.zeros_like(looser.tensors[x].value) for x in self.failure.failing}
        wrong = (self._load(each, looser) for each in self._with_lost_keys)
        return self._load(zeros, looser) > 1 and all(each > _CLEARLY for each in wrong)

    def _load(self, got: Got, expectation: Expectation) -> float:
        return max(each.load for each in measured(got, expectation, self.problem.case).values())

    @cached_property
    def _with_lost_keys(self) -> list[Got]:
        """The tensors at fault, as kernels would give them that lose some keys, and fail by it."""
        problem, keys, found = self.problem, self.problem.case.max_k, []
        declared = self.judge.expect(problem)
        positions = torch.arange(keys, device=problem.q.device).view(1, 1, 1, keys) - keys // 4
        for lost in (_TILE, keys // 16, keys // 2):
            mask = (positions < 0) | (positions >= lost)
            mask = mask if problem.mask is None else mask & problem.mask
            tensors = self.judge.expect(dataclasses.replace(problem, mask=mask)).tensors
            got: Got = {name: tensors[name].value for name in self.failure.failing}
            found += [got] * (self._load(got, declared) > _CLEARLY)
        return found
