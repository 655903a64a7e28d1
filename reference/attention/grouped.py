"""Products and sums in which several query heads share one KV head."""

from torch import Tensor

_MANY_KEYS = 2048  # from which a CPU gives the transposed product twice as quickly


def over_keys(weights: Tensor, keyed: Tensor) -> Tensor:
    """Return (B, Hq, rows, n) @ (B, Hkv, n, m), each query head with its KV head."""
    grouped = weights.reshape(*keyed.shape[:2], -1, weights.shape[3])
    return (grouped @ keyed).view(*weights.shape[:3], -1)


def over_queries(weights: Tensor, rowed: Tensor, heads_kv: int) -> Tensor:
    """Return (B, Hq, rows, keys)^T @ (B, Hq, rows, m), summed over each KV head's query heads."""
    weights, rowed = (t.reshape(t.shape[0], heads_kv, -1, t.shape[3]) for t in (weights, rowed))
    if weights.is_cpu and weights.shape[3] >= _MANY_KEYS:
        return (rowed.mT @ weights).mT
    return weights.mT @ rowed


def fold_heads(per_head: Tensor, group: int) -> Tensor:
    if group == 1:
        return per_head
    return per_head.reshape(per_head.shape[0], -1, group, *per_head.shape[2:]).sum(2)
