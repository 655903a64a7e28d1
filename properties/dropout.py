"""The keep mask that a kernel's dropout draws, read from the kernel's own output."""

import dataclasses

import torch
from scipy import special
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.call import Call
from attncheck.reference.masks import Visibility
from attncheck.reference.problem import Problem

# FlashAttention compares one random byte with the probability, so its rate is off by up to this.
RATE_STEP = 1 / 256
# The chance that a sound kernel's count of dropped weights is called wrong, on each side.
FALSE_ALARM = 1e-12


def recover_keep(kernel: Kernel, problem: Problem) -> Tensor:
    """bool (batch, heads_q, q, k). It is False, too, for the keys that a query does not see.

    With equal scores and one-hot rows of V, each element of the output is one weight after
    dropout. A call reads `value_dim` keys.
    """
    case, device = problem.case, problem.q.device
    level = dataclasses.replace(
        problem,
        q=torch.zeros(problem.q.shape, device=device).to(problem.q.dtype),
        descales={name: torch.ones_like(each) for name, each in problem.descales.items()},
        bias=_zeroed(problem.bias),
        alibi_slopes=_zeroed(problem.alibi_slopes),
        sink_logits=_zeroed(problem.sink_logits),
    )
    carrier = problem.k if case.shared_kv else problem.v
    keys = torch.arange(case.max_k, device=device)[:, None]
    columns = torch.arange(carrier.shape[3], device=device)
    parts = []
    for start in range(0, case.max_k, case.value_dim):
        one_hot = (keys - start == columns).float().to(carrier.dtype).expand_as(carrier)
        probe = dataclasses.replace(level, v=one_hot, k=one_hot if case.shared_kv else level.k)
        parts.append(Call(kernel, probe).run(backward=False)["out"] != 0)
    return torch.cat(parts, 3)[..., : case.max_k]


def _zeroed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.zeros_like(tensor)


def rate_fault(problem: Problem) -> str | None:
    """Why the mask cannot have come from `dropout_p`, or None if it can."""
    assert problem.keep is not None
    visible = Visibility(problem).visible(slice(None)).expand_as(problem.keep)
    count, dropped = int(visible.sum()), int((visible & ~problem.keep).sum())
    p = problem.case.dropout_p
    so_few = special.bdtr(dropped, count, max(p - RATE_STEP, 0))
    so_many = special.bdtr(count - dropped, count, max(1 - p - RATE_STEP, 0))
    if not count or min(so_few, so_many) > FALSE_ALARM:
        return None
    return f"dropout removed {dropped:,} of {count:,} weights ({dropped / count:.1%}) at p={p}"
