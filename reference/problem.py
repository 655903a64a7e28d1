"""The tensors of a case, apart from how a kernel wants them laid out in memory."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.case import Case


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs as rounded, shaped (batch, heads, longest length, dim).

    Whatever lies past a sequence's own length is finite and has no effect.
    """

    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None = None  # None: forward only
    # For each FP8 operand: float32 (batch, heads_kv, pages), with pages 1 unless scaled per page.
    descales: dict[str, Tensor]
    mask: Tensor | None = None  # bool, True visible, broadcastable to (batch, heads_q, q, k)
    topk_indices: Tensor | None = None  # int32 (batch, heads_kv, q, topk), -1 for no key
    bias: Tensor | None = None  # broadcastable like the mask
    alibi_slopes: Tensor | None = None  # (heads_q,)
    sink_logits: Tensor | None = None  # (heads_q,)
    keep: Tensor | None = None  # bool (batch, heads_q, q, k): the weights that dropout keeps

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        """With that done to every tensor."""
        new: dict[str, Any] = {x: change(y) for x, y in vars(self).items() if isinstance(y, Tensor)}
        new["descales"] = {name: change(each) for name, each in self.descales.items()}
        return dataclasses.replace(self, **new)

    def real(self, operand: str) -> Tensor:
        """The numbers that `q`, `k` or `v` stands for, in float64."""
        stored: Tensor = getattr(self, operand)
        if operand not in self.descales:
            return stored.double()
        descale = per_token(self.descales[operand], stored, self.case.page_size)
        return stored.float().double() * descale.double()


def per_token(descale: Tensor, operand: Tensor, page_size: int) -> Tensor:
    """A descale of `Problem`, made broadcastable to its operand."""
    descale = descale.repeat_interleave(operand.shape[1] // descale.shape[1], 1)
    if descale.shape[2] > 1:
        descale = descale.repeat_interleave(page_size, 2)[:, :, : operand.shape[2]]
    return descale[..., None]


def in_use(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """bool (batch, 1, longest length, 1): the positions that belong to a sequence."""
    if len(set(lengths)) == 1:  # copying them to a GPU would wait for it
        return torch.ones((len(lengths), 1, lengths[0], 1), dtype=torch.bool, device=device)
    positions = torch.arange(max(lengths), device=device)
    return (positions < torch.tensor(lengths, device=device)[:, None])[:, None, :, None]
