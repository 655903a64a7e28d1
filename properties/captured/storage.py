"""Where the tokens of a user's tensors lie: dense, padded, packed or paged."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attncheck.properties.captured.values import shape_error, whole_numbers
from attncheck.reference.errors import InputError, brief
from attncheck.reference.problem import in_use


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The queries, or the keys."""

    #: The order of the stored axes: bhsd, bshd, thd when packed, or pshd for a pool of pages.
    axes: str
    lengths: tuple[int, ...]
    room: int  # the positions that each sequence has room for, which a mask may cover too
    starts: tuple[int, ...] = ()
    block_table: Tensor | None = None
    page_size: int = 1

    def heads(self, stored: Tensor) -> int:
        return stored.shape[self.axes.index("h")]

    def take(self, stored: Tensor) -> Tensor:
        """Return a new tensor (batch, heads, longest length, dim), with zeros past each length."""
        if stored.element_size() == 1 and stored.is_floating_point():  # FP8 lacks these operators
            return self.take(stored.view(torch.uint8)).view(stored.dtype)
        if self.axes == "bhsd":
            taken = stored[:, :, : max(self.lengths)]
        elif self.axes == "bshd":
            taken = stored[:, : max(self.lengths)].transpose(1, 2)
        else:
            places = self._places().to(stored.device)
            pages, slots = places // self.page_size, places % self.page_size
            taken = (stored[places] if self.axes == "thd" else stored[pages, slots]).transpose(1, 2)
        return torch.where(in_use(self.lengths, stored.device), taken, 0).contiguous()

    def take_some(self, stored: Tensor, sequences: slice, heads: slice) -> Tensor:
        """Return what `take` does for some of the sequences and heads, and read no others."""
        table = None if self.block_table is None else self.block_table[sequences]
        lengths, starts = self.lengths[sequences], self.starts[sequences]
        by_axis = {"b": sequences, "h": heads}
        stored = stored[tuple(by_axis.get(axis, slice(None)) for axis in self.axes)]
        return replace(self, lengths=lengths, starts=starts, block_table=table).take(stored)

    def shares_tokens(self) -> bool:
        """Return whether two sequences have a page in common, as with a cached prefix."""
        if self.block_table is None:
            return False
        places = self._places()[self._used()]
        return len(places.unique()) < len(places)

    def _used(self) -> Tensor:
        return in_use(self.lengths, torch.device("cpu"))[:, 0, :, 0]

    def _places(self) -> Tensor:
        """Return (batch, longest length): each token's row in the packed tensor or pool, or 0."""
        positions = torch.arange(max(self.lengths))
        if self.block_table is None:
            places = torch.tensor(self.starts)[:, None] + positions
        else:
            pages = self.block_table[:, positions // self.page_size]
            places = pages * self.page_size + positions % self.page_size
        return places * self._used()


def locate(side: str, tensors: Mapping[str, Tensor], layout: str) -> Tokens:
    """Return where the tokens of the side `q` or `k` lie."""
    cumulative, each = f"cu_seqlens_{side}", f"seqlens_{side}"
    paged = side == "k" and "block_table" in tensors
    if cumulative in tensors and (paged or each in tensors):
        other = "block_table" if paged else each
        raise InputError(f"{cumulative} and {other} are two forms of storage; give one")
    if cumulative in tensors:
        return _packed(side, tensors)
    if paged:
        return _paged(tensors)
    stored = tensors[side]
    if stored.ndim != 4:
        packed = f"(tokens, heads, dim) with {cumulative}"
        raise shape_error(side, stored, f"expected 4 axes in the order {layout}, or {packed}")
    batch, room = len(stored), stored.shape[layout.index("s")]
    lengths = _lengths(each, tensors[each], batch, room) if each in tensors else (room,) * batch
    return Tokens(axes=layout, lengths=lengths, room=room)


def _packed(side: str, tensors: Mapping[str, Tensor]) -> Tokens:
    name, stored = f"cu_seqlens_{side}", tensors[side]
    if stored.ndim != 3:
        raise shape_error(side, stored, f"expected (tokens, heads, dim) with {name}")
    bounds = whole_numbers(name, tensors[name], 1).tolist()
    if len(bounds) < 2 or bounds[0] != 0:
        raise InputError(f"{name} is {brief(bounds)}, expected 0 and then each sequence's end")
    lengths = tuple(end - start for start, end in itertools.pairwise(bounds))
    if min(lengths) < 0:
        at = lengths.index(min(lengths))
        fall = f"from {bounds[at]} to {bounds[at + 1]} at index {at + 1}"
        raise InputError(f"{name} falls {fall}; it is the running sum of the lengths")
    if bounds[-1] > len(stored):
        raise InputError(f"{name} ends at {bounds[-1]}, but {side} has {len(stored)} tokens")
    return Tokens(axes="thd", lengths=lengths, room=max(lengths), starts=tuple(bounds[:-1]))


def _paged(tensors: Mapping[str, Tensor]) -> Tokens:
    pool = tensors["k"]
    if pool.ndim != 4:
        raise shape_error("k", pool, "expected (pages, page, heads, dim) with block_table")
    if "seqlens_k" not in tensors:
        raise InputError("block_table needs seqlens_k, the number of keys in each sequence")
    table = whole_numbers("block_table", tensors["block_table"], 2)
    pages, page_size = pool.shape[:2]
    room = table.shape[1] * page_size
    lengths = _lengths("seqlens_k", tensors["seqlens_k"], len(table), room)
    used = torch.arange(0, room, page_size) < torch.tensor(lengths)[:, None]
    if (outside := used & ((table < 0) | (table >= pages))).any():
        row, column = outside.nonzero()[0].tolist()
        page = int(table[row, column])
        raise InputError(f"block_table[{row}, {column}] is {page}, but k has {pages} pages")
    return Tokens(axes="pshd", lengths=lengths, room=room, block_table=table, page_size=page_size)


def _lengths(name: str, given: Tensor, batch: int, room: int) -> tuple[int, ...]:
    lengths: list[int] = whole_numbers(name, given, 1).tolist()
    if len(lengths) != batch:
        raise InputError(f"{name} is {brief(lengths)}, expected one length for each of {batch}")
    for index, length in enumerate(lengths):
        if not 0 <= length <= room:
            raise InputError(f"{name}[{index}] is {length}, but there is room for 0 to {room}")
    return tuple(lengths)
