"""The keep mask that a kernel's dropout draws, read from the kernel's own output."""

import dataclasses

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import special
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import Observer
from attncheck.properties.readback import equal_scores
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.features.feature import READABLE_CODE
from attncheck.reference.problem import Problem

# FlashAttention compares one random byte with the probability, so its rate is off by up to this.
RATE_STEP = 1 / 256
# The chance that a sound kernel's count of dropped weights is called wrong, on each side.
FALSE_ALARM = 1e-12


def recover_keep(
    kernel: Kernel, problem: Problem, observer: Observer, keys: int | None = None
) -> Tensor:
    """Return bools (batch, heads_q, q, k) for the first `keys`: True if visible and kept.

    With equal scores and one-hot rows of V, each element of the output is one weight after
    dropout. A call reads `value_dim` keys.
    """
    case, equal, parts = problem.case, equal_scores.with_equal_scores(problem), []
    for some in torch.arange(keys or case.max_k, device=problem.q.device).split(case.value_dim):
        code = equal_scores.one_hot(some, case.max_k, case.value_dim)
        code *= READABLE_CODE if case.records or case.has_fp8_out else 1
        call = Call(kernel, equal_scores.with_values(equal, code), observer)
        call.reads_dropout = True
        parts.append(equal_scores.is_nonzero(call.run(backward=False)["out"][..., : len(some)]))
    return torch.cat(parts, 3)


def with_keep(kernel: Kernel, problem: Problem, observer: Observer) -> Problem:
    """Return the problem with the kernel's dropout mask, if it has one. Further calls read it."""
    if not problem.case.dropout_p:
        return problem
    return dataclasses.replace(problem, keep=recover_keep(kernel, problem, observer))


def keep_p_text(problem: Problem) -> str:
    """Return code for the chance that a weight is kept, in terms of the kernel's argument."""
    return f"(1 - {problem.case.dropout_p!r})"


def is_unlikely(dropped: ArrayLike, count: ArrayLike, p: float, slack: float) -> NDArray[np.bool_]:
    """Return whether no rate within `slack` of p would drop that many of so many weights."""
    dropped, count = np.asarray(dropped, np.int64), np.asarray(count, np.int64)
    so_few = special.bdtr(dropped, count, max(p - slack, 0))
    so_many = special.bdtr(count - dropped, count, max(1 - p - slack, 0))
    return np.asarray((count > 0) & (np.minimum(so_few, so_many) <= FALSE_ALARM))


def rate_fault(problem: Problem) -> str | None:
    """Return why the mask cannot have come from `dropout_p`, or None if it can."""
    keep = problem["keep"]
    visible = Visibility(problem).visible(slice(None)).expand_as(keep)
    count, dropped = torch.stack([visible.sum(), (visible & ~keep).sum()]).tolist()
    return wrong_rate(dropped, count, problem.case.dropout_p)


def wrong_rate(dropped: int, count: int, p: float) -> str | None:
    if not is_unlikely(dropped, count, p, RATE_STEP):
        return None
    return f"dropout removed {dropped:,} of {count:,} weights ({dropped / count:.1%}) at p={p}"
