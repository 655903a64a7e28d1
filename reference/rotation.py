"""Rotary position embedding: its tables, and the turning of pairs of channels by them."""

import functools
import math

import torch
from torch import Tensor

_TERMS = 14  # of each series, which then is right to float64's last bits from -pi to pi


@functools.lru_cache(2)
def tables(positions: int, dim: int, base: float) -> tuple[Tensor, Tensor]:
    """Return cos and sin as float64 (positions, dim / 2), on the CPU.

    They come from a series, since a library's cos may differ in its last bit between machines.
    """
    frequencies = [base ** (-pair / (dim // 2)) for pair in range(dim // 2)]
    angles = torch.arange(positions).double()[:, None] * torch.tensor(frequencies).float().double()
    turns = angles * (0.5 / math.pi)
    angles = (turns - turns.round()) * (2 * math.pi)
    squares, cos, sin = angles * angles, torch.ones_like(angles), torch.ones_like(angles)
    for n in range(2 * _TERMS, 0, -2):
        cos.mul_(squares).mul_(-1 / (n * (n - 1))).add_(1)
        sin.mul_(squares).mul_(-1 / (n * (n + 1))).add_(1)
    return cos, sin * angles


def pairs(pairing: str, count: int) -> tuple[slice, slice]:
    """Return the first and the second channels of that many pairs."""
    if pairing == "half":
        return slice(count), slice(count, 2 * count)
    return slice(0, 2 * count, 2), slice(1, 2 * count, 2)


def turned(pairing: str, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return float64 rows, each turned by its own row of `cos` and `sin`."""
    (first, second), found = pairs(pairing, cos.shape[-1]), rows.to(torch.float64, copy=True)
    x, y = found[..., first], found[..., second]
    found[..., first], found[..., second] = x * cos - y * sin, y * cos + x * sin
    return found
