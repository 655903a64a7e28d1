"""Addressing: from dense, varlen or paged storage to float32 (batch, heads, length, dim)."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """Where the tokens of each sequence lie."""

    lengths: Tensor  # (batch,)
    rows: Tensor | None = None  # (batch, longest): the row of each token; None in dense storage
    pages: Tensor | None = None  # (batch, longest): its page, within which `rows` then counts
    heads_first: bool = False  # in a page

    def in_use(self, longest: int) -> Tensor:
        return torch.arange(longest, device=self.lengths.device) < self.lengths[:, None]

    def heads(self, stored: Tensor) -> int:
        return stored.shape[1 if self.pages is None or self.heads_first else 2]

    def _indexable(self, stored: Tensor) -> Tensor:
        """Return a view with a page's tokens first, and FP8 as bytes, which any device indexes."""
        stored = stored.view(torch.uint8) if stored.element_size() == 1 else stored
        return stored.transpose(1, 2) if self.heads_first else stored

    def gather(self, stored: Tensor) -> Tensor:
        """Return the tokens as (batch, heads, longest, dim)."""
        stored = self._indexable(stored)
        if self.pages is not None:
            return stored[self.pages, self.rows].transpose(1, 2)
        return stored if self.rows is None else stored[self.rows].transpose(1, 2)

    def scatter(self, stored: Tensor, dense: Tensor, slots: Tensor, is_written: Tensor) -> None:
        """Write rows of `dense` in place, as those tokens of their sequences."""
        sequence, row = is_written.nonzero().unbind(1)
        stored, token = self._indexable(stored), slots[sequence, row]
        values = dense[sequence, :, row].to(stored.dtype)
        if self.rows is None:
            stored[sequence, :, token] = values
        elif self.pages is None:
            stored[self.rows[sequence, token]] = values
        else:
            stored[self.pages[sequence, token], self.rows[sequence, token]] = values

    def blocks(self, scales: Tensor, size: int | None, longest: int) -> Tensor:
        """Return each token's scales, where `size` tokens share them, or all do."""
        if size is None:
            return scales
        if self.pages is not None and self.rows is not None:
            return self._indexable(scales)[self.pages, self.rows // size].transpose(1, 2)
        if self.rows is not None and size == 1:
            return self.gather(scales)
        blocks = torch.arange(longest, device=scales.device) // size
        return scales[:, :, blocks.clamp_max(scales.shape[2] - 1)]

    def store(self, dense: Tensor, total: int) -> Tensor:
        """Put rows back where the queries came from."""
        if self.rows is None:
            return dense
        in_use = self.in_use(dense.shape[2])
        packed = dense.new_zeros(total, dense.shape[1], dense.shape[3])
        return packed.index_put((self.rows[in_use],), dense.transpose(1, 2)[in_use])

    def like(self, stored: Tensor, dense: Tensor) -> Tensor:
        """Return the rows in the form of `stored`, with zeros where it has no token."""
        found, in_use = dense.new_zeros(stored.shape), self.in_use(dense.shape[2])
        self.scatter(found, dense, in_use.cumsum(1) - 1, in_use)
        return found

    def store_lse(self, lse: Tensor, total: int) -> Tensor:
        stored = self.store(lse, total)[..., 0]
        return stored if self.rows is None else stored.T


def locate(
    stored: Tensor, cumulative: Tensor | None, starts: Tensor | None, lengths: Tensor | None
) -> Tokens:
    """Return where the tokens lie in dense, padded, packed or strided storage."""
    if cumulative is not None:
        starts, lengths = cumulative[:-1], cumulative.diff()
        if lengths.min() < 0 or cumulative[-1] > len(stored):
            raise ValueError(f"cumulative lengths must rise, to at most {len(stored)} tokens")
    if lengths is None:
        lengths = torch.full(stored.shape[:1], stored.shape[2], device=stored.device)
    if starts is None:
        return Tokens(lengths.long())
    rows = (starts[:, None] + _positions(lengths)).clamp_max(len(stored) - 1)
    return Tokens(lengths.long(), rows)


def locate_pages(
    block_table: Tensor, lengths: Tensor, page_size: int, layout: str = "nhd"
) -> Tokens:
    positions = _positions(lengths)
    if block_table.dim() != 2 or len(positions) > block_table.shape[1] * page_size:
        raise ValueError("block_table needs a row for each sequence, with all of its pages")
    # Table entries past a sequence's last page may hold anything.
    pages = torch.where(positions < lengths[:, None], block_table[:, positions // page_size], 0)
    rows = (positions % page_size).expand_as(pages)
    return Tokens(lengths.long(), rows, pages.long(), layout == "hnd")


def from_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """Return the block table and the lengths that a CSR page list stands for."""
    counts = indptr.diff()
    if indptr[-1] > len(indices):
        raise ValueError("kv_indptr reaches past the end of kv_indices")
    table = indices[(indptr[:-1, None] + _positions(counts)).clamp_max(len(indices) - 1)]
    return table, ((counts - 1) * page_size + last_page_len).clamp_min(0)


def new_slots(
    queries: Tokens, prefix: Tensor, longest: int, ranks: tuple[int, int, int]
) -> tuple[Tensor, Tensor]:
    """Return which of this rank's keys each new token becomes, and whether it becomes one."""
    (count, rank, run), places = (
        ranks,
        prefix[:, None] + torch.arange(longest, device=prefix.device),
    )
    is_written = queries.in_use(longest) & (places >= 0) & (places // run % count == rank)
    return places // (run * count) * run + places % run, is_written


def _positions(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max()), device=lengths.device)
