"""Memory layouts: the same values behind other strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

# What lies in memory that belongs to no token. It is finite, and large enough to show if read.
JUNK = 2
ALIGNMENT = 16  # bytes; every layout but `unaligned` keeps what alignment the rows had


def junk_like(like: Tensor, shape: tuple[int, ...] | list[int]) -> Tensor:
    """Return a tensor full of junk. FP8 is handled as bytes here, in which 0x40 is 1 or 2."""
    return like.new_full(tuple(shape), 0x40 if like.dtype == torch.uint8 else JUNK)


def nan_byte(dtype: torch.dtype) -> int:
    """Return the byte that fills memory with NaN of that dtype."""
    return 0x80 if dtype == torch.float8_e4m3fnuz else 0xFF


def bytes_of(tensor: Tensor) -> Tensor:
    """Return all of the storage that the tensor lies in."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def placed(like: Tensor, memory: Tensor, start: int, strides: Sequence[int]) -> Tensor:
    """Return a copy that begins `start` bytes into `memory`. An axis of stride 0 is copied once."""
    offset = start // like.element_size()
    copy = like.new_empty(0).set_(memory.untyped_storage(), offset, like.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = like[once]
    return copy


def lay_out(values: Tensor, layout: str, *, head_axis: int, token_axis: int) -> Tensor:
    """Return a copy of `values` in new memory. The head dim is the last axis."""
    shape, spare = list(values.shape), ALIGNMENT // values.element_size()
    match layout:
        case "broadcast_heads" | "broadcast_batch":
            one = values.narrow(head_axis if layout == "broadcast_heads" else 0, 0, 1)
            return one.clone(memory_format=torch.contiguous_format).expand(shape)
        case "transposed" | "column_major":
            other = head_axis if layout == "transposed" else -1
            shape[token_axis], shape[other] = shape[other], shape[token_axis]
            view = values.new_empty(shape).transpose(token_axis, other)
        case "sliced":
            larger = junk_like(values, [*(size + 1 for size in shape[:-1]), shape[-1] + spare])
            view = larger[tuple(slice(size) for size in shape)]
        case "offset":
            view = junk_like(values, [spare + values.numel()])[spare:].view(shape)
        case "unaligned":
            view = junk_like(values, [*shape[:-1], shape[-1] + 1])[..., 1:]
        case "fused":  # the middle third of a (..., token, 3, head, dim) projection
            outer = [size for axis, size in enumerate(shape[:-1]) if axis != head_axis]
            fused = junk_like(values, [*outer, 3, shape[head_axis], shape[-1]])
            view = fused.select(-3, 1).movedim(-2, head_axis)
        case _:
            view = values.new_empty(shape)
    return view.copy_(values)
