"""Quantised operands: from their bytes to float32, and back for tokens that are appended."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Record = Mapping[str, Any]  # the fields of a `Quantised`

_FP8 = {
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
}


def _e2m1(nibbles: Tensor) -> Tensor:
    exponent, fraction = nibbles >> 1 & 3, nibbles & 1
    size = torch.where(exponent == 0, fraction, (2 + fraction) << (exponent - 1).clamp_min(0)) / 2
    return torch.where(nibbles > 7, -size, size)


def _numbers(record: Record, raw: Tensor) -> Tensor:
    if record["format"] in _FP8:
        return raw.view(_FP8[record["format"]]).float()
    if record["format"] == "int8":
        return (raw if record["zero_point"] else raw.view(torch.int8)).float()
    nibbles = torch.stack([raw & 15, raw >> 4], -1).flatten(-2).int()
    if record["format"] == "e2m1":
        return _e2m1(nibbles)
    return (nibbles if record["zero_point"] else (nibbles ^ 8) - 8).float()


def _bytes(record: Record, numbers: Tensor) -> Tensor:
    if record["format"] in _FP8:
        return to_fp8(numbers, _FP8[record["format"]]).view(torch.uint8)
    if record["format"] == "e2m1":
        grid = _e2m1(torch.arange(16, device=numbers.device))
        whole = (numbers[..., None] - grid).abs().argmin(-1)
    else:
        count = 256 if record["format"] == "int8" else 16
        least = 0 if record["zero_point"] else -count // 2
        whole = numbers.round().clamp(least, least + count - 1).long() % count
    if record["format"] != "int8":
        whole = whole[..., 0::2] | whole[..., 1::2] << 4
    return whole.to(torch.uint8)


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def _spread(record: Record, blocks: Tensor | None, dim: int) -> Tensor | int:
    """Return a block's scale or zero point for each of its channels."""
    if blocks is None:
        return int(record["zero_point"])
    return blocks[..., torch.arange(dim, device=blocks.device) // (record["dims"] or dim)]


def _fields(record: Record, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, scales and tail of rows that hold all three."""
    per_byte, rest = 1 + (record["format"] in ("int4", "e2m1")), raw.shape[-1] - 2 * record["tail"]
    blocks = -(-rest // (record["dims"] // per_byte + 4)) if record["dims"] else 1
    codes, scales, tail = raw.split([rest - 4 * blocks, 4 * blocks, 2 * record["tail"]], -1)
    scales, tail = (x.clone(memory_format=torch.contiguous_format) for x in (scales, tail))
    return codes, scales.view(torch.float32), tail.view(torch.bfloat16).float()


def decoded(record: Record, raw: Tensor, scales: Tensor | None, zeros: Tensor | None) -> Tensor:
    tail = []
    if record["tail"]:
        raw, scales, rest = _fields(record, raw)
        tail = [rest]
    dim = (numbers := _numbers(record, raw)).shape[-1]
    return torch.cat(
        [(numbers - _spread(record, zeros, dim)) * _spread(record, scales, dim), *tail], -1
    )


def encoded(
    record: Record, values: Tensor, raw: Tensor, scales: Tensor | None, zeros: Tensor | None
) -> Tensor:
    """Return the rows that take the place of `raw`, under the scales that are given for those."""
    dim, rest = values.shape[-1] - record["tail"], []
    if record["tail"]:
        scales, tail = _fields(record, raw)[1], values[..., dim:].bfloat16().contiguous()
        rest = [scales.view(torch.uint8), tail.view(torch.uint8)]
    numbers = values[..., :dim] / _spread(record, scales, dim) + _spread(record, zeros, dim)
    return torch.cat([_bytes(record, numbers), *rest], -1)
