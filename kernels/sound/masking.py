"""Which keys a query sees, aligned bottom-right."""

import torch
from torch import Tensor

Window = tuple[int | None, int | None]


def diagonals(q: Tensor, k: Tensor, causal: bool, window: Window) -> Tensor:
    """Return an `(Sq, Sk)` mask that is True where the query sees the key."""
    shift = k.shape[2] - q.shape[2]
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    right = 0 if causal else window[1]
    if right is not None:
        visible = visible.tril(shift + right)
    if window[0] is not None:
        visible = visible.triu(shift - window[0])
    return visible


def ragged(used_q: Tensor, used_k: Tensor, causal: bool, window: Window) -> Tensor:
    """Return the `(B, 1, Sq, Sk)` mask, from `(B, S)` flags of the tokens that are not padding."""
    # Counted from the end of its sequence, a query has the number of the key on its diagonal.
    after_q, after_k = (used.sum(1, keepdim=True) - used.cumsum(1) for used in (used_q, used_k))
    ahead = after_q[:, :, None] - after_k[:, None, :]
    visible = used_q[:, :, None] & used_k[:, None, :]
    right = 0 if causal else window[1]
    if right is not None:
        visible &= ahead <= right
    if window[0] is not None:
        visible &= ahead >= -window[0]
    return visible[:, None]
