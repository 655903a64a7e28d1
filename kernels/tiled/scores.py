"""One tile of scores, as both passes need it: masks, cap, bias and dropout."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that the passes need besides the differentiable tensors."""

    weights_dtype: torch.dtype
    out_dtype: torch.dtype
    lengths_q: Tensor
    lengths_k: Tensor
    scale: float
    bottom_right: bool
    left: int | None
    right: int | None
    sink_tokens: int
    softcap: float | None
    mask: Tensor | None
    topk_indices: Tensor | None
    alibi_slopes: Tensor | None
    dropout_p: float
    seed: int
    num_splits: int


@dataclass(frozen=True)
class Tile:
    scores: Tensor  # (batch, heads_q, rows, keys), -inf where hidden
    slope: Tensor | float  # d score / d (q.k)
    dropout: Tensor | float  # keep / (1 - p)


def spans(start: int, stop: int, length: int) -> Iterator[slice]:
    """Yield the tiles of an axis. They grow with its length, up to a limit, to keep loops short."""
    size = min(max(64, length // 256 * 64), 1024)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def cut(matrix: Tensor, rows: slice, keys: slice) -> Tensor:
    """Return a view of one tile of a mask or bias, which may be broadcast along either axis."""
    matrix, everything = torch.atleast_2d(matrix), slice(None)
    along_rows, along_keys = (size > 1 for size in matrix.shape[-2:])
    return matrix[..., rows if along_rows else everything, keys if along_keys else everything]


def by_group(rowed: Tensor, heads_kv: int) -> Tensor:
    """Reshape (batch, heads_q, rows, n) so that the rows of a KV head's query heads are stacked."""
    return rowed.reshape(len(rowed), heads_kv, -1, rowed.shape[3])


def times(rowed: Tensor, keyed: Tensor) -> Tensor:
    """Return `rowed @ keyed`, pairing each query head with its KV head."""
    return (by_group(rowed, keyed.shape[1]) @ keyed).view(*rowed.shape[:3], -1)


class Scores:
    def __init__(self, q: Tensor, k: Tensor, bias: Tensor | None, options: Options) -> None:
        self._q, self._k, self._bias, self._options = q, k, bias, options
        self._ends_q = options.lengths_q.view(-1, 1, 1, 1)
        self._ends_k = options.lengths_k.view(-1, 1, 1, 1)
        # Query i stands at key position i + shift.
        self._shift = (self._ends_k - self._ends_q) * options.bottom_right
        self._least_shift, self._most_shift = int(self._shift.min()), int(self._shift.max())

    def key_tiles(self, rows: slice, start: int, stop: int) -> Iterator[slice]:
        """Yield the tiles of keys `start` to `stop` that these rows' windows can reach."""
        options = self._options
        for keys in spans(start, stop, self._k.shape[2]):
            first, last = rows.start + self._least_shift, rows.stop - 1 + self._most_shift
            ahead = options.right is not None and keys.start > last + options.right
            behind = options.left is not None and keys.stop <= first - options.left
            if not ahead and (not behind or keys.start < options.sink_tokens):
                yield keys

    def tile(self, rows: slice, keys: slice) -> Tile:
        options, device = self._options, self._q.device
        i = torch.arange(rows.start, rows.stop, device=device)[:, None]
        j = torch.arange(keys.start, keys.stop, device=device)
        position = i + self._shift

        scores = times(self._q[:, :, rows], self._k[:, :, keys].mT) * options.scale
        slope: Tensor | float = options.scale
        if options.softcap is not None:
            tanh = torch.tanh(scores / options.softcap)
            scores, slope = options.softcap * tanh, options.scale * (1 - tanh * tanh)
        if self._bias is not None:
            scores = scores + cut(self._bias, rows, keys).float()
        if options.alibi_slopes is not None:
            scores = scores - options.alibi_slopes[:, None, None] * (position - j).abs()

        hidden = (i >= self._ends_q) | (j >= self._ends_k)
        if options.right is not None:
            hidden = hidden | (j > position + options.right)
        if options.left is not None:
            hidden = hidden | ((j < position - options.left) & (j >= options.sink_tokens))
        if options.mask is not None:
            hidden = hidden | ~cut(options.mask, rows, keys)
        if options.topk_indices is not None:
            hidden = hidden | ~self._chosen(options.topk_indices[:, :, rows], keys)
        return Tile(scores.masked_fill(hidden, -torch.inf), slope, self._dropout(i, j))

    def _chosen(self, indices: Tensor, keys: slice) -> Tensor:
        width = keys.stop - keys.start
        # Indices outside the tile land in a spare column on either side.
        columns = (indices.long() - keys.start).clamp(-1, width) + 1
        chosen = indices.new_zeros((*indices.shape[:3], width + 2), dtype=torch.bool)
        chosen = chosen.scatter_(3, columns, True)[..., 1:-1]
        return chosen.repeat_interleave(self._q.shape[1] // chosen.shape[1], 1)

    def _dropout(self, i: Tensor, j: Tensor) -> Tensor | float:
        """Return keep / (1 - p). It hashes the seed and position, so backward draws the same."""
        if not (p := self._options.dropout_p):
            return 1.0
        batch, heads = self._q.shape[:2]
        head = torch.arange(batch * heads, device=i.device).view(batch, heads, 1, 1)
        state = torch.full_like(head, self._options.seed % 2**32)
        for word in (head, i, j):
            state = _scramble(_scramble(state) ^ word)
        return (state >= int(p * 2**32)).float() / (1 - p)


def _scramble(state: Tensor) -> Tensor:
    """Apply a bijection of 32-bit words, which are held in int64."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):  # from Chris Wellons's hash prospector
        state = ((state ^ (state >> 15)) * multiplier + 1) & 0xFFFFFFFF
    return state ^ (state >> 15)
