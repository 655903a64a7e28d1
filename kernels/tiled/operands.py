"""One operand with its scales: reading it as float32, turning it, and appending to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.kernels.tiled import codes
from attncheck.kernels.tiled.storage import Tokens


@dataclass(frozen=True)
class Operand:
    stored: Tensor
    tokens: Tokens
    descale: Tensor | None
    page_descale: Tensor | None
    record: codes.Record | None
    scales: Tensor | None
    zero_points: Tensor | None

    @property
    def channels(self) -> int:
        is_packed = self.record is not None and self.record["format"] in ("int4", "e2m1")
        return self.stored.shape[-1] * (1 + is_packed)

    def holds(self, other: "Operand") -> bool:
        """Return whether the other is a view of this one's first channels."""
        ours, theirs = self.stored, other.stored
        return ours.data_ptr() == theirs.data_ptr() and ours.stride() == theirs.stride()

    def _factor(self) -> Tensor | None:
        """Return the descale of each token, broadcastable to (batch, heads, length, 1)."""
        factor, tokens = None, self.tokens
        if self.descale is not None:
            descale = torch.atleast_2d(self.descale)
            factor = descale.repeat_interleave(tokens.heads(self.stored) // descale.shape[1], 1)
            factor = factor[:, :, None, None]
        if self.page_descale is not None:
            by_page = self.page_descale[tokens.pages].transpose(1, 2)[..., None]
            factor = by_page if factor is None else factor * by_page
        return factor

    def _blocks(self, length: int) -> list[Tensor | None]:
        size, given = self.record and self.record["tokens"], (self.scales, self.zero_points)
        return [None if x is None else self.tokens.blocks(x, size or None, length) for x in given]

    def load(self) -> Tensor:
        """Return the real values as dense float32, with zeros past the end of each sequence."""
        dense = self.tokens.gather(self.stored)
        if self.record:
            dense = codes.decoded(self.record, dense, *self._blocks(dense.shape[2]))
        elif self.stored.element_size() == 1:
            dense = dense.view(self.stored.dtype)
        dense = dense.float() if (factor := self._factor()) is None else dense.float() * factor
        return torch.where(self.tokens.in_use(dense.shape[2])[:, None, :, None], dense, 0)

    def append(self, new: Tensor, slots: Tensor, is_written: Tensor) -> None:
        """Store real values (batch, heads, n, dim) as the tokens `slots`, which is (batch, n)."""
        length = int(self.tokens.lengths.max())
        at = slots.clamp(0, length - 1)[:, None, :, None]

        def of_new(by_token: Tensor) -> Tensor:
            return by_token if by_token.shape[2] == 1 else by_token.take_along_dim(at, 2)

        new = new if (factor := self._factor()) is None else new / of_new(factor)
        if self.record:
            scales, zeros = (None if x is None else of_new(x) for x in self._blocks(length))
            raw = self.tokens.gather(self.stored).take_along_dim(at, 2)
            new = codes.encoded(self.record, new, raw, scales, zeros)
        elif self.stored.element_size() == 1:
            new = codes.to_fp8(new, self.stored.dtype).view(torch.uint8)
        self.tokens.scatter(self.stored, new, slots, is_written)


@dataclass(frozen=True)
class Rotary:
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    dtype: torch.dtype  # to which a turned row is rounded

    def turn(self, dense: Tensor, first: Tensor) -> Tensor:
        """Turn each sequence's rows, of which the first stands at its `first`."""
        if self.cos is None or self.sin is None:
            return dense
        at = first[:, None] + torch.arange(dense.shape[2], device=dense.device)
        at, width = at.clamp(0, len(self.cos) - 1), 2 * self.cos.shape[1]
        cos, sin = (table[at].float()[:, None] for table in (self.cos, self.sin))
        axis, shape = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        x, y = dense[..., :width].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
        turned = turned.to(self.dtype).float()
        return torch.cat([turned, dense[..., width:]], -1)
