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

    def _in_use(self, longest: int) -> Tensor:
        return torch.arange(longest, device=self.lengths.device) < self.lengths[:, None]

    def load(
        self, stored: Tensor, descale: Tensor | None, page_descale: Tensor | None = None
    ) -> Tensor:
        """Return the real values as dense float32, with zeros past the end of each sequence."""
        # FP8 has no indexing on every device, so it is moved as bytes.
        dense = stored.view(torch.uint8) if stored.element_size() == 1 else stored
        if self.pages is not None:
            dense = dense[self.pages, self.rows].transpose(1, 2)
        elif self.rows is not None:
            dense = dense[self.rows].transpose(1, 2)
        dense = (dense.view(stored.dtype) if stored.element_size() == 1 else dense).float()
        if descale is not None:
            dense = dense * _per_head(descale, dense.shape[1])[:, :, None, None]
        if page_descale is not None:
            dense = dense * page_descale[self.pages].transpose(1, 2)[..., None]
        return torch.where(self._in_use(dense.shape[2])[:, None, :, None], dense, 0)

    def store(self, dense: Tensor, total: int) -> Tensor:
        """Put rows back where the queries came from."""
        if self.rows is None:
            return dense
        in_use = self._in_use(dense.shape[2])
        packed = dense.new_zeros(total, dense.shape[1], dense.shape[3])
        return packed.index_put((self.rows[in_use],), dense.transpose(1, 2)[in_use])

    def store_lse(self, lse: Tensor, total: int) -> Tensor:
        stored = self.store(lse, total)[..., 0]
        return stored if self.rows is None else stored.T


def locate(
    stored: Tensor, cumulative: Tensor | None, starts: Tensor | None, lengths: Tensor | None
) -> Tokens:
    """Return where the tokens lie in dense, padded, packed or strided storage."""
    if cumulative is not None:
        starts, lengths = cumulative[:-1], cumulative.diff()
    if lengths is None:
        lengths = torch.full(stored.shape[:1], stored.shape[2], device=stored.device)
    if starts is None:
        return Tokens(lengths.long())
    rows = (starts[:, None] + _positions(lengths)).clamp_max(len(stored) - 1)
    return Tokens(lengths.long(), rows)


def locate_pages(block_table: Tensor, lengths: Tensor, page_size: int) -> Tokens:
    positions = _positions(lengths)
    # Table entries past a sequence's last page may hold anything.
    pages = torch.where(positions < lengths[:, None], block_table[:, positions // page_size], 0)
    return Tokens(lengths.long(), (positions % page_size).expand_as(pages), pages.long())


def from_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the block table and the lengths that a CSR page list stands for."""
    counts = indptr.diff()
    table = indices[(indptr[:-1, None] + _positions(counts)).clamp_max(len(indices) - 1)]
    return table, ((counts - 1) * pool.shape[1] + last_page_len).clamp_min(0)


def _positions(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max()), device=lengths.device)


def _per_head(descale: Tensor, heads: int) -> Tensor:
    descale = torch.atleast_2d(descale)
    return descale.repeat_interleave(heads // descale.shape[1], 1)
