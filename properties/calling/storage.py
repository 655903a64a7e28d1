"""Where tokens are stored: in dense, padded, packed, strided or paged form."""

import itertools

import torch
from torch import Tensor

from attncheck.properties.calling.layouts import junk_like, lay_out, nan_byte
from attncheck.reference.case import Case
from attncheck.reference.noise import Noise
from attncheck.reference.problem import in_use

SPARE_PAGES = 2  # pages of the pool that no sequence uses


class Storage:
    """The query side or the key side of a case, as one kernel wants it.

    `put` takes a tensor from the reference's (batch, heads, longest length, dim) to the kernel's
    form, and `take` brings one back. If it is `poisoned`, what belongs to no token is NaN.
    """

    _slots: Tensor  # (batch, longest length): each token's row, in flat or paged storage

    def __init__(
        self, case: Case, side: str, kernel_layout: str, device: torch.device, poisoned: bool
    ) -> None:
        self._case, self._noise, self._poisoned = case, Noise(case.seed, device), poisoned
        self.lengths = case.lengths_q if side == "q" else case.own_lengths_k
        self._is_shared_out = side == "k" and case.cp_world_size > 1
        self.paged = side == "k" and case.paging != "none"
        self.flat = not self.paged and case.varlen in ("packed", "strided")
        heads_first = case.page_layout == "hnd" if self.paged else kernel_layout == "bhsd"
        self.head_axis, self.token_axis = (1, 2) if heads_first else (2, 1)
        if self.paged:
            self._draw_pages()
        elif self.flat:
            self.head_axis, self.token_axis = 1, 0
            self._draw_starts(side)
        if self.paged or self.flat:
            self._in_use = in_use(self.lengths, device)[:, 0, :, 0]
            self._slots = self._slots * self._in_use

    def _draw_starts(self, side: str) -> None:
        most = 5 if self._case.varlen == "strided" else 0
        gaps = [self._noise.pick(f"{side} gap {n}", most + 1) for n in range(len(self.lengths))]
        spans = (length + gap for length, gap in zip(self.lengths, gaps, strict=True))
        *starts, self._slot_count = itertools.accumulate(spans, initial=0)
        self.starts = self.int32([*starts, self._slot_count])
        self._slots = self.starts[:-1, None] + self._noise.positions(max(self.lengths))

    def _draw_pages(self) -> None:
        size = self._case.page_size
        counts = [-(-length // size) for length in self.lengths]
        self.page_count = sum(counts) + SPARE_PAGES
        order = self._noise.permutation("pages", self.page_count).int()
        self.page_indices = order[:-SPARE_PAGES].clone()
        self.page_indptr = self.int32(list(itertools.accumulate(counts, initial=0)))
        self.last_page_len = self.int32([(length - 1) % size + 1 for length in self.lengths])
        self._pages_in_use = in_use(tuple(counts), self._noise.device)[:, 0, :, 0]
        # Entries past a sequence's last page name a spare page.
        self.spare_page = order[-1]
        self.block_table = self.spare_page.repeat(len(counts), max(counts))
        self.block_table.masked_scatter_(self._pages_in_use, self.page_indices)
        positions = self._noise.positions(max(self.lengths))
        self._slots = self.block_table[:, positions // size].long() * size + positions % size
        self._slot_count = self.page_count * size

    def int32(self, numbers: list[int] | tuple[int, ...]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32).to(self._noise.device, non_blocking=True)

    def shape(self, heads: int, dim: int) -> tuple[int, ...]:
        if self.flat:
            return (self._slot_count, heads, dim)
        outer, tokens = len(self.lengths), max(self.lengths)
        if self.paged:
            outer, tokens = self.page_count, self._case.page_size
        return (outer, heads, tokens, dim) if self.head_axis == 1 else (outer, tokens, heads, dim)

    def positions(self) -> Tensor:
        """Return the place of each of its tokens in the whole sequence, which ranks may share."""
        own, case = self._noise.positions(max(self.lengths)), self._case
        if not self._is_shared_out:
            return own
        run = case.cp_interleave
        return (own // run * case.cp_world_size + case.cp_rank) * run + own % run

    def own(self, dense: Tensor) -> Tensor:
        """Return the tokens that this rank holds."""
        return dense[:, :, self.positions()] if self._is_shared_out else dense

    def among_all(self, own: Tensor) -> Tensor:
        """Return this rank's tokens in their places, with zeros for the others."""
        if not self._is_shared_out:
            return own
        whole = own.new_zeros((*own.shape[:2], self._case.max_k, own.shape[3]))
        whole[:, :, self.positions()] = own.where(in_use(self.lengths, own.device), 0)
        return whole

    def put(self, dense: Tensor, layout: str, *, zero_gaps: bool = False) -> Tensor:
        dtype = dense.dtype
        values = self.own(dense.view(torch.uint8) if dtype.itemsize == 1 else dense)
        nan = nan_byte(dtype) if dtype.itemsize == 1 else torch.nan
        filler = 0 if zero_gaps else nan if self._poisoned else None
        if self.paged or self.flat:
            slots = junk_like(values, (self._slot_count + 1, values.shape[1], values.shape[3]))
            if filler is not None:
                slots.fill_(filler)
            # The padding goes to one more slot, since picking out the tokens would wait for a GPU.
            slots[self._slots.where(self._in_use, self._slot_count)] = values.transpose(1, 2)
            values = slots = slots[:-1]
            if self.paged:
                values = slots.unflatten(0, (self.page_count, -1)).movedim(2, self.head_axis)
        else:
            if self._poisoned and filler is not None:
                values = values.masked_fill(~in_use(self.lengths, values.device), filler)
            values = values.movedim(1, self.head_axis)
        laid = lay_out(values, layout, head_axis=self.head_axis, token_axis=self.token_axis)
        return laid.view(dtype) if dtype.itemsize == 1 else laid

    def take(self, stored: Tensor) -> Tensor:
        if stored.element_size() == 1 and stored.dtype != torch.uint8:
            return self.take(stored.view(torch.uint8)).view(stored.dtype)
        if self.paged:
            stored = stored.movedim(self.head_axis, 2).flatten(0, 1)
        if self.paged or self.flat:
            return self.among_all(stored[self._slots].transpose(1, 2))
        return self.among_all(stored.movedim(self.head_axis, 1))

    def holds_scales(self, tokens: int | None) -> bool:
        """Return whether scales for blocks of so many tokens are stored as the tokens are."""
        return tokens is not None if self.paged else self.flat and tokens == 1

    def put_scales(self, scales: Tensor, tokens: int | None) -> Tensor:
        """Keep one row for each block. Unless it `holds_scales`, they stay (batch, heads, ...)."""
        if self.holds_scales(tokens):
            stored = self.put(scales, "contiguous").movedim(self.token_axis, 0)
            return stored[::tokens].movedim(0, self.token_axis).contiguous()
        scales = self.own(scales)
        if self._poisoned:
            scales = scales.masked_fill(~in_use(self.lengths, scales.device), torch.nan)
        return scales[:, :, :: tokens or scales.shape[2]].clone(
            memory_format=torch.contiguous_format
        )

    def put_page_descale(self, descale: Tensor) -> Tensor:
        """Rearrange (batch, heads_kv, pages of a sequence) as (pages of the pool, heads_kv)."""
        pool = junk_like(descale, (self.page_count, descale.shape[1]))
        if self._poisoned:
            pool.fill_(torch.nan)
        pool[self.page_indices.long()] = descale.mT[self._pages_in_use]
        return pool
