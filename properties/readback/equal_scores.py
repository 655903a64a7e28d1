"""Problems whose scores are all equal, so that a result is a plain sum over what is visible."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.features import features_in
from attncheck.reference.features.results import output
from attncheck.reference.features.storage import quantised
from attncheck.reference.problem import Problem


def with_equal_scores(problem: Problem) -> Problem:
    """Return the problem with Q at 0, and nothing added to a score but a bias of -inf."""
    tensors = {x.tensor: x for x in features_in(problem) if x.tensor}
    changes: dict[str, Any] = {x: y.with_equal_scores(problem[x]) for x, y in tensors.items()}
    changes |= quantised.readable(problem) | output.readable(problem)
    q = stored_like(problem.q, torch.zeros(1, device=problem.q.device))
    descales = {name: torch.ones_like(each) for name, each in problem.descales.items()}
    return dataclasses.replace(problem, q=q, descales=descales, **changes)


def with_values(problem: Problem, v: Tensor) -> Problem:
    """Return the problem with this V, broadcast to its shape. Where K holds V, K changes too."""
    v = stored_like(problem.v, v)
    if not problem.case.shared_kv:
        return dataclasses.replace(problem, v=v)
    k = problem.k.clone()
    k[..., : v.shape[3]] = v
    return dataclasses.replace(problem, k=k, v=v)


def one_hot(positions: Tensor, length: int, dim: int) -> Tensor:
    """Return a code (length, dim), with a 1 in column n of row `positions[n]`."""
    return torch.zeros(length, dim, device=positions.device).scatter_(0, positions[None], 1)


def is_nonzero(reading: Tensor) -> Tensor:
    """Mark what is over 2^-10 of the largest on the last axis. Some matrix units are inexact."""
    size = reading.float().abs()
    return ~(size <= size.amax(-1, keepdim=True) * 2.0**-10)


def stored_like(like: Tensor, values: Tensor) -> Tensor:
    return values.float().to(like.dtype).expand_as(like)
