"""Chunks, bidirectional ranges, draft trees and block-sparse masks."""

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.kernels.sound.serving import dense


def in_chunk(diagonal: Tensor, j: Tensor, size: int | None) -> Tensor:
    return j // size == diagonal // size if size else j >= 0


def in_a_range(diagonal: Tensor, j: Tensor, ranges: Tensor | None) -> Tensor:
    found = j < 0
    for number in range(0 if ranges is None else ranges.shape[1]):
        assert ranges is not None
        first, last = (ranges[:, number, end].view(-1, 1, 1, 1) for end in (0, 1))
        found = found | ((diagonal >= first) & (diagonal <= last) & (j >= first) & (j <= last))
    return found


def on_branch(j: Tensor, tree: Tensor | None) -> Tensor:
    if tree is None:
        return j >= 0
    return torch.nn.functional.pad(tree, (len(j) - tree.shape[2], 0), value=True)[:, None]


def in_blocks(q: Tensor, j: Tensor, mask: Tensor | None, shape: tuple[int, int] | None) -> Tensor:
    if mask is None or shape is None:
        return j >= 0
    return mask[:, :, torch.arange(q.shape[2], device=q.device) // shape[0]][..., j // shape[1]]


@sound()
def structured_masks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    attention_chunk: int | None,
    bidirectional_ranges: Tensor | None,
    tree_mask: Tensor | None,
    block_mask: Tensor | None,
    block_shape: tuple[int, int] | None,
) -> Results:
    """It makes each of the four masks dense."""
    diagonal, j = dense.positions(q, k.shape[2])
    visible = diagonals(q, k, causal, window) | in_a_range(diagonal, j, bidirectional_ranges)
    visible = visible & in_chunk(diagonal, j, attention_chunk) & on_branch(j, tree_mask)
    visible = visible & in_blocks(q, j, block_mask, block_shape)
    return dense.attend(dense.scores_of(q, k, scale), visible, v, q.dtype)
