"""The faults that attncheck finds in SageAttention 1. See showing.py for how to run it."""

import importlib.metadata

import torch
from sageattention import sageattn, sageattn_varlen
from showing import band, error, exact, far_apart, fault, main, qkv


def dense(q, k, v, causal=False):
    return sageattn(q, k.clone(), v, is_causal=causal)


def varlen(q, k, v, causal=False):
    lengths = q.shape[2], k.shape[2]
    starts = [torch.tensor([0, each], dtype=torch.int32, device="cuda") for each in lengths]
    q, k, v = (each[0].transpose(0, 1) for each in (q, k.clone(), v))
    return sageattn_varlen(q, k, v, *starts, *lengths, is_causal=causal).transpose(0, 1)[None]


BOTH = dense, varlen


@fault(control=64, trigger=65, of=BOTH)
def partial_tile_is_not_masked(attend, keys):
    """The keys that fill the last tile score 0, and count in the denominator."""
    q, k, v = qkv(16, keys)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=128, trigger=64)
def causal_reads_a_scale_too_many(length):
    """It goes on to the end of 128 keys. The scale after K's last is what memory held before."""
    q, k, v = qkv(length, length, heads=32)
    torch.cuda.empty_cache()
    freed = [torch.full((128,), torch.nan, device="cuda") for _ in range(2**15)]
    del freed
    return error(dense(q, k, v, causal=True), exact(q, k, v, visible=band(q, k)))


@fault(control=128, trigger=512, of=BOTH)
def high_score_outweighs_the_mask(attend, size):
    """The causal mask adds -1,000,000, in base 2. Only the last query should see the last key."""
    q, k, v = qkv(128, 128)
    q[:], k[:] = size, 0
    k[:, :, -1] = size
    return error(attend(q, k, v, causal=True), exact(q, k, v, visible=band(q, k)))


@fault(control=1000, trigger=1100, of=BOTH)
def tile_sum_overflows_fp16(attend, value):
    q, k, v = qkv(16, 64)
    q[:], v[:] = 0, value
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=False, trigger=True)
def smoothing_overwrites_k(smooth_k):
    q, k, v = qkv(16, 64)
    before = k.clone()
    sageattn(q, k, v, smooth_k=smooth_k)
    return None if torch.equal(k, before) else "the caller's K has changed"


@fault(control=2**28, trigger=2**29, of=BOTH)
def head_offsets_wrap(attend, stride):
    q, k, v = qkv(16, 64, heads=5)
    return error(attend(*far_apart([q], 1, stride), k, v), exact(q, k, v))


@fault(control=2**21, trigger=2**22, of=BOTH)
def token_offsets_wrap(attend, stride):
    q, k, v = qkv(640, 64)
    return error(attend(*far_apart([q], 2, stride), k, v), exact(q, k, v))


@fault(control=65535, trigger=65536)
def too_many_sequences(batch):
    q, k, v = qkv(1, 64, batch=batch)
    return error(dense(q, k, v), exact(q, k, v))


@fault(control=65535, trigger=65536, of=BOTH)
def too_many_heads(attend, heads):
    q, k, v = qkv(1, 64, heads=heads, heads_kv=1)
    return error(attend(q, k, v), exact(q, k, v))


if __name__ == "__main__":
    main(f"sageattention {importlib.metadata.version('sageattention')}")
