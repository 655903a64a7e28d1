"""Which keys a query sees. This is the one specification of masking."""

import torch
from torch import Tensor

from attncheck.reference.problem import Problem, in_use


def take_rows(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """Some query rows of a tensor that may be broadcast along them."""
    return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]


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

    def offsets(self, rows: slice | Tensor) -> Tensor:
        """How far each key lies to the right of each row's diagonal."""
        return self._keys - self._diagonal[:, :, rows]

    def visible(self, rows: slice | Tensor) -> Tensor:
        """bool, broadcastable to (batch, heads_q, rows, keys)."""
        problem, case = self._problem, self._problem.case
        offsets = self.offsets(rows)
        visible = self.queries_in_use[:, :, rows] & self.keys_in_use.mT
        right = 0 if case.causal else case.window_right
        if right is not None:
            visible = visible & (offsets <= right)
        if case.window_left is not None:
            visible = visible & ((offsets >= -case.window_left) | (self._keys < case.sink_tokens))
        if problem.mask is not None:
            visible = visible & take_rows(problem.mask, rows)
        if problem.topk_indices is not None:
            chosen = indices_to_mask(problem.topk_indices[:, :, rows], case.max_k)
            visible = visible & chosen.repeat_interleave(case.group, 1)
        if problem.bias is not None:
            visible = visible & (take_rows(problem.bias, rows) != -torch.inf)
        return visible

    def keys_seen(self) -> Tensor:
        """How many each query sees, broadcastable to (batch, heads_q, queries, 1)."""
        blocks = (slice(start, start + 256) for start in range(0, self._problem.case.max_q, 256))
        return torch.cat([self.visible(rows).sum(3, keepdim=True) for rows in blocks], 2)

    def has_empty_rows(self) -> bool:
        return bool((self.queries_in_use & (self.keys_seen() == 0)).any())


def indices_to_mask(indices: Tensor, keys: int) -> Tensor:
    """bool (..., keys), True at `indices`. An index of -1 chooses nothing."""
    mask = torch.zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices.long() + 1, True)[..., 1:]
