"""Which keys a query sees. This is the one specification of masking."""

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import EVERY, Block, Positions, blocks
from attncheck.reference.problem import Problem, in_use


class Visibility:
    """The mask of a problem, worked out for a few rows at a time."""

    def __init__(self, problem: Problem) -> None:
        case, device = problem.case, problem.q.device
        self._problem = problem
        self.queries_in_use = in_use(case.lengths_q, device)
        self.keys_in_use = in_use(case.lengths_k, device)
        self._keys = torch.arange(case.max_k, device=device)
        diagonal = torch.arange(case.max_q, device=device)[None, None, :, None]
        if case.align != "top_left":
            diagonal = diagonal + self.keys_in_use.sum(2, True) - self.queries_in_use.sum(2, True)
        self._diagonal = diagonal

    def offsets(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """How far each key lies to the right of each row's diagonal."""
        return self._keys[keys] - self._diagonal[:, :, rows]

    def visible(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """bool, broadcastable to (batch, heads_q, rows, keys)."""
        problem, case, block = self._problem, self._problem.case, Block(rows, keys)
        offsets = self.offsets(rows, keys)
        visible = self.queries_in_use[:, :, rows] & self.keys_in_use[:, :, keys].mT
        right = 0 if case.causal else case.window_right
        if right is not None:
            visible = visible & (offsets <= right)
        if case.window_left is not None:
            is_sink = self._keys[keys] < case.sink_tokens
            visible = visible & ((offsets >= -case.window_left) | is_sink)
        if problem.mask is not None:
            visible = visible & block.of(problem.mask)
        if problem.topk_indices is not None:
            chosen = indices_to_mask(problem.topk_indices[:, :, rows], case.max_k)[..., keys]
            visible = visible & chosen.repeat_interleave(case.group, 1)
        if problem.bias is not None:
            visible = visible & (block.of(problem.bias) != -torch.inf)
        return visible

    def keys_seen(self) -> Tensor:
        """How many each query sees, broadcastable to (batch, heads_q, queries, 1)."""
        case = self._problem.case
        parts = blocks(case, range(case.max_q), self._keys.device, block_rows=256)
        return torch.cat([self.visible(*part).sum(3, keepdim=True) for part in parts], 2)

    def has_empty_rows(self) -> bool:
        return bool((self.queries_in_use & (self.keys_seen() == 0)).any())


def indices_to_mask(indices: Tensor, keys: int) -> Tensor:
    """bool (..., keys), True at `indices`. An index of -1 chooses nothing."""
    mask = torch.zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices.long() + 1, True)[..., 1:]
