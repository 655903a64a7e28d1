"""Where a block's queries and keys stand."""

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.problem import Problem, diagonals


def indices(problem: Problem, block: Block) -> tuple[Tensor, Tensor]:
    """Return the numbers of its rows, as (rows, 1), and of its keys."""
    case, device = problem.case, problem.q.device
    rows, keys = (torch.arange(n, device=device) for n in (case.max_q, case.max_k))
    return rows[block.rows, None], keys[block.keys]


def positions(problem: Problem, block: Block) -> tuple[Tensor, Tensor]:
    """Return each row's diagonal key, as (batch, 1, rows, 1), and the numbers of its keys."""
    own = diagonals(problem.case, problem.q.device)[:, None, block.rows, None]
    return own, indices(problem, block)[1]
