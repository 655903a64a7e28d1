"""The faults that attncheck finds in FlashInfer's fa2 backend. See showing.py for how to run it."""

import flashinfer
import torch
from showing import band, error, exact, far_apart, fault, main, qkv


def tokens(tensor):
    return tensor[0].transpose(0, 1)


def ends(length):
    return torch.tensor([0, length], dtype=torch.int32, device="cuda")


def workspace():
    return torch.zeros(2**27, dtype=torch.uint8, device="cuda")


def paged_plan(q, k):
    """The sizes of one sequence. Its pages hold 16 keys, unless it is shorter."""
    count, size = max(k.shape[2] // 16, 1), min(k.shape[2], 16)
    pages = ends(count), torch.arange(count).to(ends(0)), ends(size)[1:]
    return *pages, q.shape[1], k.shape[1], 64, size


def pools(k, v):
    return tuple(x[0].unflatten(1, (-1, min(x.shape[2], 16))).transpose(0, 1) for x in (k, v))


def plan_options(q, k, scale, causal, left):
    dtypes = {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    return {"sm_scale": scale, "causal": causal, "window_left": left, **dtypes}


def prefill(q, k, v, scale=0.125, causal=False):
    options = {"sm_scale": scale, "causal": causal, "backend": "fa2"}
    out = flashinfer.single_prefill_with_kv_cache(*map(tokens, (q, k, v)), **options)
    return out.transpose(0, 1)[None]


def ragged(q, k, v, scale=0.125, causal=False, left=-1, **descales):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa2")
    sizes = ends(q.shape[2]), ends(k.shape[2]), q.shape[1], k.shape[1], 64
    wrapper.plan(*sizes, **plan_options(q, k, scale, causal, left))
    return done(wrapper.run(*map(tokens, (q, k, v)), **descales))


def paged(q, k, v, scale=0.125, causal=False, left=-1, **descales):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "HND", backend="fa2")
    wrapper.plan(ends(q.shape[2]), *paged_plan(q, k), **plan_options(q, k, scale, causal, left))
    return done(wrapper.run(tokens(q), pools(k, v), **descales))


def sinks(q, k, v, scale=0.125, causal=False, left=-1):
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        workspace(), "HND", backend="fa2", head_dim_qk=64, head_dim_vo=64, window_left=left
    )
    wrapper.plan(ends(q.shape[2]), *paged_plan(q, k), **plan_options(q, k, scale, causal, left))
    weightless = torch.full((q.shape[1],), -30.0, device="cuda")
    return done(wrapper.run(tokens(q), pools(k, v), weightless, scale))


def decode(q, k, v, scale=0.125):
    k, v = tokens(k).contiguous(), tokens(v).contiguous()
    out = flashinfer.single_decode_with_kv_cache(q[0, :, 0], k, v, sm_scale=scale)
    return out[None, :, None]


def batch_decode(q, k, v, scale=0.125, **options):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "HND", **options)
    wrapper.plan(*paged_plan(q, k), sm_scale=scale, q_data_type=q.dtype)
    return done(wrapper.run(tokens(q), pools(k, v)))


def tensor_cores(q, k, v, scale=0.125):
    return batch_decode(q, k, v, scale, use_tensor_cores=True, backend="fa2")


def done(out):
    torch.cuda.synchronize()  # before the wrapper's pinned memory is freed
    return out.transpose(0, 1)[None]


PREFILLS = prefill, ragged, paged, sinks
ALL = *PREFILLS, tensor_cores, decode, batch_decode


@fault(control=0.125, trigger=-0.125, of=(prefill, ragged, paged, tensor_cores))
def scale_of_0_or_less(attend, scale):
    q, k, v = qkv(1, 2)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=0.01, trigger=0.0001, of=(prefill, ragged, paged, tensor_cores))
def small_scale_shows_hidden_keys(attend, scale):
    """They score -50,000 before the scale. Here they are those that fill the tile."""
    q, k, v = qkv(1, 2)
    return error(attend(q, k, v, scale), exact(q, k, v, scale))


@fault(control=1.0, trigger=2**-13)
def fp8_descale_shows_hidden_keys(descale):
    """The descale joins the scale. This one brings K to the top of e5m2's range."""
    q, k, v = qkv(1, 2)
    k, v = (k / descale).to(torch.float8_e5m2), v.to(torch.float8_e5m2)
    return error(paged(q, k, v, k_scale=descale), exact(q, k.double() * descale, v))


@fault(control=-1, trigger=-8192, of=(prefill, ragged, paged, tensor_cores, decode, batch_decode))
def low_scores_lose_to_the_mask(attend, level):
    q, k, v = qkv(1, 2)
    q[:], k[:] = 1, level
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=128, trigger=512, of=(ragged, paged, sinks))
def empty_rows_attend_anyway(attend, queries):
    q, k, v = qkv(queries, 128)
    return error(attend(q, k, v, causal=True), exact(q, k, v, visible=band(q, k)))


@fault(control=True, trigger=False, of=(ragged, paged, sinks))
def window_loses_keys_unless_causal(attend, causal):
    q, k, v = qkv(1024, 1024)
    visible = band(q, k, 16, 0 if causal else None)
    return error(attend(q, k, v, causal=causal, left=16), exact(q, k, v, visible=visible))


@fault(control=1.0, trigger=0.5)
def ragged_ignores_descales(descale):
    q, k, v = qkv(2, 2)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    got = ragged(q, k, v, k_scale=descale, v_scale=descale)
    return error(got, exact(q, k.double() * descale, v.double() * descale))


@fault(control=2**29, trigger=2**30, of=(*PREFILLS, batch_decode, tensor_cores))
def head_offsets_wrap(attend, stride):
    q, k, v = far_apart(qkv(1, 2, heads=5), 1, stride)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=2**22, trigger=2**23, of=(prefill, ragged))
def token_offsets_wrap(attend, stride):
    q, k, v = far_apart(qkv(640, 640), 2, stride)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=65535, trigger=65536, of=ALL)
def too_many_heads(attend, heads):
    q, k, v = qkv(1, 2, heads=heads)
    return error(attend(q, k, v), exact(q, k, v))


@fault(control=128, trigger=129)
def merge_takes_too_many_threads(heads):
    state = torch.randn(1, heads, 64, device="cuda").bfloat16(), torch.zeros(1, heads).cuda()
    return error(flashinfer.merge_state(*state, *state)[0], state[0])


@fault(control=256, trigger=257)
def decode_divides_by_zero(keys):
    q, k, v = qkv(1, keys, heads=4096)
    return error(decode(q, k, v), exact(q, k, v))


if __name__ == "__main__":
    main(f"flashinfer {flashinfer.__version__}")
