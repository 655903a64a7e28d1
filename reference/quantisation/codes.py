"""From numbers to codes and back. A stored case keeps its inputs, so no rounding here may change.

Scales and zero points have a row for each token: (batch, heads, tokens, blocks of channels).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.formats import FORMATS, Format
from attncheck.reference.quantisation.record import INTEGERS, Quantised

E2M1 = Format("e2m1", "", 1, 0, 6.0)


def float_format(record: Quantised) -> Format:
    return E2M1 if record.format == "e2m1" else FORMATS[record.format]


def code_range(record: Quantised) -> tuple[float, float]:
    if record.format not in INTEGERS:
        return -float_format(record).largest, float_format(record).largest
    count = 2**record.bits
    return (0, count - 1) if record.zero_point else (-count // 2, count // 2 - 1)


def nearest(record: Quantised, values: Tensor) -> Tensor:
    """Return the nearest number of the format, with ties to even."""
    values = values.clamp(*code_range(record))
    if record.format in INTEGERS:
        return values.round()
    if record.format != "e2m1":
        return FORMATS[record.format].rounded(values).float().double()
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return (values / step).round() * step


def scaled_part(record: Quantised, values: Tensor) -> Tensor:
    return values[..., : values.shape[3] - record.tail]


def by_channel(record: Quantised, blocks: Tensor, dim: int) -> Tensor:
    """Return each block's number for each of its channels, in float64."""
    if blocks.shape[3] > 1:
        blocks = blocks.repeat_interleave(record.dims or dim, 3)[..., :dim]
    return blocks.double()


def _offsets(record: Quantised, zero_points: Tensor | None, dim: int) -> Tensor | int:
    return int(record.zero_point) if zero_points is None else by_channel(record, zero_points, dim)


def encoded(record: Quantised, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Return the codes of all but the tail, as float64. A value beyond its scale saturates."""
    dim = (part := scaled_part(record, values)).shape[3]
    part = part / by_channel(record, scales, dim)
    return nearest(record, part + _offsets(record, zeros, dim) if record.zero_point else part)


def decoded(record: Quantised, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    dim = codes.shape[3]
    return (codes - _offsets(record, zeros, dim)) * by_channel(record, scales, dim)


def as_stored(record: Quantised, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Return, in float64, the numbers that are left of the values once they are stored."""
    found = decoded(record, encoded(record, values, scales, zeros), scales, zeros)
    tail = FORMATS["bf16"].rounded(values[..., found.shape[3] :])
    return torch.cat([found, tail.double()], 3)


def largest_in_blocks(record: Quantised, values: Tensor) -> Tensor:
    """Return the largest value of each token's blocks, and at least 0. A tail is left out."""
    part = scaled_part(record, values).clamp_min(0)
    length, dim = part.shape[2:]
    tokens, dims = min(record.tokens or length, length), min(record.dims or dim, dim)
    tiles = pad(part, (0, -dim % dims, 0, -length % tokens))
    peaks = tiles.reshape(*tiles.shape[:2], -1, tokens, tiles.shape[3] // dims, dims).amax((3, 5))
    return peaks.repeat_interleave(tokens, 2)[:, :, :length]


def tightest_scales(record: Quantised, values: Tensor) -> Tensor:
    """Return the scales under which each block just fits the format."""
    low, high = code_range(record)
    if record.has_zero_points:
        return (largest_in_blocks(record, values) + largest_in_blocks(record, -values)) * (1 / high)
    reach = min(high - record.zero_point, record.zero_point - low)
    return largest_in_blocks(record, values.abs()) * (1 / max(reach, 1))


def in_scale_format(record: Quantised, scales: Tensor) -> Tensor:
    """Return float32 scales over 0 that the format holds. A power of 2 is the next one up."""
    if record.scale == "e8m0":
        scales = scales.clamp(2.0**-126, 2.0**126)
        return (scales / torch.frexp(scales).mantissa).float()
    held = FORMATS[record.scale]
    return held.rounded(scales.clamp_min(held.smallest_normal)).float()
