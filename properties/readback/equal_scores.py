"""Problems whose scores are all equal, so that a result is a plain sum over what is visible."""

import dataclasses

import torch
from torch import Tensor

from attncheck.reference.problem import Problem


def with_equal_scores(problem: Problem) -> Problem:
    """Q is 0, and so is all that is added to a score, but for a bias of -inf."""
    bias = problem.bias
    return dataclasses.replace(
        problem,
        q=stored_like(problem.q, torch.zeros(1, device=problem.q.device)),
        descales={name: torch.ones_like(each) for name, each in problem.descales.items()},
        bias=None if bias is None else bias.masked_fill(bias != -torch.inf, 0),
        alibi_slopes=_zeroed(problem.alibi_slopes),
        sink_logits=_zeroed(problem.sink_logits),
    )


def with_values(problem: Problem, v: Tensor) -> Problem:
    """With this V, broadcast to its shape. Where K holds V, K changes too."""
    v = stored_like(problem.v, v)
    if not problem.case.shared_kv:
        return dataclasses.replace(problem, v=v)
    k = problem.k.clone()
    k[..., : v.shape[3]] = v
    return dataclasses.replace(problem, k=k, v=v)


def one_hot(positions: Tensor, length: int, dim: int) -> Tensor:
    """(length, dim), with a 1 in column n of row `positions[n]`."""
    code = torch.zeros(length, dim, device=positions.device)
    code[positions, torch.arange(len(positions), device=positions.device)] = 1
    return code


def is_nonzero(reading: Tensor) -> Tensor:
    """Beside the largest along the last axis. Not every matrix unit multiplies exactly."""
    size = reading.float().abs()
    return ~(size <= size.amax(-1, keepdim=True) * 2.0**-10)


def stored_like(like: Tensor, values: Tensor) -> Tensor:
    return values.float().to(like.dtype).expand_as(like)


def _zeroed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.zeros_like(tensor)
