"""The adapters of FlashInfer's fa3 backend, on a stand-in with the library's conventions."""

import importlib
import math
import sys
import types

import pytest
import torch
from judging import judge, tried
from signatures import require_same

from attncheck.kernels import tiled

FOLDER = "attncheck.kernels.adapters.flashinfer"


def compute(plan, q, k, v, descales=(), out=None, **more):
    """On packed queries. The LSE is (tokens, heads), in base 2."""
    assert q.dtype == k.dtype == plan["q_data_type"]
    if descales:
        by_query, *others = descales
        assert [len(x) for x in descales] == [plan["num_qo_heads"], *[plan["num_kv_heads"]] * 2]
        descales = by_query[:: len(by_query) // len(others[0])], *others
        shape = len(more["cu_seqlens_q"]) - 1, -1
        more |= {f"{x}_descale": y.expand(shape) for x, y in zip("qkv", descales, strict=True)}
    left = plan.get("window_left", -1)
    result, lse = tiled.attention(
        q,
        k,
        v,
        scale=plan["sm_scale"],
        causal=plan.get("causal", False),
        window=(None if left == -1 else left, None),
        softcap=plan["logits_soft_cap"],
        **more,
    )
    result = result.to(plan.get("o_data_type", q.dtype))
    return result if out is None else out.copy_(result), lse.mT / math.log(2)


# fmt: off
class Wrapper:
    def __init__(self, float_workspace_buffer, *, backend):
        assert backend == "fa3"


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, *,
        causal, window_left, logits_soft_cap, sm_scale, q_data_type, kv_data_type, o_data_type,
    ):
        self.planned = dict(locals())

    def run(self, q, k, v, *args, out, return_lse):
        plan = self.planned
        assert q.shape[1:] == (plan["num_qo_heads"], plan["head_dim_qk"])
        assert v.shape[1:] == (plan["num_kv_heads"], plan["head_dim_vo"])
        ends = {"cu_seqlens_q": plan["qo_indptr"], "cu_seqlens_k": plan["kv_indptr"]}
        return compute(plan, q, k, v, args, out, **ends)


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert backend == "fa3"
        self.layout = kv_layout

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, *, causal, sm_scale, window_left, logits_soft_cap,
        q_data_type, kv_data_type, o_data_type,
    ):
        self.planned = dict(locals())

    def run(self, q, paged_kv_cache, *args, out, return_lse):
        (k, v), plan = paged_kv_cache, self.planned
        by_token = k if self.layout == "NHD" else k.transpose(1, 2)
        assert by_token.shape[1:] == (plan["page_size"], plan["num_kv_heads"], plan["head_dim_qk"])
        assert k.stride() == v.stride()
        ends, last = plan["paged_kv_indptr"], plan["paged_kv_last_page_len"]
        lengths = get_seq_lens(ends, last, plan["page_size"])
        assert (lengths <= ends.diff() * plan["page_size"]).all(), "it would read another's page"
        pages = {
            "kv_indptr": ends,
            "kv_indices": plan["paged_kv_indices"],
            "kv_last_page_len": lengths - (ends.diff() - 1) * plan["page_size"],
            "page_layout": self.layout.lower(),
        }
        return compute(plan, q, k, v, args, out, cu_seqlens_q=plan["qo_indptr"], **pages)


class BlockSparseAttentionWrapper(Wrapper):
    def plan(
        self, indptr, indices, M, N, R, C, num_qo_heads, num_kv_heads, head_dim, *,
        logits_soft_cap, sm_scale, q_data_type, o_data_type=torch.float16,
    ):
        self.planned = dict(locals())
        assert indptr.dtype == indices.dtype == torch.int32
        assert N % C == 0
        blocks = torch.zeros(len(indptr) - 1, N // C, dtype=torch.bool)
        blocks[torch.repeat_interleave(indptr.diff()), indices] = True
        self.mask = blocks.repeat_interleave(R, 0).repeat_interleave(C, 1)[None, None, :M]

    def run(self, q, k, v, *, return_lse):
        operands = (each.transpose(0, 1)[None] for each in (q, k, v))
        out, lse = compute(self.planned, *operands, mask=self.mask)
        return out[0].transpose(0, 1), lse[0]


class VariableBlockSparseAttentionWrapper(Wrapper):
    def plan(
        self, block_mask_map, block_row_sz, block_col_sz, num_qo_heads, num_kv_heads, head_dim, *,
        logits_soft_cap, sm_scale, q_data_type,
    ):
        self.planned = dict(locals())
        self.mask = torch.stack([
            blocks.repeat_interleave(rows, 0).repeat_interleave(keys, 1)
            for blocks, rows, keys in zip(block_mask_map, block_row_sz, block_col_sz, strict=True)
        ])

    def run(self, q, k, v, *, return_lse):
        out, lse = compute(self.planned, q[None], k[None], v[None], mask=self.mask[None])
        return out[0], lse[0].T


def get_seq_lens(kv_indptr, kv_last_page_len, page_size):
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(append_indptr, seq_lens, nnz):
    sequences = torch.repeat_interleave(append_indptr.diff())
    return sequences, torch.arange(nnz) + (seq_lens - append_indptr[1:])[sequences]


def append_paged_kv_cache(
    append_key, append_value, batch_indices, positions, paged_kv_cache, kv_indices, kv_indptr,
    kv_last_page_len, kv_layout,
):
    for pool, new in zip(paged_kv_cache, (append_key, append_value), strict=True):
        pool = pool if kv_layout == "NHD" else pool.transpose(1, 2)
        pages = kv_indices[kv_indptr[batch_indices] + positions // pool.shape[1]]
        pool[pages, positions % pool.shape[1]] = new
# fmt: on


HOMES = {
    BatchPrefillWithRaggedKVCacheWrapper: "prefill",
    BatchPrefillWithPagedKVCacheWrapper: "prefill",
    BlockSparseAttentionWrapper: "sparse",
    VariableBlockSparseAttentionWrapper: "sparse",
    get_seq_lens: "page",
    get_batch_indices_positions: "page",
    append_paged_kv_cache: "page",
}


@pytest.fixture
def library(monkeypatch):
    found = types.SimpleNamespace(__version__="0.7", **{x.__name__: x for x in HOMES})
    monkeypatch.setitem(sys.modules, "flashinfer", found)
    files = [f"{FOLDER}.{each}" for each in ("hopper", "fa3_prefill", "fa3_sparse")]
    for file in files:
        monkeypatch.delitem(sys.modules, file, raising=False)
    yield found
    for file in files:
        sys.modules.pop(file, None)


def adapter(place):
    file, function = place.split(":")
    return getattr(importlib.import_module(f"{FOLDER}.fa3_{file}"), function)


RAGGED = "heads_q=4 heads_kv=2 seq_q=7,0,3,2 seq_k=12,0,30,2 varlen=packed causal=true scale=0.3"
PAGED = f"{RAGGED} paging=csr page_size=8 window_left=3"
FP8 = "fp8=e4m3fn fp8_operands=qkv"
BLOCKS = "batch=2 heads_q=2 seq_q=21 block_mask=random block_rows=8 block_keys=4 softcap=5"
TYPICAL = {
    "prefill:ragged": f"{RAGGED} head_dim=192 value_dim=128 softcap=5 out_buffer=sliced",
    "prefill:ragged_fp8": f"heads_q=4 heads_kv=2 seq_q=9 {FP8} fp8_scale=head window_left=2",
    "prefill:paged": f"{PAGED} softcap=5 page_layout=hnd dtype=fp16",
    "prefill:paged_fp8": f"{PAGED} {FP8} fp8_scale=tensor",
    "prefill:append": f"{PAGED} append=true page_layout=hnd",
    "sparse:block_sparse": f"{BLOCKS} heads_kv=1 seq_k=24",
    "sparse:variable_blocks": f"{BLOCKS} seq_k=23 layout_k=transposed",
}


@pytest.mark.parametrize("place", TYPICAL)
def test_each_form_passes(library, place):
    result = judge(adapter(place), TYPICAL[place])
    assert result.status == "pass", result.message
    assert not result.unchecked


def test_spare_tokens_are_not_appended(library):
    result = tried(adapter("prefill:append"), TYPICAL["prefill:append"], "spare-room", "inputs")
    assert result.status == "pass", result.message


@pytest.mark.parametrize("place", TYPICAL)
def test_an_ignored_scale_is_rejected(library, place, monkeypatch):
    def unscaled(plan, *arguments, sound=compute, **more):
        return sound(plan | {"sm_scale": 1.0}, *arguments, **more)

    monkeypatch.setitem(globals(), "compute", unscaled)
    assert judge(adapter(place), TYPICAL[place]).status == "fail"


def test_an_append_to_the_slot_before_is_rejected(library):
    def early(*arguments):
        sequences, positions = get_batch_indices_positions(*arguments)
        return sequences, (positions - 1).clamp(min=0)

    library.get_batch_indices_positions = early
    assert judge(adapter("prefill:append"), TYPICAL["prefill:append"]).status == "fail"


@pytest.mark.parametrize(
    ("place", "case"),
    [
        ("prefill:ragged", f"{RAGGED} head_dim=192"),
        ("prefill:ragged_fp8", f"{RAGGED} {FP8} fp8_scale=head"),
        ("prefill:paged_fp8", f"{PAGED} {FP8} fp8_scale=tensor layout_k=sliced"),
        ("sparse:block_sparse", f"{BLOCKS} seq_k=23"),
    ],
)
def test_what_the_library_lacks_is_declined(library, place, case):
    assert judge(adapter(place), case).status == "declined"


@pytest.mark.parametrize(("major", "needs"), [(8, "a Hopper GPU"), (9, None), (10, "a Hopper GPU")])
def test_only_hopper_has_the_backend(library, monkeypatch, major, needs):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert importlib.import_module(f"{FOLDER}.fa3_prefill").NEEDS.get("paged") == needs


@pytest.mark.parametrize("stand_in", HOMES)
def test_the_stand_in_has_the_real_signatures(stand_in):
    module, name = f"flashinfer.{HOMES[stand_in]}", stand_in.__name__
    if not isinstance(stand_in, type):
        require_same(stand_in, module, name)
        return
    for method in ("__init__", "plan", "run"):
        require_same(getattr(stand_in, method), module, f"{name}.{method}")
