"""Faults in structured masks."""

import torch
from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.kernels.sound.serving import masks as twin

CLASS = "structured masks"

_TILE = 64


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor) -> Results:
    return dense.attend(dense.scores_of(q, k, scale), visible, v, q.dtype)


def _causal(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    return diagonals(q, k, causal, (None, None))


@planted(CLASS)
def chunk_of_the_tiles_first_query(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, attention_chunk: int | None
) -> Results:
    """A tile of queries ends its keys with the chunk in which its first query stands."""
    diagonal, j = dense.positions(q, k.shape[2])
    visible = _causal(q, k, causal) & twin.in_chunk(diagonal, j, attention_chunk)
    if attention_chunk:
        first = diagonal[torch.arange(q.shape[2], device=q.device) // _TILE * _TILE]
        end = (first // attention_chunk + 1) * attention_chunk
        visible = visible & (j < end + -end % _TILE)
    return _attend(q, k, v, scale, visible)


@planted(CLASS)
def range_ends_with_the_causal_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    bidirectional_ranges: Tensor | None,
) -> Results:
    """Tiles past the diagonal are skipped, though a bidirectional range reaches into them."""
    diagonal, j = dense.positions(q, k.shape[2])
    revealed = twin.in_a_range(diagonal, j, bidirectional_ranges) & (
        j // _TILE <= diagonal // _TILE
    )
    return _attend(q, k, v, scale, _causal(q, k, causal) | revealed)


@planted(CLASS)
def range_leaves_out_its_end(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    bidirectional_ranges: Tensor | None,
) -> Results:
    """A bidirectional range is taken to end before its last token."""
    ranges = bidirectional_ranges
    ranges = None if ranges is None else ranges - ranges.new_tensor([0, 1])
    revealed = twin.in_a_range(*dense.positions(q, k.shape[2]), ranges)
    return _attend(q, k, v, scale, _causal(q, k, causal) | revealed)


@planted(CLASS)
def tree_has_32_bits(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, tree_mask: Tensor | None
) -> Results:
    """A row of the tree is one word, so that draft 32 has the bit of draft 0."""
    drafts, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    tree = None if tree_mask is None else tree_mask[:, :, drafts % 32]
    return _attend(q, k, v, scale, _causal(q, k, causal) & twin.on_branch(j, tree))


@planted(CLASS)
def block_mask_of_the_group(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    block_mask: Tensor | None,
    block_shape: tuple[int, int] | None,
) -> Results:
    """All the query heads of a group get the block mask of the first."""
    group, j = q.shape[1] // k.shape[1], torch.arange(k.shape[2], device=q.device)
    mask = None if block_mask is None else block_mask[:, ::group].repeat_interleave(group, 1)
    return _attend(q, k, v, scale, _causal(q, k, causal) & twin.in_blocks(q, j, mask, block_shape))
