"""Twelve kernels that are each wrong on one narrow path of their dispatch, and right elsewhere.

The wrappers choose among paths as attention libraries do, and most of those paths are sound. They
measure how soon a search reaches a rare one. `WITNESSES` has a failing case for each kernel.

    attncheck run --kernel benchmarks/narrow_faults.py:wide_combine --device cpu
"""

import math

import torch
from torch import Tensor

import attncheck

Window = tuple[int | None, int | None]
PROCESSORS = 32
forward_only = attncheck.kernel(gradients=[])


def _group(q: Tensor, k: Tensor) -> int:
    return q.shape[1] // k.shape[1]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply each head of `a` by its group's head of `b`, in float32."""
    packed = a.float().reshape(*b.shape[:2], _group(a, b) * a.shape[2], a.shape[3])
    return (packed @ b.float()).reshape(*a.shape[:3], b.shape[3])


def _cap(s: Tensor, softcap: float | None) -> Tensor:
    return s if softcap is None else (s / softcap).tanh() * softcap


def _ahead(s: Tensor) -> Tensor:
    """How far each key lies past each query's diagonal."""
    rows, keys = s.shape[2:]
    return torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]


def _keep(s: Tensor, visible: Tensor | None) -> Tensor:
    return s if visible is None else s.where(visible, -math.inf)


def _band(s: Tensor, causal: bool, window: Window = (None, None)) -> Tensor:
    left, right = window[0], 0 if causal else window[1]
    s = s if left is None else _keep(s, _ahead(s) >= -left)
    return s if right is None else _keep(s, _ahead(s) <= right)


def _weights(s: Tensor) -> Tensor:
    """The softmax's numerators, which are all 0 in a row that sees nothing."""
    return (s - s.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp() if s.numel() else s


def _whole(s: Tensor, v: Tensor) -> Tensor:
    p = _weights(s)
    return (_product(p, v) / p.sum(-1, keepdim=True).clamp_min(1)).to(v.dtype)


def _by_keys(s: Tensor, v: Tensor, size: int) -> Tensor:
    p = _weights(s)
    parts = [_product(*pair) for pair in zip(p.split(size, 3), v.split(size, 2), strict=True)]
    return (torch.stack(parts).sum(0) / p.sum(-1, keepdim=True).clamp_min(1)).to(v.dtype)


def _by_rows(s: Tensor, v: Tensor, size: int) -> Tensor:
    return torch.cat([_whole(tile, v) for tile in s.split(size, 2)], 2)


def _split_plan(q: Tensor, k: Tensor) -> tuple[int, int]:
    """The number of splits that fills the processors, and the keys in each."""
    block = 64 if q.shape[3] > 64 else 128
    blocks = math.ceil(k.shape[2] / block)
    tiles = q.shape[0] * q.shape[1] * math.ceil(q.shape[2] / 16)
    if not 0 < tiles < 0.8 * PROCESSORS or blocks < 2:
        return 1, k.shape[2]
    size = block * math.ceil(blocks / min(PROCESSORS // tiles, blocks, 8))
    return math.ceil(k.shape[2] / size), size


@forward_only
def wide_combine(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """Several queries over more than four splits merge them in pairs, and lose an odd one."""
    s = _band(_product(q, k.mT) * scale, causal)
    splits, size = _split_plan(q, k)
    if splits == 1:
        return _by_rows(s, v, 128) if q.shape[2] > 128 else _whole(s, v)
    if splits <= 4 or q.shape[2] == 1:
        return _by_keys(s, v, size)
    merged = splits // 2 * 2 * size
    return _by_keys(s[..., :merged], v[:, :, :merged], 2 * size)


@forward_only
def packed_groups(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """Groups packed into one tile at dim 128 unpack their rows wrongly for the causal mask."""
    s = _product(q, k.mT) * scale
    group, rows = _group(q, k), q.shape[2]
    if group == 1:
        return _by_rows(_band(s, causal), v, 64)
    if rows == 1:
        return _by_keys(s, v, 128)
    if group >= 4 and group * rows <= 64 and q.shape[3] == 128 and k.shape[2] >= 64:
        row = (torch.arange(group * rows) // group).view(group, rows).repeat(k.shape[1], 1)
        past = torch.arange(k.shape[2]) <= row[..., None] + k.shape[2] - rows
        return _whole(_keep(s, past | (not causal)), v)
    return _whole(_band(s, causal), v)


@forward_only
def partitioned_decode(q: Tensor, k: Tensor, v: Tensor, *, scale: float, window: Window) -> Tensor:
    """Decode over several partitions rounds the window's first key down to a block of 16."""
    s = _product(q, k.mT) * scale
    keys = k.shape[2]
    if q.shape[2] != 1:
        s = _band(s, False, window)
        return _by_rows(s, v, 64) if window == (None, None) else _whole(s, v)
    if math.ceil(keys / 256) <= 1 or q.shape[0] * q.shape[1] > PROCESSORS:
        return _whole(_band(s, False, window), v)
    reach = keys if window[0] is None else window[0]
    first = max(keys - 1 - reach, 0) // 16 * 16
    return _by_keys(s[..., first:], v[:, :, first:], 256)


@forward_only
def two_pass_vector(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, softcap: float | None
) -> Tensor:
    """The two-pass vector path, for few grouped queries on many keys, caps before it scales."""
    raw = _product(q, k.mT)
    s = _band(_cap(raw * scale, softcap), causal)
    if q.shape[2] <= 8:
        if q.shape[3] in (64, 128) and q.shape[2] * _group(q, k) <= 32:
            if k.shape[2] >= 192 and _group(q, k) >= 4:
                return _by_keys(_band(_cap(raw, softcap) * scale, causal), v, 96)
            return _by_keys(s, v, 32)
        return _whole(s, v)
    return _by_rows(s, v, 32 if q.shape[3] == 128 else 64)


#: Rows and keys in a tile, by dtype, head dim and whether the grid fills the processors.
TILES = {
    (torch.float16, 32, False): (64, 128),
    (torch.float16, 64, True): (128, 128),
    (torch.float16, 128, False): (32, 64),
    (torch.bfloat16, 64, False): (64, 128),
    (torch.bfloat16, 64, True): (192, 64),
    (torch.bfloat16, 128, True): (128, 128),
}


@forward_only
def tall_tiles(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """The table's one tall tile ends its causal loop as though the two lengths were equal."""
    s = _band(_product(q, k.mT) * scale, causal)
    busy = q.shape[2] > 64 and q.shape[0] * q.shape[1] >= PROCESSORS // 2
    rows, keys = TILES.get((q.dtype, q.shape[3], busy), (64, 64))
    if rows < keys:
        return _by_keys(s, v, keys)
    if rows == keys:
        return _by_rows(s, v, rows)
    end = (torch.arange(q.shape[2])[:, None] // rows + 1) * rows
    return _by_rows(_keep(s, (torch.arange(k.shape[2]) < end) | (not causal)), v, rows)


@forward_only
def even_lengths(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
) -> Tensor:
    """When both lengths are whole tiles at dims up to 64, all heads get the first head's mask."""
    s = _band(_product(q, k.mT) * scale, causal)
    even_q, even_k = q.shape[2] % 64 == 0, k.shape[2] % 128 == 0
    if even_q and even_k and q.shape[3] <= 64 and not causal:
        return _by_keys(_keep(s, None if mask is None else mask[:, :1]), v, 128)
    s = _keep(s, mask)
    if even_k:
        return _by_keys(s, v, 128)
    return _by_rows(s, v, 64) if even_q else _whole(s, v)


def _token_major(x: Tensor) -> bool:
    return min(x.shape[1:3]) > 1 and x.stride(1) < x.stride(2)


@forward_only
def token_major(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """With token-major Q and K in fp16 and no groups, a contiguous V is read as token-major."""
    s = _band(_product(q, k.mT) * scale, causal)
    if q.is_contiguous() and k.is_contiguous() and v.is_contiguous():
        return _whole(s, v)
    if _token_major(q) and _token_major(k):
        if q.dtype == torch.float16 and _group(q, k) == 1 and v.is_contiguous():
            v = v.view(v.shape[0], v.shape[2], v.shape[1], v.shape[3]).transpose(1, 2)
        return _by_rows(s, v, 64)
    return _by_keys(s, v if v.stride(2) == v.shape[3] else v.contiguous(), 128)


@forward_only
def resident_keys(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """The path that keeps 128 keys resident for few queries also admits 129, and loses one."""
    s = _band(_product(q, k.mT) * scale, causal)
    last = k.shape[2] - 1
    if last < 64:
        return _whole(s, v)
    if q.shape[2] <= 16 and q.shape[3] == 64 and last <= 128:
        return _whole(s[..., :128], v[:, :, :128])
    return _by_rows(s, v, 64) if q.shape[2] > k.shape[2] else _by_keys(s, v, 64)


def _scheduler(q: Tensor, causal: bool) -> str:
    tiles = q.shape[0] * q.shape[1] * math.ceil(q.shape[2] / 64)
    if tiles <= PROCESSORS:
        return "single"
    if causal and 2 * PROCESSORS < tiles <= 4 * PROCESSORS and q.shape[2] > 64 and q.shape[0] > 1:
        return "swizzled"
    return "persistent"


@forward_only
def swizzled_heads(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """The swizzled scheduler visits heads in sections of eight, and skips a partial section."""
    s = _band(_product(q, k.mT) * scale, causal)

    def swizzled() -> Tensor:
        heads = torch.arange(q.shape[0] * q.shape[1]).view(*q.shape[:2], 1, 1)
        return _by_rows(s, v, 64) * (heads < max(heads.numel() // 8, 1) * 8)

    launches = {
        "single": lambda: _whole(s, v),
        "persistent": lambda: _by_rows(s, v, 64),
        "swizzled": swizzled,
    }
    return launches[_scheduler(q, causal)]()


@forward_only
def shared_prefix(q: Tensor, k: Tensor, v: Tensor, *, scale: float, window: Window) -> Tensor:
    """When three or more short sequences share K by a stride of 0, they all get the first V."""
    s = _band(_product(q, k.mT) * scale, False, window)
    if k.stride(0) == 0 and q.shape[0] >= 3 and q.shape[2] <= 32 <= k.shape[2]:
        return _by_keys(s, v[:1].expand_as(v), 64)
    if k.stride(1) == 0 or k.shape[1] == 1:
        return _by_rows(s, v, 32)
    return _by_keys(s, v, 256) if k.shape[2] > 256 else _whole(s, v)


@forward_only
def grouped_slopes(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, alibi_slopes: Tensor | None
) -> Tensor:
    """Batched tensor-core decode, for groups of eight or more, uses the first group's slopes."""
    s = _product(q, k.mT) * scale
    slopes = torch.zeros(q.shape[1]) if alibi_slopes is None else alibi_slopes
    decode, group = q.shape[2] == 1, _group(q, k)
    if decode and group >= 8 and q.shape[0] * k.shape[1] >= 4:
        slopes = slopes[torch.arange(q.shape[1]) % group]
    s = _band(s - slopes[:, None, None] * _ahead(s).abs(), causal)
    if decode:
        return _by_keys(s, v, 64 if group > 1 else 256)
    return _by_rows(s, v, 64) if causal else _whole(s, v)


@forward_only
def byte_length(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, softcap: float | None
) -> Tensor:
    """The bf16 path for 129 to 256 keys holds their count in a byte, where 256 becomes 0."""
    s = _band(_cap(_product(q, k.mT) * scale, softcap), causal)
    keys = k.shape[2]
    if keys <= 128:
        return _whole(s, v) if q.shape[2] <= 128 else _by_rows(s, v, 128)
    if keys <= 256 and q.dtype == torch.bfloat16 and 16 < q.shape[2] <= 128 and q.shape[3] == 32:
        return _whole(_keep(s, torch.arange(keys) < (keys & 0xFF)), v)
    return _by_keys(s, v, 128 if q.shape[3] < 128 else 64)


WITNESSES = {
    "wide_combine": "heads_q=2 seq_q=4 seq_k=300 head_dim=128",
    "packed_groups": "heads_q=4 heads_kv=1 seq_q=8 seq_k=64 head_dim=128 causal=true",
    "partitioned_decode": "heads_q=2 seq_q=1 seq_k=300 window_left=20",
    "two_pass_vector": "heads_q=4 heads_kv=1 seq_q=2 seq_k=200 softcap=5",
    "tall_tiles": "dtype=bf16 batch=2 heads_q=8 seq_q=65 seq_k=257 causal=true",
    "even_lengths": "heads_q=2 seq_q=64 seq_k=128 mask=random",
    "token_major": "dtype=fp16 heads_q=2 seq_q=33 layout_q=transposed layout_k=transposed",
    "resident_keys": "heads_q=2 seq_q=8 seq_k=129",
    "swizzled_heads": "batch=3 heads_q=12 seq_q=65 causal=true",
    "shared_prefix": "batch=3 seq_q=4 seq_k=64 layout_k=broadcast_batch",
    "grouped_slopes": "batch=2 heads_q=16 heads_kv=2 seq_q=1 seq_k=64 alibi=true",
    "byte_length": "dtype=bf16 seq_q=32 seq_k=256 head_dim=32",
}
