"""Finding equal rows in the inputs. Their rounding errors are equal too, and so add linearly."""

from functools import cached_property

import torch
from torch import Tensor

from attncheck.reference.attention.values import Attention


class DuplicateRows:
    """Counts of equal rows: (batch, heads_q, 1, keys), or for queries (batch, heads_q, rows, 1)."""

    def __init__(self, attention: Attention) -> None:
        self._attention, self._case = attention, attention.case

    def _of_keys(self, rows: Tensor) -> Tensor:
        return count_copies(rows).repeat_interleave(self._case.group, 1)[:, :, None]

    @property
    def _dout(self) -> Tensor:
        assert self._attention.dout is not None
        return self._attention.dout

    @cached_property
    def keys(self) -> Tensor:
        """How many keys have the same K and V."""
        return self._of_keys(torch.cat([self._attention.k, self._attention.v], -1))

    @cached_property
    def k(self) -> Tensor:
        return self._of_keys(self._attention.k)

    @cached_property
    def queries(self) -> Tensor:
        """How many queries have the same Q and dO."""
        rows = torch.cat([self._attention.q, self._dout], -1)
        return count_copies(rows.flatten(0, 2)).view(*rows.shape[:3], 1)

    @cached_property
    def dout(self) -> Tensor:
        """How many queries of a group have the same dO. In dV, these round alike."""
        case = self._case
        by_group = self._dout.reshape(case.batch, case.heads_kv, -1, case.value_dim)
        return count_copies(by_group).view(case.batch, case.heads_q, -1, 1)

    @cached_property
    def agreement(self) -> Tensor:
        """How far a head's rows of dO agree: 1 for equal rows, 1/sqrt(rows) for random ones.

        Near-equal rows of out round alike, and that far the error reaches their deltas with one
        sign.
        """
        common: Tensor = self._dout.sum(2, keepdim=True).norm(dim=-1, keepdim=True)
        apart: Tensor = self._dout.norm(dim=-1, keepdim=True).sum(2, True)
        return common / apart.clamp_min(1e-300)

    @cached_property
    def key_likeness(self) -> Tensor:
        return likeness(self._attention.k).repeat_interleave(self._case.group, 1).mT

    @cached_property
    def longest_key(self) -> Tensor:
        """The largest squared length of a row of K."""
        return self._attention.k.square().sum(-1).amax()


def likeness(rows: Tensor) -> Tensor:
    """Return the chance that two elements of a row have one significand, and so round alike."""
    copies = count_copies(torch.frexp(rows.abs()).mantissa[..., None])
    return copies.mean(-1, keepdim=True) / rows.shape[-1]


def group_copies(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row of (..., n, dim), a number that equal rows share, and how many do."""
    probe = torch.arange(1, rows.shape[-1] + 1, dtype=rows.dtype, device=rows.device).sin()
    # float32 hides the last bits, in which two sums of the same numbers may differ.
    prints = (rows * probe).sum(-1).float().contiguous()
    ordered = prints.sort(-1).values
    after, first = (torch.searchsorted(ordered, prints, right=side) for side in (True, False))
    return first, (after - first).to(rows.dtype)


def count_copies(rows: Tensor) -> Tensor:
    return group_copies(rows)[1]
