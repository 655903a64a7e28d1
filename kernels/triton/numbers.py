"""Rounding, matrix products and tanh.

Triton's interpreter gets bf16 products wrong, and does not round to nearest when it converts to
bf16 or FP8. There, numbers are rounded by hand and stay in float32.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
_WHOLE = tl.constexpr(1.5 * 2**23)  # adding this in float32 leaves no fraction


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `x` rounded to `dtype`, as an operand for `dot`."""
    if INTERPRETED:
        x = x.to(tl.float32)
        if dtype != tl.float32:
            exponent = tl.maximum(
                (x.to(tl.int32, bitcast=True) >> 23) & 255, 128 - dtype.exponent_bias
            )
            # Adding this leaves exactly the format's fraction bits of x.
            large = ((exponent + 23 - dtype.fp_mantissa_width) << 23).to(tl.float32, bitcast=True)
            x = (x + 1.5 * large) - 1.5 * large
    else:
        x = x.to(dtype)
    return x


@triton.jit
def to_codes(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the INT8 or FP8 numbers that lie nearest to float32 `x`. They saturate."""
    if dtype.is_int8():
        codes = ((_clamp(x, -128.0, 127.0) + _WHOLE) - _WHOLE).to(dtype)
    else:
        largest: tl.constexpr = 448.0 if dtype.is_fp8e4nv() else 240.0
        limit: tl.constexpr = 57344.0 if dtype.is_fp8e5() else largest
        codes = narrow(_clamp(x, -limit, limit), dtype)
    return codes


@triton.jit
def _clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Return `x` within the bounds. NaN stays NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to within a few float32 roundings, from operations that every GPU has."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1 - decay) / (1 + decay)
    square = tl.minimum(x * x, 1.0)  # near 0, where 1 - decay cancels, the Taylor series serves
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, x * series, tl.where(x < 0, -far, far))
