"""The tensors of a case, apart from how a kernel wants them laid out in memory."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attncheck.reference import rotation, tensors
from attncheck.reference.band import Band
from attncheck.reference.case import Case
from attncheck.reference.formats import FORMATS
from attncheck.reference.quantisation import codes
from attncheck.reference.tensors import BY_HEAD, BY_KEY, BY_QUERY, BY_SCORE, RESULTS, TensorSpec

_BY_INDEX = ("batch", "KV head", "row", "index")
_OF_QUERIES, _OF_KEYS = TensorSpec(tensors.QUERY_BLOCKS), TensorSpec(tensors.KEY_BLOCKS)
_TABLE = TensorSpec(("one", "one", "position", "pair"))


class Functions(NamedTuple):
    """What a kernel has built in, with FlexAttention's signatures."""

    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs as rounded, shaped (batch, heads, longest length, dim).

    Whatever lies past a sequence's own length is finite and has no effect. Q, K and V are as
    the products take them: a quantised one as float32 numbers, and after any append and turning.
    What the kernel gets is worked back from them, and `real` follows from that exactly.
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
    bidirectional_ranges: Annotated[Tensor | None, TensorSpec(("batch", "one", "range", "end"))] = (
        None
    )
    tree_mask: Annotated[Tensor | None, TensorSpec(("batch", "one", "draft", "draft"), spare=1)] = (
        None
    )
    block_mask: Annotated[
        Tensor | None, TensorSpec(("batch", "head", "row block", "key block"), spare=1)
    ] = None
    # For each token, though a block of them may share one.
    q_scales: Annotated[Tensor | None, _OF_QUERIES] = None
    k_scales: Annotated[Tensor | None, _OF_KEYS] = None
    v_scales: Annotated[Tensor | None, _OF_KEYS] = None
    q_zero_points: Annotated[Tensor | None, _OF_QUERIES] = None
    k_zero_points: Annotated[Tensor | None, _OF_KEYS] = None
    v_zero_points: Annotated[Tensor | None, _OF_KEYS] = None
    rotary_cos: Annotated[Tensor | None, _TABLE] = None
    rotary_sin: Annotated[Tensor | None, _TABLE] = None
    out_descale: Annotated[Tensor | None, TensorSpec(("one", "one"))] = None
    functions: Functions = dataclasses.field(default_factory=Functions)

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
        case = self.case
        if operand == "v" and case.shared_kv and (case.append or "v" in case.records):
            return self.real("k")[..., : case.value_dim]
        if operand == "q" and case.rotary != "none":
            return self.turned("q", self.unturned("q"))
        values = self.stored(operand)
        if operand != "q" and case.append:
            new, (keys, is_written) = self.turned(operand, self.unturned(operand)), self.new_keys()
            sequence, token = is_written.nonzero().unbind(1)
            values = values.clone(memory_format=torch.contiguous_format)
            values[sequence, :, keys[sequence, token]] = new[sequence, :, token]
        return values

    def stored(self, operand: str) -> Tensor:
        """Return what the operand holds, with its scales and descales applied, in float64."""
        values = self[operand]
        if record := self.case.records.get(operand):
            values = codes.as_stored(record, values.double(), *self.blocks_of(operand))
        elif operand in self.descales:
            values = values.float()
        return self.descaled(operand, values.double())

    def descaled(self, operand: str, values: Tensor) -> Tensor:
        if operand not in self.descales:
            return values
        return values * per_token(self.descales[operand], values, self.case.page_size).double()

    def blocks_of(self, operand: str) -> tuple[Tensor, Tensor | None]:
        """Return the scales of a quantised operand, and its zero points if it has any."""
        return self[f"{operand}_scales"], getattr(self, f"{operand}_zero_points")

    def new_keys(self) -> tuple[Tensor, Tensor]:
        """Return the key that each new token becomes and whether it is written, as (batch, Sq)."""
        case, device = self.case, self.q.device
        queries, ends = (
            torch.tensor(x).to(device)[:, None] for x in (case.lengths_q, case.lengths_k)
        )
        keys = ends - queries + torch.arange(case.max_q, device=device)
        return keys.clamp(0, case.max_k - 1), (keys >= 0) & (keys < ends)

    def unturned(self, operand: str) -> Tensor:
        """Return Q before it is turned, or the new tokens of K or V, as the kernel gets them."""
        values = self.stored(operand)
        if operand != "q":
            values = values.take_along_dim(self.new_keys()[0][:, None, :, None], 2)
        return FORMATS[self.case.dtype].rounded(self.turned(operand, values, back=True))

    def turned(self, operand: str, rows: Tensor, *, back: bool = False) -> Tensor:
        """Return Q or the new tokens in float64, each turned at its position if there is one."""
        if operand == "v" or self.case.rotary == "none":
            return rows.double()
        cos, sin = self.angles(operand)
        return rotation.turned(self.case.rotary, rows, cos, -sin if back else sin)

    def angles(self, operand: str) -> tuple[Tensor, Tensor]:
        """Return cos and sin for each query or new key, as float64 (batch, 1, Sq, pairs)."""
        positions = diagonals(self.case, self.q.device) if operand == "q" else self.new_keys()[0]
        cos, sin = (self[x][0, 0, positions.clamp_min(0)] for x in ("rotary_cos", "rotary_sin"))
        return cos.double()[:, None], sin.double()[:, None]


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


def diagonals(case: Case, device: torch.device) -> Tensor:
    """Return the key at which each query stands, as (batch, longest length)."""
    shifts = torch.tensor(Band.of(case).shifts).to(device, non_blocking=True)
    return shifts[:, None] + torch.arange(case.max_q, device=device)
