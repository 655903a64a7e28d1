"""Pairs of problems that differ only in where one kind of rounding falls."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attncheck.reference.problem import Problem

Pair = Callable[[Problem], tuple[Problem, Problem]]

_FACTOR = 0.75  # it is exact once two bits have been dropped
_NUDGE = 1 - 2.0**-7 * 1.1  # about two steps of bf16


def _scaled(
    problem: Problem, names: Sequence[str], factor: float, *, exact: bool = False
) -> Problem:
    """Return the problem with those tensors scaled. To be `exact`, they first lose two bits."""
    tensors: dict[str, Any] = {}
    descales = dict(problem.descales)
    for name in names:
        if name in descales:
            descales[name] = descales[name] * factor
        elif name in problem.case.records:
            for each in ("k", "v") if problem.case.shared_kv and name != "q" else (name,):
                tensors |= {x: problem[x] * factor for x in (each, f"{each}_scales")}
        elif (tensor := getattr(problem, name)) is not None:
            bits = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)
            coarse = (bits & ~3).view(tensor.dtype) if exact else tensor
            tensors[name] = (coarse.double() * factor).to(tensor.dtype)
    if problem.case.shared_kv:
        tensors["v"] = tensors.get("k", problem.k)[..., : problem.case.value_dim]
        descales |= {"v": descales["k"]} if "k" in descales else {}
    return dataclasses.replace(problem, descales=descales, **tensors)


def traded(problem: Problem) -> tuple[Problem, Problem]:
    """Move a factor from Q to K. The scores stay the same, and a scaled operand rounds anew."""
    coarse = _scaled(problem, ("q", "k"), 1, exact=True)
    return _scaled(coarse, ["q"], _FACTOR), _scaled(coarse, ["k"], _FACTOR)


def rescaled(problem: Problem) -> tuple[Problem, Problem]:
    """Scale V and dO. The weights stay the same, and every running sum rounds anew."""
    names = ("v", "dout", "dlse")
    first = _scaled(problem, names, 1, exact=True)
    if problem.case.shared_kv:
        one, other = traded(first)
        return one, _scaled(other, names[1:], _FACTOR)
    return first, _scaled(_scaled(first, names, _FACTOR), ["dlse"], _FACTOR)


def nudged(problem: Problem) -> tuple[Problem, Problem]:
    """Change Q and K a little, so that every score and weight rounds anew."""
    return problem, _scaled(problem, ["q", "k"], _NUDGE)


def rebiased(problem: Problem) -> tuple[Problem, Problem]:
    """Change the bias a little, so that it rounds anew."""
    return problem, _scaled(problem, ["bias"], _NUDGE)
