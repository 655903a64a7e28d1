"""Cutting the scores into blocks: some queries, and the keys that their windows can reach."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.reference.band import Band
from attncheck.reference.case import Case

Positions = slice | Tensor  # along one axis, in rising order
EVERY = slice(None)

# Scores in one block. A CPU is fastest when a block stays in cache, a GPU with few launches.
BLOCK_SCORES = {"cpu": 2**17, "cuda": 2**23}
# With fewer rows, each block's pass over K and V costs more than its scores do.
MIN_BLOCK_ROWS = 16
SCREEN_ROWS = 64  # likewise for the screen, which holds a quarter as many matrices
SMALLEST_TILE = 16  # of a kernel, in keys or queries. A block's keys are whole tiles


class Block(NamedTuple):
    rows: Positions
    keys: Positions = EVERY

    def of(self, matrix: Tensor) -> Tensor:
        """Return its part of a mask or bias, which may be broadcast along either axis."""
        return matrix[self._index(matrix)]

    def add_to(self, matrix: Tensor, term: Tensor) -> None:
        """Add to that part, summing over the axes along which it is broadcast."""
        part = self.of(matrix)
        matrix[self._index(matrix)] = part + term.sum_to_size(part.shape)

    def _index(self, matrix: Tensor) -> tuple[Positions, ...]:
        rows, keys = (x if n > 1 else EVERY for x, n in zip(self, matrix.shape[2:], strict=True))
        if isinstance(rows, Tensor) and isinstance(keys, Tensor):
            rows = rows[:, None]
        return EVERY, EVERY, rows, keys


def blocks(
    case: Case,
    rows: Sequence[int],
    device: torch.device,
    *,
    skips_keys: bool = True,
    block_rows: int | None = None,
    least_rows: int = MIN_BLOCK_ROWS,
) -> Iterator[Block]:
    """Yield blocks that cover those rows once. A key that one leaves out is hidden from it."""
    band = Band.of(case)
    reach, sinks = band.reach(), _whole_tiles(band.sinks)
    width = len(reach) - 1 + sinks + 2 * SMALLEST_TILE
    if block_rows is None:
        scores = BLOCK_SCORES.get(device.type, BLOCK_SCORES["cuda"]) // (case.batch * case.heads_q)
        block_rows = scores // case.max_k
        if skips_keys and isinstance(rows, range):
            # The most for which rows * (width + rows) fits.
            in_a_band = (math.isqrt(width**2 + 4 * scores) - width) // 2
            block_rows = max(block_rows, min(in_a_band, max(width, 128)))
        block_rows = max(block_rows, least_rows)
    for start in range(0, len(rows), block_rows):
        some = rows[start : start + block_rows]
        first, last = some[0], some[-1]
        whole = last - first + 1 == len(some)
        ends = first + reach.start, last + reach.stop
        yield Block(
            slice(first, last + 1) if whole else torch.tensor(some).to(device, non_blocking=True),
            _keys_between(*ends, sinks, case.max_k, device) if skips_keys else EVERY,
        )


def _keys_between(low: int, high: int, sinks: int, keys: int, device: torch.device) -> Positions:
    """Return the whole tiles that hold the sinks and the keys from `low` to before `high`."""
    stop = min(_whole_tiles(max(high, 1)), keys)
    start = min(max(low, 0), stop - 1) // SMALLEST_TILE * SMALLEST_TILE
    if start <= sinks:
        return EVERY if stop == keys else slice(0, stop)
    if not sinks:
        return slice(start, stop)
    return torch.cat([torch.arange(*part, device=device) for part in ((0, sinks), (start, stop))])


def _whole_tiles(keys: int) -> int:
    return -(-keys // SMALLEST_TILE) * SMALLEST_TILE


class ByRow(dict[str, Tensor]):
    """Results for each query, by name. Rows that no block has hold `rest`.

    They are not kept in parts: those would lie among the blocks' freed matrices, and keep the
    heap from using that memory again.
    """

    def __init__(self, case: Case, rest: float) -> None:
        self._rows, self._rest = case.max_q, rest

    def put(self, name: str, part: Tensor, rows: Positions) -> None:
        if part.shape[2] == self._rows:
            self[name] = part
            return
        if name not in self:
            self[name] = part.new_full((*part.shape[:2], self._rows, part.shape[3]), self._rest)
        self[name][:, :, rows] = part


class Sums(dict[str, Tensor]):
    """Totals over the blocks, by name. It keeps and changes the first term of each."""

    def __init__(self, case: Case) -> None:
        self._keys = case.max_k

    def add(self, name: str, term: Tensor, keys: Positions = EVERY) -> None:
        """Add to a total. With `keys`, the term is (batch, heads, those keys, n)."""
        if keys is EVERY:
            self[name] = self[name].add_(term) if name in self else term
            return
        if name not in self:
            self[name] = term.new_zeros((*term.shape[:2], self._keys, term.shape[3]))
        if term.stride(2) < term.stride(3) and self[name].stride(2) > self[name].stride(3):
            self[name] = self[name].mT.contiguous().mT  # adding is quick only in the terms' order
        if isinstance(keys, slice):
            self[name][:, :, keys].add_(term)
        else:
            self[name][:, :, keys] += term

    def add_like(self, name: str, term: Tensor, bias: Tensor, block: Block) -> None:
        """Add a block's matrix to a total that is shaped like `bias`."""
        if name not in self:
            self[name] = term.new_zeros(bias.shape)
        block.add_to(self[name], term)
