"""The faults in FlashInfer's fa3 backend and page append. See showing.py for how to run it."""

import flashinfer
import torch
from showing import DEVICE, band, error, exact, fault, main, qkv

DIM = 128


def tokens(tensor):
    return tensor[0].transpose(0, 1)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def workspace():
    return torch.zeros(2**27, dtype=torch.uint8, device=DEVICE)


def options(q, scale):
    return {"sm_scale": scale, "q_data_type": q.dtype, "o_data_type": torch.bfloat16}


def descales(q):
    return [torch.ones(q.shape[1], device=DEVICE)] * 3 * (q.element_size() == 1)


def done(out):
    torch.cuda.synchronize()  # before the wrapper's pinned memory is freed
    return out.transpose(0, 1)[None]


def ragged(q, k, v, scale=0.125):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa3")
    ends = integers(0, q.shape[2]), integers(0, k.shape[2])
    wrapper.plan(*ends, q.shape[1], k.shape[1], DIM, **options(q, scale))
    return done(wrapper.run(*map(tokens, (q, k, v)), *descales(q)))


def paged(q, k, v, scale=0.125):
    """All keys lie in one page."""
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "HND", backend="fa3")
    pages = integers(0, 1), integers(0), integers(k.shape[2])
    sizes = q.shape[1], k.shape[1], DIM, k.shape[2]
    wrapper.plan(integers(0, q.shape[2]), *pages, *sizes, **options(q, scale))
    return done(wrapper.run(tokens(q), (k, v), *descales(q)))


def block_sparse(q, k, v, blocks, causal=False):
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(), backend="fa3")
    ends = integers(0, *blocks.sum(1).cumsum(0).tolist())
    sizes = q.shape[2], k.shape[2], q.shape[2] // len(blocks), k.shape[2] // blocks.shape[1]
    indices = blocks.nonzero()[:, 1].int()
    wrapper.plan(ends, indices, *sizes, 1, 1, DIM, causal=causal, **options(q, 0.125))
    return done(wrapper.run(*map(tokens, (q, k, v))))


def variable_blocks(q, k, v, blocks, causal=False):
    wrapper = flashinfer.VariableBlockSparseAttentionWrapper(workspace(), backend="fa3")
    sizes = (integers([x.shape[2] // n] * n) for x, n in zip((q, k), blocks.shape, strict=True))
    more = {"causal": causal, "sm_scale": 0.125, "q_data_type": q.dtype}
    wrapper.plan(blocks[None], *sizes, 1, 1, DIM, **more)
    return done(wrapper.run(q[0], k[0], v[0]).transpose(0, 1))


def append(new, pool, page=0):
    """Write the tokens at the start of that page, as K and as V."""
    count = len(new)
    places = integers(*[0] * count), integers(*range(count))
    table = integers(page), integers(0, 1), integers(pool.shape[1])
    flashinfer.append_paged_kv_cache(new, new, *places, (pool, pool), *table)
    return None if torch.equal(pool[page, :count], new) else "the tokens are not in their slots"


@fault(control=0.125, trigger=-0.125, of=(ragged, paged))
def negative_scale(attend, scale):
    q, k, v = qkv(1, 2, DIM)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=0.125, trigger=0.0, of=(ragged, paged))
def scale_of_0(attend, scale):
    q, k, v = qkv(1, 2, DIM)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=127, trigger=128)
def empty_tile_overwrites_the_next_lse(extra_queries):
    """A tile of 128 queries that see no key stores -inf for 256, in a race with the next tile."""
    q, k, v = qkv(extra_queries + 82, 82, DIM, heads=256)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa3")
    ends = integers(0, q.shape[2]), integers(0, 82)
    wrapper.plan(*ends, 256, 256, DIM, causal=True, **options(q, 0.125))
    lses = [wrapper.run(*map(tokens, (q, k, v)), return_lse=True)[1] for _ in range(10)]
    lost = [int(each[extra_queries:].isinf().sum()) for each in lses]
    return (
        f"rows that see keys, and have an LSE of -inf, in 10 calls: {lost}" if any(lost) else None
    )


@fault(control=1024, trigger=16384, of=(ragged, paged))
def fp8_sum_stalls(attend, keys):
    """The output stays in the matrix unit's 13 bits from the first key to the last."""
    q, k, v = qkv(1, keys, DIM)
    q, k, v = (each.to(torch.float8_e4m3fn) for each in (q / 32, k, 1 + v.abs()))
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=1, trigger=2)
def fp8_reads_v_with_the_strides_of_k(step):
    """V's tokens lie further apart than K's, so the wrong reads stay inside it."""
    q, k, v = qkv(16, 64, DIM, dtype=torch.float8_e4m3fn)
    k, v = k[:, :, :32], v[:, :, ::step][:, :, :32]
    return error(paged(q, k, v), exact(q, k, v), 0.1)


@fault(control=False, trigger=True, of=(block_sparse, variable_blocks))
def causal_goes_by_the_selected_blocks(attend, above_the_diagonal):
    """A block that causality hides wholly should change nothing."""
    q, k, v = qkv(32, 32, DIM)
    blocks = torch.tensor([[True, above_the_diagonal], [True, True]], device=DEVICE)
    return error(attend(q, k, v, blocks, causal=True), exact(q, k, v, visible=band(q, k)))


@fault(control=True, trigger=False)
def variable_blocks_need_one_block(shown):
    q, k, v = qkv(16, 16, DIM)
    blocks = torch.tensor([[shown]], device=DEVICE)
    return error(variable_blocks(q, k, v, blocks), exact(q, k, v, visible=blocks))


@fault(control=64, trigger=65)
def append_takes_too_many_threads(heads):
    new = torch.randn(1, heads, DIM, device=DEVICE).bfloat16()
    return append(new, new.new_zeros(1, 16, heads, DIM))


@fault(control=2**31, trigger=2**32)
def append_strides_wrap(stride):
    """A stride of 2³² elements becomes 0, so the write stays inside the pool."""
    new = torch.randn(1, 1, DIM, device=DEVICE).bfloat16()
    pool = new.new_zeros(stride + DIM).as_strided((2, 1, 1, DIM), (stride, DIM, DIM, 1))
    return append(new, pool, page=1)


if __name__ == "__main__":
    main(f"flashinfer {flashinfer.__version__}")
