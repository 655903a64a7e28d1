"""Random numbers, and the roundings of a machine. Tensors come and go in float64."""

import math

import numpy as np
import torch
from torch.nn.functional import pad

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
LOG2E = math.log2(math.e)
MANY = 20_000


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)


def unit(dtype):
    return torch.finfo(dtype).eps / 2


def cast(x, dtype):
    return x.to(dtype).double()


def error(x, dtype):
    return cast(x, dtype) - x


def is_subnormal(x, dtype):
    return x.abs() < torch.finfo(dtype).smallest_normal


def flush(x, dtype):
    return cast(x, dtype) * ~is_subnormal(x, dtype)


def last_place(x, fraction_bits):
    return torch.ldexp(torch.ones_like(x), torch.frexp(x).exponent - 1 - fraction_bits)


def chop(x, fraction_bits):
    step = last_place(x, fraction_bits)
    return (x / step).trunc() * step


def approximate_tanh(x):
    """Stand in for tanh.approx.f32, of which only a relative error of 2^-11 is documented."""
    step = last_place(x.tanh(), 10)
    return (x.tanh() / step).round() * step


def tiles(terms, size):
    return pad(terms, (0, -terms.shape[-1] % size)).unflatten(-1, (-1, size))


def one_by_one(terms):
    """Add along the last axis in float32. Torch's own sums are pairwise, or kept in float64."""
    return torch.from_numpy(np.add.accumulate(terms.float().numpy(), -1)[..., -1]).double()


def by_tiles(terms, size):
    return one_by_one(one_by_one(tiles(terms, size)))


def accumulated(terms, dtype, size=16):
    """Add exact tiles to an accumulator of that format."""
    total = 0
    for tile in tiles(terms, size).sum(-1).unbind(-1):
        total = cast(total + tile, dtype)
    return total


def matrix_unit(terms, size=16, bits=23, guard_bits=2):
    """Add `size` terms a step: align them with the sum and truncate each, then truncate the sum."""
    total = torch.zeros_like(terms[..., :1])
    for tile in tiles(terms, size).unbind(-2):
        addends = torch.cat([total, tile], -1)
        step = last_place(addends.abs().amax(-1, keepdim=True), bits + guard_bits)
        total = chop((addends / step).trunc().sum(-1, keepdim=True) * step, bits)
    return total[..., 0]


def products(rowed, keyed):
    """Return the terms of `rowed @ keyed.mT`, along a last axis."""
    return rowed[..., :, None, :] * keyed[..., None, :, :]
