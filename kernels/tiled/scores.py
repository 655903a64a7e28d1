"""One tile of scores, as both passes need it: masks, cap, bias and dropout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.tiled import ordered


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
    chunk: int | None
    ranges: Tensor | None
    tree_mask: Tensor | None
    block_mask: Tensor | None
    block_shape: tuple[int, int] | None
    mask_mod: Callable[..., Tensor] | None
    score_mod: Callable[..., Tensor] | None
    whole_lengths_k: Tensor  # over all ranks
    ranks: tuple[int, int, int]  # how many, which one, and how many keys each takes in turn
    batch_invariant: bool

    def place(self, keys: Any) -> Any:
        """Return where these keys of this rank stand in their sequence."""
        count, rank, run = self.ranks
        return keys if count == 1 else (keys // run * count + rank) * run + keys % run

    def times(self, rowed: Tensor, keyed: Tensor) -> Tensor:
        return (ordered.product if self.batch_invariant else times)(rowed, keyed)

    def total(self, terms: Tensor) -> Tensor:
        return ordered.total(terms) if self.batch_invariant else terms.sum(3, keepdim=True)


@dataclass(frozen=True)
class Tile:
    scores: Tensor  # (batch, heads_q, rows, keys), -inf where hidden
    slope: Tensor | float  # d score / d (q.k)
    dropout: Tensor | float  # keep / (1 - p)
    last_slope: Tensor | float  # that of score_mod


def spans(start: int, stop: int, length: int) -> Iterator[slice]:
    """Yield the tiles of an axis. They grow with its length, up to a limit, to keep loops short."""
    size = min(max(64, length // 256 * 64), 1024)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def index(matrix: Tensor, rows: slice, keys: slice | Tensor) -> tuple[Any, ...]:
    """Return the index of one tile of a mask or bias, which may be broadcast along either axis."""
    pairs = zip((keys, rows), matrix.shape[::-1], strict=False)
    return ..., *[part if size > 1 else slice(None) for part, size in pairs][::-1]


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
        self._prefix = options.whole_lengths_k.view(-1, 1, 1, 1) - self._ends_q
        # Query i stands at key position i + shift.
        self._shift = self._prefix * options.bottom_right
        self._least_shift, self._most_shift = int(self._shift.min()), int(self._shift.max())

    def key_tiles(self, rows: slice, start: int, stop: int) -> Iterator[slice]:
        """Yield the tiles of keys `start` to `stop` that these rows' windows can reach."""
        options = self._options
        first, last = rows.start + self._least_shift, rows.stop - 1 + self._most_shift
        for keys in spans(start, stop, 0 if options.batch_invariant else self._k.shape[2]):
            low, high = options.place(keys.start), options.place(keys.stop - 1)
            ahead = options.right is not None and low > last + options.right
            behind = options.left is not None and high < first - options.left
            if options.chunk and (low >= last + options.chunk or high <= first - options.chunk):
                continue
            if options.ranges is not None or not (ahead or (behind and low >= options.sink_tokens)):
                yield keys

    def tile(self, rows: slice, keys: slice, *, with_slopes: bool = False) -> Tile:
        options, device = self._options, self._q.device
        i = torch.arange(rows.start, rows.stop, device=device)[:, None]
        own = torch.arange(keys.start, keys.stop, device=device)
        position, j = i + self._shift, options.place(own)

        scores = options.times(self._q[:, :, rows], self._k[:, :, keys].mT) * options.scale
        slope: Tensor | float = options.scale
        if options.softcap is not None:
            tanh = torch.tanh(scores / options.softcap)
            scores, slope = options.softcap * tanh, options.scale * (1 - tanh * tanh)
        if self._bias is not None:
            scores = scores + self.cut(self._bias, rows, keys).float()
        if options.alibi_slopes is not None:
            scores = scores - options.alibi_slopes[:, None, None] * (position - j).abs()

        hidden = (i >= self._ends_q) | (own >= self._ends_k) | self._outside(position, j)
        if options.mask is not None:
            hidden = hidden | ~self.cut(options.mask, rows, keys)
        if options.topk_indices is not None:
            hidden = hidden | ~self._chosen(options.topk_indices[:, :, rows], j)
        for shown in self._structured(i, position, j):
            hidden = hidden | ~shown
        last_slope: Tensor | float = 1.0
        if options.score_mod is not None:
            hidden = hidden | (scores == -torch.inf)
            scores, last_slope = self._modified(scores.masked_fill(hidden, 0), i, j, with_slopes)
            slope = slope * last_slope
        return Tile(scores.masked_fill(hidden, -torch.inf), slope, self._dropout(i, j), last_slope)

    def columns(self, keys: slice) -> slice | Tensor:
        """Return the columns of a mask or bias that these keys have."""
        if self._options.ranks[0] == 1:
            return keys
        j: Tensor = self._options.place(torch.arange(keys.start, keys.stop, device=self._q.device))
        return j.clamp_max(self._options.whole_lengths_k.max() - 1)

    def cut(self, matrix: Tensor, rows: slice, keys: slice) -> Tensor:
        return matrix[index(matrix, rows, self.columns(keys))]

    def _outside(self, position: Tensor, j: Tensor) -> Tensor:
        """Mark the keys that causality or the window hides, and no range reveals."""
        options, outside = self._options, j < 0
        if options.right is not None:
            outside = outside | (j > position + options.right)
        if options.left is not None:
            outside = outside | ((j < position - options.left) & (j >= options.sink_tokens))
        for ends in () if options.ranges is None else options.ranges.unbind(1):
            first, last = ends.view(-1, 1, 1, 1, 2).unbind(4)
            outside = outside & ((position.minimum(j) < first) | (position.maximum(j) > last))
        return outside

    def _structured(self, i: Tensor, position: Tensor, j: Tensor) -> Iterator[Tensor]:
        options = self._options
        if options.chunk:
            start = position - position % options.chunk
            yield (start <= j) & (j < start + options.chunk)
        if (tree := options.tree_mask) is not None:
            draft, last = j - self._prefix, tree.shape[1] - 1
            sequence = torch.arange(len(tree), device=j.device).view(-1, 1, 1, 1)
            yield (draft < 0) | tree[sequence, i.clamp_max(last), draft.clamp(0, last)]
        if (blocks := options.block_mask) is not None and options.block_shape:
            sizes = zip((i[:, 0], j), options.block_shape, blocks.shape[2:], strict=True)
            rows, keys = ((x // size).clamp_max(count - 1) for x, size, count in sizes)
            yield blocks[:, :, rows][..., keys]
        if options.mask_mod is not None:
            yield options.mask_mod(*self._indices(i, j))

    def _indices(self, i: Tensor, j: Tensor) -> tuple[Tensor, ...]:
        """Return b, h, i and j, which broadcast to the tile."""
        b, h = (torch.arange(count, device=i.device) for count in self._q.shape[:2])
        last = self._options.whole_lengths_k.max() - 1
        return b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), i[None, None], j.clamp_max(last)

    def _modified(
        self, scores: Tensor, i: Tensor, j: Tensor, with_slopes: bool
    ) -> tuple[Tensor, Tensor | float]:
        assert self._options.score_mod is not None
        with torch.set_grad_enabled(with_slopes):
            leaf = scores.detach().requires_grad_(with_slopes)
            after = self._options.score_mod(leaf.clone(), *self._indices(i, j)).expand_as(leaf)
            slope = torch.autograd.grad(after.sum(), leaf)[0] if after.requires_grad else 0.0
        return after.detach().float(), slope

    def _chosen(self, indices: Tensor, j: Tensor) -> Tensor:
        first, width = j[0], int(j[-1] - j[0]) + 1
        # Indices outside the tile land in a spare column on either side.
        columns = (indices.long() - first).clamp(-1, width) + 1
        chosen = indices.new_zeros((*indices.shape[:3], width + 2), dtype=torch.bool)
        chosen = chosen.scatter_(3, columns, True)[..., j - first + 1]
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
