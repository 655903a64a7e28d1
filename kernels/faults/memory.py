"""Pointer arithmetic that may go wrong, but never leaves a tensor's own storage.

Offsets count elements from the tensor's first. Beyond its storage, a read gives 0 and a write is
dropped.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def offsets(
    like: Tensor, shape: Sequence[int] | None = None, strides: Sequence[int] | None = None
) -> Tensor:
    """Return the offset of each element of a tensor, or of one with another shape or strides."""
    result = torch.zeros((), dtype=torch.int64, device=like.device)
    for size, stride in zip(shape or like.shape, strides or like.stride(), strict=True):
        result = result[..., None] + torch.arange(size, device=like.device) * stride
    return result


def read(tensor: Tensor, at: Tensor) -> Tensor:
    storage, index, inside = _locate(tensor, at)
    return storage[index * inside].masked_fill(~inside, 0)


def write(tensor: Tensor, at: Tensor, value: Tensor | float) -> None:
    """Store values at these offsets. As with a compiled kernel, autograd does not notice."""
    storage, index, inside = _locate(tensor, at)
    storage[index[inside]] = value[inside] if isinstance(value, Tensor) else value


def misread(tensor: Tensor, at: Tensor) -> Tensor:
    """Return what lies at these offsets, as a stand-in whose gradient goes to the tensor."""
    loaded = tensor.clone(memory_format=torch.contiguous_format)
    loaded.data.copy_(read(tensor, at))
    return loaded


def pages_in_use(pool: Tensor, block_table: Tensor, lengths: Tensor) -> Tensor:
    """Return `(B, most pages)` flags, True for the table's entries that hold a sequence's keys."""
    firsts = torch.arange(block_table.shape[1], device=pool.device) * pool.shape[1]
    return firsts < lengths[:, None]


def from_pages(pages: Tensor) -> Tensor:
    """Rearrange `(B, most pages, page, H, D)` as `(B, H, S, D)`."""
    return pages.flatten(1, 2).transpose(1, 2)


def up_to(keyed: Tensor, lengths: Tensor) -> Tensor:
    """Return the `(B, H, S, D)` tensor with zeros past each length, as a masked load gives."""
    past = torch.arange(keyed.shape[2], device=keyed.device) >= lengths[:, None]
    return keyed.masked_fill(past[:, None, :, None], 0)


def _locate(tensor: Tensor, at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    index = at + int(tensor.storage_offset())
    return tensor.data.as_strided((size,), (1,), 0), index, (index >= 0) & (index < size)
