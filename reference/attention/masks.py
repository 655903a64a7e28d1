"""Which keys a query sees. This is the one specification of masking."""

from functools import reduce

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
        first = self._band.shifts[0] * (len({*self._band.shifts}) == 1)
        diagonal = torch.arange(first, first + case.max_q, device=device).view(1, 1, -1, 1)
        if len({*self._band.shifts}) > 1:
            shifts = torch.tensor(self._band.shifts).view(-1, 1, 1, 1)
            diagonal = diagonal + shifts.to(device, non_blocking=True)
        self._diagonal = diagonal
        self._is_ragged = case.ragged_q or isinstance(case.seq_k, tuple)

    def offsets(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """Return how far each key lies to the right of each row's diagonal."""
        return self._keys[keys] - self._diagonal[:, :, rows]

    def visible(self, rows: Positions, keys: Positions = EVERY) -> Tensor:
        """Mark the keys that each row sees, broadcastable to (batch, heads_q, rows, keys)."""
        band, key, diagonal = self._band, self._keys[keys], self._diagonal[:, :, rows]
        shown = [each.visible(self._problem, Block(rows, keys)) for each in self.features]
        if self._is_ragged:
            shown += [self.queries_in_use[:, :, rows], self.keys_in_use[:, :, keys].mT]
        within = [key <= diagonal + band.right] if band.right is not None else []
        if band.left is not None:
            near = key >= diagonal - band.left
            within.append(near | (key < band.sinks) if band.sinks else near)
        for each in self.features if band.has_exceptions else ():
            if (revealed := each.revealed(self._problem, Block(rows, keys))) is not None:
                within = [rule | revealed for rule in within]
        shown += within
        rules = [each for each in shown if each is not None] or [self.keys_in_use[:1, :, :1]]
        return reduce(torch.logical_and, rules).expand(-1, -1, diagonal.shape[2], len(key))

    def reason(
        self, batch: int, head: int, row: int, key: int, *, revealing: bool
    ) -> tuple[str, str] | None:
        """Return the words of the first feature that hides this key, or that reveals it."""
        case, cell = self._problem.case, Block(slice(row, row + 1), slice(key, key + 1))
        for feature in (each for each in self.features if each.reason):
            said = (feature.revealed if revealing else feature.visible)(self._problem, cell)
            if (
                said is not None
                and said.expand(case.batch, case.heads_q, 1, 1)[batch, head] == revealing
            ):
                return feature.reason
        return None

    def keys_seen(self) -> Tensor:
        """Count the keys that each query sees, broadcastable to (batch, heads_q, queries, 1)."""
        case = self._problem.case
        parts = blocks(case, range(case.max_q), self._keys.device, block_rows=256)
        return torch.cat([counted(self.visible(*part), 3) for part in parts], 2)

    def has_empty_rows(self) -> bool:
        return bool((self.queries_in_use & (self.keys_seen() == 0)).any())


def counted(visible: Tensor, axis: int) -> Tensor:
    """Count what is visible along an axis, which is kept. A broadcast axis is counted once."""
    once = visible[tuple(slice(None if stride else 1) for stride in visible.stride())]
    counts = once.view(torch.uint8).sum(axis, keepdim=True, dtype=torch.int32).double()
    if once.shape[axis] != visible.shape[axis]:
        counts *= visible.shape[axis]
    return counts.expand(*visible.shape[:axis], 1, *visible.shape[axis + 1 :])
