"""The same bits as `Noise` gives, from one launch for each tensor."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.reference import noise
from attncheck.reference.fused import launch
from attncheck.reference.noise import Noise, Shape

_BLOCK = tl.constexpr(1024)
_STEPS = [step % 2**64 for step in noise.AXIS_STEPS]
_STEP_0, _STEP_1, _STEP_2, _STEP_3 = map(tl.constexpr, _STEPS)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (
    (tl.constexpr(bits), tl.constexpr(factor % 2**64)) for bits, factor in noise.ROUNDS
)
_SPREAD = tl.constexpr(noise.NORMAL_SPREAD)
_MOST = 2**31 - _BLOCK.value  # elements, whose places fit 32 bits


class FusedNoise(Noise):
    def bits(self, label: str, shape: Shape) -> Tensor:
        if not 0 < math.prod(shape) < _MOST:
            return super().bits(label, shape)
        return self._hashed(label, shape, torch.int64)

    def normal(self, label: str, shape: Shape) -> Tensor:
        if not 0 < math.prod(shape) < _MOST:
            return super().normal(label, shape)
        return self._hashed(label, shape, torch.float64)

    def _hashed(self, label: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        found, start = torch.empty(shape, dtype=dtype, device=self.device), self.start(label)
        halves = (start >> 32, (start + 2**31) % 2**32 - 2**31)  # so that each is always an int32
        sizes = (*shape[1:], 1, 1, 1)[:3]
        with torch.cuda.device_of(found):
            grid = (triton.cdiv(found.numel(), _BLOCK.value),)
            launch.run_simple(_hash, grid, found, found.numel(), *halves, *sizes)
        return found


@triton.jit(do_not_specialize=["count", "high", "low", "size_1", "size_2", "size_3"])
def _hash(
    found: tl.tensor, count: int, high: int, low: int, size_1: int, size_2: int, size_3: int
) -> None:
    """Store each element's bits, or in float64 its normal number."""
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    state = _unsigned(high) << 32 | _unsigned(low)
    state += _times(place % size_3, _STEP_3) + _times(place // size_3 % size_2, _STEP_2)
    outer = place // size_3 // size_2
    state += _times(outer % size_1, _STEP_1) + _times(outer // size_1, _STEP_0)
    state = _times(state ^ state >> _SHIFT_1, _FACTOR_1)
    state = _times(state ^ state >> _SHIFT_2, _FACTOR_2)
    state ^= state >> 31
    if found.dtype.element_ty == tl.float64:
        total = (state & 0xFFFF) + (state >> 16 & 0xFFFF) + (state >> 32 & 0xFFFF) + (state >> 48)
        number = (total.to(tl.int32) - 2 * 0xFFFF).to(tl.float64)
        tl.store(found + place, number * tl.full((), _SPREAD, tl.float64), place < count)
    else:
        tl.store(found + place, state.to(tl.int64, bitcast=True), place < count)


@triton.jit
def _unsigned(number: tl.tensor) -> tl.tensor:
    return (number + tl.zeros((_BLOCK,), tl.int32)).to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _times(numbers: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    return numbers.to(tl.uint64) * tl.full((), factor, tl.uint64)
