"""The FlashInfer adapters, on a stand-in that follows the library's conventions."""

import importlib.util
import math
import sys
import types
from pathlib import Path

import pytest
import torch
from judging import judge, tried
from signatures import require_same

from attncheck.kernels import adapters, tiled


def compute(q, k, v, lengths, plan, k_scale=None, v_scale=None, **more):
    """On packed queries. The LSE is (tokens, heads), in base 2, and finite in an empty row."""
    flat, left, mask = plan.get("custom_mask"), plan["window_left"], None
    if flat is not None:
        mask = torch.zeros(len(lengths[0]), 1, *map(max, lengths), dtype=torch.bool)
        parts = flat.flatten().split([rows * keys for rows, keys in zip(*lengths, strict=True)])
        for each, part, rows, keys in zip(mask, parts, *lengths, strict=True):
            each[0, :rows, :keys] = part.view(rows, keys)
    out, lse = tiled.attention(
        q,
        k,
        v,
        scale=plan["sm_scale"] * (k_scale or 1),
        causal=plan.get("causal", False) and mask is None,
        window=(None if left == -1 else left, None),
        softcap=plan["logits_soft_cap"],
        mask=mask,
        cu_seqlens_q=torch.tensor([0, *lengths[0]]).cumsum(0).int(),
        **more,
    )
    return out * (v_scale or 1), (lse.T / math.log(2)).clamp(min=-5e4).contiguous()


def over_pages(wrapper, q, cache, *scales, **more):
    (k, v), plan = cache, wrapper.planned
    lengths_q, indptr, indices, last, heads_q, heads_kv, dim, page = wrapper.sizes
    assert (q.dtype, k.dtype) == (plan["q_data_type"], plan["kv_data_type"])
    assert q.shape == (sum(lengths_q), heads_q, dim)
    assert k.shape[1:3] == {"NHD": (page, heads_kv), "HND": (heads_kv, page)}[wrapper.layout]
    if k.stride() != v.stride():
        raise RuntimeError(wrapper.unequal_strides)
    lengths = lengths_q, ((indptr.diff() - 1) * page + last).tolist()
    more |= {"kv_indptr": indptr, "kv_indices": indices, "kv_last_page_len": last}
    return compute(q, k, v, lengths, plan, *scales, page_layout=wrapper.layout.lower(), **more)


# fmt: off
def single_prefill_with_kv_cache(
    q, k, v, *, custom_mask, causal=False, sm_scale, window_left=-1, logits_soft_cap=None, backend,
    return_lse,
):
    assert (backend, return_lse) == ("fa2", True)
    assert custom_mask is None or custom_mask.shape == (len(q), len(k))
    if causal and custom_mask is None and len(q) > len(k):
        raise RuntimeError("kv_len must be greater than or equal to qo_len, got kv_len")
    ends = torch.tensor([0, len(k)], dtype=torch.int32)
    return compute(q, k, v, ([len(q)], [len(k)]), locals(), cu_seqlens_k=ends)


def single_decode_with_kv_cache(
    q, k, v, *, use_tensor_cores, window_left, logits_soft_cap, sm_scale, return_lse,
):
    assert all(each.is_contiguous() for each in (q, k, v))
    ends = torch.tensor([0, len(k)], dtype=torch.int32)
    out, lse = compute(q[None].float(), k, v, ([1], [len(k)]), locals(), cu_seqlens_k=ends)
    return out[0].to(q.dtype), lse[0]


def merge_state(v_a, s_a, v_b, s_b):
    share = torch.sigmoid((s_a - s_b) * math.log(2))[..., None]
    return (share * v_a + (1 - share) * v_b).to(v_a.dtype), torch.logaddexp2(s_a, s_b)


class BatchPrefillWithRaggedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, *, backend):
        assert backend == "fa2"

    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, *, custom_mask=None,
        causal, window_left, logits_soft_cap, sm_scale, q_data_type, kv_data_type,
    ):
        self.planned = dict(locals())

    def run(self, q, k, v, *, k_scale=None, v_scale=None, return_lse):
        plan = self.planned
        assert (q.dtype, k.dtype) == (plan["q_data_type"], plan["kv_data_type"])
        assert q.shape[1:] == (plan["num_qo_heads"], plan["head_dim_qk"])
        assert k.shape[1] == plan["num_kv_heads"]
        lengths = [plan[each].diff().tolist() for each in ("qo_indptr", "kv_indptr")]
        return compute(q, k, v, lengths, plan, k_scale, v_scale, cu_seqlens_k=plan["kv_indptr"])


class BatchPrefillWithPagedKVCacheWrapper:
    unequal_strides = "Check failed: k/v strides differs at 0"

    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert backend == "fa2"
        self.layout = kv_layout

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, *, custom_mask=None, causal, sm_scale, window_left,
        logits_soft_cap, q_data_type, kv_data_type,
    ):
        self.planned = dict(locals())
        self.sizes = (
            qo_indptr.diff().tolist(), paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len,
            num_qo_heads, num_kv_heads, head_dim_qk, page_size,
        )

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, return_lse):
        return over_pages(self, q, paged_kv_cache, k_scale, v_scale)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(
        self, float_workspace_buffer, kv_layout, *, backend, q_data_type, kv_data_type,
        head_dim_qk, head_dim_vo, window_left,
    ):
        super().__init__(float_workspace_buffer, kv_layout, backend=backend)
        self.built = q_data_type, kv_data_type, head_dim_qk, head_dim_vo, window_left

    def run(self, q, cache, sink, sm_scale, *, return_lse):
        k, v = cache
        assert self.built == (q.dtype, k.dtype, q.shape[2], v.shape[3], self.planned["window_left"])
        self.planned["sm_scale"] = sm_scale
        return over_pages(self, q, cache, sink_logits=sink)


class BatchDecodeWithPagedKVCacheWrapper:
    unequal_strides = "Check failed: k_strides[i] == v_strides[i] (1 vs. 2)"

    def __init__(self, float_workspace_buffer, kv_layout, *, use_tensor_cores, backend):
        assert backend == "fa2"
        self.layout = kv_layout

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, *,
        window_left, logits_soft_cap, q_data_type, kv_data_type, sm_scale,
    ):
        self.planned = dict(locals())
        self.sizes = (
            [1] * len(last_page_len), indptr, indices, last_page_len, num_qo_heads, num_kv_heads,
            head_dim, page_size,
        )

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, return_lse):
        assert q.dtype == self.planned["q_data_type"]
        self.planned["q_data_type"] = torch.float32  # so that the weights are not rounded
        out, lse = over_pages(self, q.float(), paged_kv_cache, k_scale)
        return out.to(q.dtype) * (v_scale or 1), lse
# fmt: on


HOMES = {
    single_prefill_with_kv_cache: "prefill",
    single_decode_with_kv_cache: "decode",
    merge_state: "cascade",
    BatchPrefillWithRaggedKVCacheWrapper: "prefill",
    BatchPrefillWithPagedKVCacheWrapper: "prefill",
    BatchAttentionWithAttentionSinkWrapper: "attention",
    BatchDecodeWithPagedKVCacheWrapper: "decode",
}


def adapter(place, **replaced):
    """Loaded over the stand-in, with some names replaced, or removed by None."""
    names = {each.__name__: each for each in HOMES} | replaced
    library = types.SimpleNamespace(__version__="0.6", **{x: y for x, y in names.items() if y})
    file, function = place.split(":")
    path = Path(adapters.__file__).parent / f"flashinfer/{file}.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flashinfer", library)
        spec.loader.exec_module(module)
    module._WORKSPACE_BYTES = 16
    return getattr(module, function)


HEADS = "heads_q=4 heads_kv=2"
SINGLE = f"{HEADS} seq_q=9 seq_k=20"
RAGGED = f"{HEADS} seq_q=7,0,3,2 seq_k=12,5,30,0 varlen=packed"
PAGED = f"{RAGGED} paging=csr page_size=8"
DECODE = f"{HEADS} seq_q=1 batch=3 seq_k=21 paging=csr page_size=8"
SCORES = "window_left=3 softcap=5 scale=0.3"
MASK = "mask=random mask_dims=bqk causal=true"
TYPICAL = {
    "single:prefill": f"{SINGLE} {SCORES} causal=true",
    "single:decode": f"{HEADS} seq_q=1 seq_k=20 {SCORES}",
    "single:merge_state": f"{SINGLE} scale=0.3",
    "batch_prefill:ragged": f"{RAGGED} {SCORES} causal=true",
    "batch_prefill:ragged_fp8": f"{RAGGED} {SCORES} fp8=e5m2",
    "batch_prefill:paged": f"{PAGED} {SCORES} page_layout=hnd",
    "batch_prefill:paged_fp8": f"{PAGED} {SCORES} fp8=e4m3fn dtype=fp16",
    "batch_prefill:sinks": f"{PAGED} sink_logits=true causal=true window_left=3 scale=0.3",
    "batch_decode:decode": f"{DECODE} {SCORES}",
    "batch_decode:tensor_cores": f"{DECODE} {SCORES} page_layout=hnd",
    "batch_decode:fp8": f"{DECODE} {SCORES} fp8=e4m3fn",
}


@pytest.mark.parametrize(
    ("place", "case"),
    [
        *TYPICAL.items(),
        ("single:prefill", f"{SINGLE} {MASK} window_left=0"),
        ("single:prefill", f"{SINGLE} mask=block mask_dims=k layout_k=transposed"),
        ("single:merge_state", f"{HEADS} seq_q=30 seq_k=21 causal=true"),
        ("single:merge_state", f"{SINGLE} {MASK}"),
        ("batch_prefill:ragged", f"{RAGGED} {MASK}"),
        ("batch_prefill:paged", f"{PAGED} {MASK} layout_k=fused layout_v=fused"),
        ("batch_prefill:paged", f"{PAGED} mask=document mask_dims=qk"),
    ],
)
def test_each_form_passes(place, case):
    result = judge(adapter(place), case)
    assert result.status == "pass", result.message
    assert not result.unchecked


@pytest.mark.parametrize("place", ["single:decode", "batch_prefill:sinks", "batch_decode:fp8"])
def test_the_trials_keep_to_what_the_library_takes(place):
    result = tried(adapter(place), TYPICAL[place], "invariance", "memory", "state")
    assert result.status == "pass", result.message


@pytest.mark.parametrize("place", TYPICAL)
def test_a_natural_logarithm_is_rejected(place, monkeypatch):
    def natural(*arguments, sound=compute, **more):
        out, lse = sound(*arguments, **more)
        return out, lse * math.log(2)

    monkeypatch.setitem(globals(), "compute", natural)
    assert judge(adapter(place), TYPICAL[place]).status == "fail"


@pytest.mark.parametrize(
    ("place", "case"),
    [
        ("single:prefill", "seq_q=9 seq_k=8 causal=true"),
        ("batch_prefill:paged", f"{PAGED} layout_k=sliced"),
        ("batch_decode:decode", f"{DECODE} layout_v=sliced"),
    ],
)
def test_what_the_library_refuses_is_declined(place, case):
    assert judge(adapter(place), case).status == "declined"


@pytest.mark.parametrize("place", ["single:prefill", "batch_prefill:paged", "batch_decode:decode"])
def test_another_error_is_a_failure(place, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("Invalid configuration")

    monkeypatch.setitem(globals(), "compute", broken)
    assert judge(adapter(place), TYPICAL[place]).status == "fail"


def test_the_rocm_port_is_asked_only_for_what_it_has(monkeypatch):
    class Decode(BatchDecodeWithPagedKVCacheWrapper):
        def __init__(self, float_workspace_buffer, kv_layout, *, use_tensor_cores):
            self.layout = kv_layout

    monkeypatch.setattr(torch.version, "hip", "6.4")
    port = {
        "BatchDecodeWithPagedKVCacheWrapper": Decode,
        "BatchAttentionWithAttentionSinkWrapper": None,
        "merge_state": None,
    }
    assert judge(adapter("batch_decode:fp8", **port), f"{DECODE} fp8=e4m3fnuz").status == "pass"
    for place in ("single:merge_state", "batch_prefill:sinks", "batch_prefill:paged_fp8"):
        assert judge(adapter(place, **port), TYPICAL[place]).status == "declined"


@pytest.mark.parametrize("stand_in", HOMES)
def test_the_stand_in_has_the_real_signatures(stand_in):
    module, name = f"flashinfer.{HOMES[stand_in]}", stand_in.__name__
    if not isinstance(stand_in, type):
        require_same(stand_in, module, name)
        return
    inherits = stand_in is BatchAttentionWithAttentionSinkWrapper
    for method in ["__init__"] if inherits else ["__init__", "plan", "run"]:
        require_same(getattr(stand_in, method), module, f"{name}.{method}")
