"""Codes as the bytes that a kernel reads. In 4-bit formats the even channel is the low nibble."""

import torch
from torch import Tensor

from attncheck.reference.formats import FORMATS
from attncheck.reference.quantisation import codes
from attncheck.reference.quantisation.record import Quantised

#: What each nibble stands for.
NIBBLES = {
    "e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),
    "int4": (*range(8), *range(-8, 0)),
}


def code_dtype(record: Quantised) -> torch.dtype:
    if record.bits == 4 or record.zero_point:
        return torch.uint8
    return torch.int8 if record.format == "int8" else FORMATS[record.format].dtype


def code_bytes(record: Quantised, channels: int) -> int:
    return channels * record.bits // 8


def packed(record: Quantised, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Return the operand as it is stored. With a tail, each row is a record of bytes."""
    found = codes.encoded(record, values, scales, zeros)
    if record.format == "e2m1":
        sizes = found.new_tensor(NIBBLES["e2m1"][:8])
        found = torch.bucketize(found.abs().contiguous(), sizes) + 8 * found.signbit()
    if record.bits == 4:
        found = found.long() % 16
        found = found[..., 0::2] + 16 * found[..., 1::2]
    stored = found.float().to(code_dtype(record))
    if not record.tail:
        return stored
    tail = FORMATS["bf16"].rounded(values[..., -record.tail :])
    return torch.cat([_as(each, torch.uint8) for each in (stored, scales, tail)], 3)


def unpacked(
    record: Quantised, stored: Tensor, dim: int, scales: Tensor | None, zeros: Tensor | None
) -> Tensor:
    """Return the float64 numbers that rows of `dim` channels stand for."""
    tail = []
    if record.tail:
        sizes = code_bytes(record, dim - record.tail), 4 * record.blocks(dim), 2 * record.tail
        stored, own, rest = stored.split(list(sizes), 3)
        scales, tail = _as(own, torch.float32), [_as(rest, torch.bfloat16).double()]
    assert scales is not None
    found = stored.view(code_dtype(record)).float().double()
    if record.bits == 4:
        found = torch.stack([found % 16, found // 16], 4).flatten(3)
        if not record.zero_point:
            found = found.new_tensor(NIBBLES[record.format])[found.long()]
    return torch.cat([codes.decoded(record, found, scales, zeros), *tail], 3)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.flatten().clone().view(dtype).view(*tensor.shape[:3], -1)
