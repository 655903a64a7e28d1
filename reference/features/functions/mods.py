"""`mask_mod` and `score_mod`. A case says that they are there, and the kernel declares them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.budget.roundings import FAST_TANH, FP32, Roundings
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Keywords, Limits, Slip
from attncheck.reference.features.functions.calling import FunctionError, Steps, mapped
from attncheck.reference.features.masks.positions import indices
from attncheck.reference.features.serving import Serving
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem, diagonals

_REACH = 3.0  # sigmas by which a score is moved, so that a jump nearby counts
_LOWEST = torch.finfo(torch.float32).min
_LIBRARY_ROUNDINGS = 4  # of a function such as exp or sin
_ARITHMETIC = ("add", "sub", "mul", "div", "to", "float", "half", "bfloat16")


class _BuiltIn(Serving):
    percent, screened = 1, False

    def keywords(self) -> Keywords:
        return {}

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}

    def claimed(self, named: frozenset[str]) -> Limits:
        return {self.field: False}

    def is_wanted(self, pick: Picker, case: Case, percent: int) -> bool:
        return pick.must_be_on(self.field)

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {}

    def cuts(self, case: Case) -> str:
        return "BQK"

    def slips(self, case: Case) -> Iterator[Slip]:
        name = self.field

        def without(problem: Problem) -> Problem:
            return dataclasses.replace(problem, case=problem.case.replace(**{name: False}))

        yield Slip(f"a kernel that ignores its {name}", "", without)
        if case.gqa:
            remedy = "It takes the query head."
            yield Slip(f"a {name} that gets the KV head", remedy, partial(_moved, name, _kv_head))
        if case.unequal_lengths:
            fit, remedy = f"a {name} that gets the query's diagonal", "It takes the raw index."
            yield Slip(fit, remedy, partial(_moved, name, _diagonal))


def _kv_head(problem: Problem, b: Tensor, h: Tensor, i: Tensor) -> tuple[Tensor, ...]:
    return b, h // problem.case.group, i


def _diagonal(problem: Problem, b: Tensor, h: Tensor, i: Tensor) -> tuple[Tensor, ...]:
    return b, h, diagonals(problem.case.replace(align=None), problem.q.device)[b, i]


def _moved(name: str, move: Callable[..., tuple[Tensor, ...]], problem: Problem) -> Problem:
    function = getattr(problem.functions, name)

    def instead(*given: Tensor) -> Any:
        return function(*given[:-4], *move(problem, *given[-4:-1]), given[-1])

    return dataclasses.replace(problem, functions=problem.functions._replace(**{name: instead}))


class MaskMod(_BuiltIn):
    field, screened = "mask_mod", True
    reason = "its mask_mod hides", "its mask_mod hides"

    def visible(self, problem: Problem, block: Block) -> Tensor:
        return mapped(problem, self.field, block, Steps(exact=False))


class ScoreMod(_BuiltIn):
    """It comes after the terms that are added. Where 1 and -1 both give -inf, it hides the key."""

    field = "score_mod"

    def visible(self, problem: Problem, block: Block) -> Tensor:
        rows, keys = indices(problem, block)
        shape = (problem.case.batch, problem.case.heads_q, len(rows), len(keys))
        ones = torch.ones((), dtype=torch.float64, device=keys.device).expand(shape)
        with torch.no_grad():
            up, down = (mapped(problem, self.field, block, Steps(), x) for x in (ones, -ones))
        return (up != -math.inf) | (down != -math.inf)


class Modified:
    """The scores of one block after `score_mod`, with their slopes. Hidden ones are 0."""

    def __init__(self, problem: Problem, block: Block, before: Tensor, visible: Tensor) -> None:
        self._problem, self._block, self._before, self._visible = problem, block, before, visible
        self._steps = Steps()
        self.after, self.slope = self._at(before, self._steps)
        if (self.after.isnan() | self.after.isposinf()).any():
            name = getattr(problem.functions.score_mod, "__name__", "")
            raise FunctionError(f"score_mod {name} gave NaN or +inf\nThat was on {problem.case}")

    def _at(self, scores: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = scores.detach().requires_grad_()
            after = mapped(self._problem, "score_mod", self._block, steps, leaf)
            slope = torch.zeros_like(leaf)
            if after.requires_grad and self._problem.dout is not None:
                (slope,) = torch.autograd.grad(after.sum(), leaf, materialize_grads=True)
        after = torch.where(self._visible, after.detach().double(), 0)
        # A fill of `finfo(score.dtype).min` is lower in float64 than any kernel's can be.
        after = torch.where(after.isfinite(), after.clamp_min(_LOWEST), after)
        return after, torch.where(self._visible & after.isfinite(), slope, 0)

    def _change(self, scores: Tensor, steps: Steps) -> Tensor:
        """Return by how much the scores and the slopes then differ, stacked."""
        after, slope = self._at(scores, steps)
        return torch.stack([after - self.after, slope - self.slope]).abs().nan_to_num(0, 0)

    def errors(self, roundings: Roundings, variance: Tensor) -> tuple[Tensor, Tensor]:
        """From the variance before, return the variance after and the slope's sigma.

        The function is tried on moved scores, with each step's result moved by its rounding, and
        as it is in float32, where a table of 16 bits may make it round more.
        """
        reach = _REACH * variance.sqrt()
        up, down = (self._change(self._before + each, Steps()) for each in (reach, -reach))
        changes = [
            up.maximum(down) / _REACH,
            self._change(self._before.float(), Steps(exact=False)),
        ]
        units = [_unit(roundings, *step) for step in self._steps.rounded]
        changes += [self._change(self._before, Steps(nudge=each)) for each in enumerate(units)]
        of_scores, of_slopes = torch.stack(changes).square().sum(0)
        # A slope such as 1 - tanh^2 cancels, and then keeps the error that it has where it is 1.
        cancelled = 2 * max(units, default=0) * self.slope.abs().amax(3, keepdim=True).clamp_min(1)
        return of_scores, of_slopes.sqrt() + cancelled


def _unit(roundings: Roundings, name: str, dtype: torch.dtype) -> float:
    unit = max(roundings.scores.unit, torch.finfo(dtype).eps / 2)
    if "tanh" in name and roundings.arithmetic.fast_tanh:
        return 2 * unit + FAST_TANH
    is_arithmetic = name.strip("_").removeprefix("r").removeprefix("true") in _ARITHMETIC
    return unit if is_arithmetic else unit + (_LIBRARY_ROUNDINGS - 1) * FP32
