"""Which keys a query sees. This is the one specification of masking."""

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import EVERY, Block, Positions, blocks
from attncheck.reference.band import Band
from attncheck.reference.features import features_in
from attncheck.reference.problem import Problem, in_use


class Visibility:
    """The mask of a problem, worked out for a few rows at a time."""

    def __init__(self, problem: Problem) -> None:
        case, device = problem.case, problem.q.device
        self._problem, self._band, self.features = problem, Band.of(case), features_in(problem)
        self.queries_in_use = in_use(case.lengths_q, device)
        self.keys_in_use = in_use(case.lengths_k, device)
        self._keys = torch.arange(case.max_k, device=device)
        diagonal = torch.arange(case.max_q, device=device)[None, None, :, None]
        if any(self._band.shifts):  # copying them to a GPU would wait for it
            diagonal = diagonal + self.keys_in_use.sum(2, True) - self.queries_in_use.sum(2, True)
        self._diagonal = diagonal

    def offsets(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """Return how far each key lies to the right of each row's diagonal."""
        return self._keys[keys] - self._diagonal[:, :, rows]

    def visible(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """Mark the keys that each row sees, broadcastable to (batch, heads_q, rows, keys)."""
        band, offsets = self._band, self.offsets(rows, keys)
        visible = self.queries_in_use[:, :, rows] & self.keys_in_use[:, :, keys].mT
        if band.right is not None:
            visible = visible & (offsets <= band.right)
        if band.left is not None:
            visible = visible & ((offsets >= -band.left) | (self._keys[keys] < band.sinks))
        for feature in self.features:
            if (shown := feature.visible(self._problem, Block(rows, keys))) is not None:
                visible = visible & shown
        return visible

    def keys_seen(self) -> Tensor:
        """Count the keys that each query sees, broadcastable to (batch, heads_q, queries, 1)."""
        case = self._problem.case
        parts = blocks(case, range(case.max_q), self._keys.device, block_rows=256)
        return torch.cat([self.visible(*part).sum(3, keepdim=True) for part in parts], 2)

    def has_empty_rows(self) -> bool:
        return bool((self.queries_in_use & (self.keys_seen() == 0)).any())
