"""Faults where a row, a sequence or a split has no key."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import TILE, Call, Results, Window, attend, band, round_up

CLASS = "empty rows, sequences, splits"


@planted(CLASS, "TileGym", gradients=[])
def split_count_becomes_0(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, num_splits: int
) -> Results:
    """Splits are limited to the number of whole tiles, which for a few keys is none."""
    visible = band(q, k, causal)
    if num_splits > 1 and min(num_splits, k.shape[2] // 16) == 0:
        visible = torch.zeros_like(visible)
    return dense.forward(Call(q, k, v, scale, visible))


@planted(CLASS)
def masked_first_tile_gives_nan(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
) -> Results:
    """A row whose whole first tile is masked, and no more, subtracts -inf from -inf."""

    def forward(call: Call) -> Results:
        scores = call.scores()
        first = scores[..., :TILE].amax(3, keepdim=True)
        # Rows that see no key at all have a guard of their own.
        first = first.where(call.visible.any(-1, keepdim=True), 0)
        return dense.from_scores(call, scores, dense.row_maximum(scores) + (first - first))

    visible = band(q, k, causal) if mask is None else band(q, k, causal) & mask
    return attend(Call(q, k, v, scale, visible), forward=forward)


@planted(CLASS)
def empty_sequence_takes_a_key(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
) -> Results:
    """The loop over keys runs at least once, so a sequence with none sees its neighbour's."""
    starts = cu_seqlens_k[:-1]
    lengths = cu_seqlens_k.diff().maximum((starts < len(k)).int())
    storage = {"cu_seqlens_q": cu_seqlens_q, "seq_starts_k": starts, "seqlens_k": lengths}
    return dense.attend_tiled(q, k, v, scale=scale, causal=causal, **storage)


@planted(CLASS, gradients=[])
def empty_split_has_weight(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window, num_splits: int
) -> Results:
    """A split in which a row sees no key reports an LSE of 0, and takes a share in the merge."""
    call = Call(q, k, v, scale, band(q, k, causal, window))
    size = round_up(-(-k.shape[2] // num_splits), TILE)
    empty = torch.stack([~part.any(1) for part in call.visible.split(size, 1)], 1)
    empty &= call.visible.any(1, keepdim=True)
    phantoms = torch.where(empty, 0.0, -torch.inf).expand(*q.shape[:3], -1)
    call_with_zeros = call.replace(v=pad(v, (0, 0, 0, empty.shape[1])))
    return dense.from_scores(call_with_zeros, torch.cat([call.scores(), phantoms], 3))


@planted(CLASS, gradients=[], empty_rows=False)
def diagonal_off_beside_empty_rows(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """With more queries than keys, the causal diagonal lies one key too far to the right."""
    right = None if not causal else int(q.shape[2] > k.shape[2])
    return dense.forward(dense.Call(q, k, v, scale, dense.band(q, k, False, (None, right))))
