"""The tensors of a case, apart from how a kernel wants them laid out in memory."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.tensors import BY_HEAD, BY_KEY, BY_QUERY, BY_SCORE, RESULTS, TensorSpec

_BY_INDEX = ("batch", "KV head", "row", "index")


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs as rounded, shaped (batch, heads, longest length, dim).

    Whatever lies past a sequence's own length is finite and has no effect.
    """

    case: Case
    q: Annotated[Tensor, TensorSpec(BY_QUERY)]
    k: Annotated[Tensor, TensorSpec(BY_KEY)]
    v: Annotated[Tensor, TensorSpec(BY_KEY)]
    dout: Annotated[Tensor | None, TensorSpec(BY_QUERY)] = None  # None: forward only
    dlse: Annotated[Tensor | None, TensorSpec(BY_QUERY[:3])] = None  # with a last axis of 1
    # For each FP8 operand: float32 (batch, heads_kv, pages), with pages 1 unless scaled per page.
    descales: dict[str, Tensor]
    mask: Annotated[Tensor | None, TensorSpec(BY_SCORE, spare=True)] = None  # True for visible
    # int32, with -1 for no key.
    topk_indices: Annotated[Tensor | None, TensorSpec(_BY_INDEX, spare=-1)] = None
    bias: Annotated[Tensor | None, TensorSpec(BY_SCORE)] = None
    alibi_slopes: Annotated[Tensor | None, TensorSpec(BY_HEAD)] = None
    sink_logits: Annotated[Tensor | None, TensorSpec(BY_HEAD)] = None
    keep: Annotated[Tensor | None, TensorSpec(BY_SCORE)] = None  # bool, True where dropout keeps

    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor that the problem is known to have."""
        tensor: Tensor = getattr(self, name)
        return tensor

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        """Return the problem with that change made to every tensor."""
        new: dict[str, Any] = {x: change(y) for x, y in vars(self).items() if isinstance(y, Tensor)}
        new["descales"] = {name: change(each) for name, each in self.descales.items()}
        return dataclasses.replace(self, **new)

    def real(self, operand: str) -> Tensor:
        """Return the numbers that `q`, `k` or `v` stands for, in float64."""
        stored = self[operand]
        if operand not in self.descales:
            return stored.double()
        descale = per_token(self.descales[operand], stored, self.case.page_size)
        return stored.float().double() * descale.double()


_HINTS = {name: getattr(x, "__metadata__", ()) for name, x in Problem.__annotations__.items()}
INPUTS: dict[str, TensorSpec] = {name: marks[0] for name, marks in _HINTS.items() if marks}
SPECS = INPUTS | RESULTS


def per_token(descale: Tensor, operand: Tensor, page_size: int) -> Tensor:
    """Return a descale of `Problem`, made broadcastable to its operand."""
    descale = descale.repeat_interleave(operand.shape[1] // descale.shape[1], 1)
    if descale.shape[2] > 1:
        descale = descale.repeat_interleave(page_size, 2)[:, :, : operand.shape[2]]
    return descale[..., None]


def in_use(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Mark the positions that belong to a sequence, as bools (batch, 1, longest length, 1)."""
    if len(set(lengths)) == 1:
        return torch.ones((len(lengths), 1, lengths[0], 1), dtype=torch.bool, device=device)
    positions = torch.arange(max(lengths), device=device)
    ends = torch.tensor(lengths).to(device, non_blocking=True)
    return (positions < ends[:, None])[:, None, :, None]
