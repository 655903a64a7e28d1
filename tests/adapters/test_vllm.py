"""The vLLM adapters on a stand-in, and on the Triton source if ATTNCHECK_VLLM_SOURCE names it."""

import functools
import importlib
import os
import sys

import pytest
import torch
import vllm_stand_in
from judging import CPU, judge, tried

import attncheck
from attncheck.kernels.adapters import checkout
from attncheck.kernels.libraries import ADAPTERS
from attncheck.reference.errors import Unavailable

VARIABLE = "ATTNCHECK_VLLM_SOURCE"
SOURCE = os.environ.get(VARIABLE)
HEADS = "heads_q=6 heads_kv=2 scale=0.1"
MIXED = f"{HEADS} seq_q=9,0,1 seq_k=40,5,17 varlen=packed"
PAGED = f"{MIXED} paging=block_table causal=true"
DRAFTS = f"{HEADS} batch=2 seq_q=5 seq_k=70 causal=true"
MLA = "heads_kv=1 head_dim=576 value_dim=512 shared_kv=true scale=0.1"
DENSE = f"{MLA} heads_q=3 seq_q=2 seq_k=70,1,0 paging=block_table page_size=64 causal=true"
DENSE_FP8 = DENSE.replace("70,1,0", "70,1")
DECODE = f"{MLA} heads_q=64 seq_q=2 seq_k=100,9,0 paging=block_table mask=topk topk=64"
PREFILL = f"{MLA} heads_q=8 seq_q=3,0,2,1 seq_k=150,4,9,0 varlen=packed mask=topk topk=128"


def forget_vllm():
    for name in [*sys.modules]:
        if name.partition(".")[0] == "vllm" or name.startswith("attncheck.kernels.adapters.vllm."):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _own_modules():
    forget_vllm()
    yield
    forget_vllm()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vllm_stand_in.write_checkout(path := tmp_path_factory.mktemp("checkout"))
    return path


@pytest.fixture
def load(folder, monkeypatch):
    """Gives an adapter with a GPU's claims. `change` alters the keywords of the library's calls."""
    monkeypatch.setenv(VARIABLE, str(folder))
    monkeypatch.setattr(checkout, "INTERPRETED", False)
    monkeypatch.setattr(checkout, "TRITON_DTYPES", ("bf16", "fp16"))
    for name, operators in vllm_stand_in.OPERATORS.items():
        monkeypatch.setattr(torch.ops, name, operators, raising=False)

    def adapter(name, function=None, change=None):
        for module in (x for x in vllm_stand_in.MODULES.values() if function in x):
            monkeypatch.setitem(module, function, change(module[function]))
        file, _, kernel = ADAPTERS[f"vllm-{name}"].place.partition(":")
        return getattr(importlib.import_module(f"attncheck.kernels.adapters.{file}"), kernel)

    return adapter


def with_keywords(**changes):
    return lambda function: lambda *args, **given: function(*args, **given | changes)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("unified", f"{PAGED} window_left=3 softcap=1 sink_logits=true append=true"),
        ("unified", f"{PAGED} attention_chunk=7 alibi=true out_dtype=e4m3fn"),
        ("unified", f"{PAGED} window_left=3 bidirectional_ranges=spans out_buffer=sliced"),
        ("unified", f"{MIXED} window_left=3 window_right=3"),
        ("unified", f"{PAGED} window_left=3 sink_tokens=2"),
        ("unified", f"{DRAFTS} tree_mask=binary num_splits=4 head_dim=40"),
        ("unified", "seq_q=3 seq_k=20,0,1 paging=block_table causal=true append=true"),
        ("unified-fp8", f"{PAGED} append=true dtype=fp16"),
        ("unified-fp8", f"{PAGED} fp8=e4m3fn fp8_operands=qkv"),
        ("unified-per-token", f"{PAGED} append=true"),
        ("unified-per-token", f"{PAGED} append=true quantised=kv:e4m3fn:1xall"),
        ("unified-int4", f"{PAGED} window_left=3 softcap=1 sink_logits=true"),
        ("merge", "batch=2 heads_q=3 seq_q=9 seq_k=7 causal=true num_splits=2"),
        ("merge-cuda", "batch=2 heads_q=3 seq_q=9 seq_k=7 causal=true num_splits=2"),
        ("fa3", f"{MIXED} window_left=3 window_right=1 softcap=1 value_dim=256"),
        ("fa3", f"{PAGED} sink_logits=true append=true out_buffer=sliced"),
        ("fa3", f"{PAGED} cp_world_size=3 cp_rank=1"),
        ("fa3-fp8", f"{MIXED} fp8=e4m3fn fp8_operands=qkv fp8_scale=head"),
        ("fa3-fp8", f"{PAGED} append=true"),
        ("fa3-mla", f"{MLA} heads_q=3 seq_q=2 seq_k=30,9 paging=block_table causal=true"),
        ("flashmla", f"{DENSE} out_buffer=contiguous"),
        ("flashmla-fp8", DENSE_FP8),
        ("flashmla-sparse-decode", DECODE),
        ("flashmla-sparse-decode", f"{DECODE} sink_logits=true"),
        ("flashmla-sparse-prefill", PREFILL),
        ("flashmla-sparse-prefill", f"{PREFILL} sink_logits=true out_buffer=offset"),
    ],
)
def test_an_adapter_passes(load, name, case):
    result = judge(load(name), case)
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("name", "case"), [("unified", f"{PAGED} append=true"), ("flashmla-sparse-prefill", PREFILL)]
)
def test_spare_rows_get_no_slot_of_a_real_one(load, name, case):
    result = tried(load(name), case, "spare-room")
    assert result.status == "pass", result.message


def swapped(merge):
    return lambda out, a, a_lse, b, b_lse, lse: merge(out, a, b_lse, b, a_lse, lse)


def shifted(write):
    return lambda *given: write(*given[:4], given[4] + 1, *given[5:])


@pytest.mark.parametrize(
    ("name", "case", "function", "change"),
    [
        ("unified", f"{PAGED} attention_chunk=7", "unified_attention", {"chunk_lookback": -1}),
        ("unified", f"{DRAFTS} tree_mask=binary", "unified_attention", {"qq_bias": None}),
        ("unified", f"{PAGED} append=true", "triton_reshape_and_cache_flash", shifted),
        ("unified-fp8", PAGED, "unified_attention", {"v_descale": torch.ones(1)}),
        ("unified-per-token", PAGED, "unified_attention", {"causal": False}),
        ("unified-int4", f"{PAGED} softcap=1", "_launch_packed_attn", {"softcap": 0}),
        ("merge", "seq_q=9 num_splits=2", "merge_attn_states", swapped),
        ("fa3", f"{PAGED} sink_logits=true", "flash_attn_varlen_func", {"s_aux": None}),
        ("fa3-fp8", PAGED, "flash_attn_varlen_func", {"causal": False}),
        ("flashmla", DENSE, "flash_mla_with_kvcache", {"causal": False}),
        ("flashmla-fp8", DENSE_FP8, "flash_mla_with_kvcache_fp8", {"descale_k": torch.ones(1)}),
        ("flashmla-sparse-decode", DECODE, "flash_mla_with_kvcache", {"softmax_scale": 0.04}),
        (
            "flashmla-sparse-prefill",
            f"{PREFILL} sink_logits=true",
            "flash_mla_sparse_fwd",
            {"attn_sink": None},
        ),
    ],
)
def test_a_broken_library_is_rejected(load, name, case, function, change):
    change = change if callable(change) else with_keywords(**change)
    result = judge(load(name, function, change), case)
    assert result.failed
    assert result.kind != "error", result.message


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("unified", f"{MIXED} window_left=3"),
        ("unified", f"{MIXED} alibi=true"),
        ("unified", f"{PAGED} attention_chunk=7 window_left=3"),
        ("unified", f"{DRAFTS} tree_mask=random"),
        ("unified", f"{PAGED} append=true layout_k=sliced"),
        ("fa3", f"{PAGED} sink_logits=true dtype=fp16"),
        ("fa3", f"{PAGED} cp_world_size=2 window_left=3"),
        ("fa3", f"{PAGED} head_dim=128 value_dim=64"),
        ("fa3", "heads_q=65537 seq_q=1 head_dim=8 num_splits=2"),
        ("flashmla-fp8", DENSE),
    ],
)
def test_what_the_library_cannot_be_asked_is_declined(load, name, case):
    assert judge(load(name), case).status == "declined"


def with_late_zero_points(q, k, v, *, scale, k_scales, v_scales, k_zero_points, v_zero_points):
    """As the INT4 kernel does it on a GPU, where a product of float32 matrices is in TF32."""
    k, v = (torch.stack([x & 15, x >> 4], -1).flatten(-2).float() for x in (k, v))
    scores = q.float() @ k.mT - q.float().sum(-1, keepdim=True) * k_zero_points.mT
    weights = (scores * scale * k_scales.mT).softmax(-1) * v_scales.mT
    cut = (weights.view(torch.int32) & -(2**13)).view(torch.float32)
    return (cut @ v - weights @ v_zero_points).to(q.dtype)


def test_zero_points_that_are_taken_away_late_need_their_declaration(load):
    declared, case = load("unified-int4").declarations, "dtype=fp16 values=peaked"
    late = attncheck.kernel(
        with_late_zero_points, quantised=declared["quantised"], arithmetic=declared["arithmetic"]
    )
    assert judge(late, case).status == "pass"
    assert judge(attncheck.kernel(late, arithmetic=attncheck.Arithmetic()), case).failed

    @functools.wraps(late)
    def off_by_a_tenth(q, k, v, *, v_zero_points, **given):
        return late(q, k, v, v_zero_points=v_zero_points + 0.1, **given)

    assert judge(attncheck.kernel(off_by_a_tenth), case).failed


def test_a_checkout_is_told_by_its_kernels_files(load, folder):
    before = load("merge").versions
    with (folder / "vllm/v1/attention/ops/triton_merge_attn_states.py").open("a") as file:
        file.write("# Changed.\n")
    forget_vllm()
    assert before["vllm"] == "unknown"
    assert before["vllm_kernels"] != load("merge").versions["vllm_kernels"]


def test_a_package_that_does_not_import_says_how_to_do_without(folder, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(Unavailable, match=f"the engine is not built.*{VARIABLE}"):
        ADAPTERS["vllm-unified"](CPU)


def test_kernels_that_vllm_has_left_without_triton_are_not_run(load, monkeypatch):
    module = vllm_stand_in.MODULES["v1.attention.ops.triton_merge_attn_states"]
    monkeypatch.setitem(module, "triton", type("TritonPlaceholder", (), {})())
    with pytest.raises(ImportError, match="switched Triton off"):
        load("merge")


@pytest.mark.skipif(not SOURCE, reason=f"needs {VARIABLE}")
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("unified", f"{PAGED} window_left=3 softcap=1 sink_logits=true append=true"),
        ("unified", f"{PAGED} window_left=3 sink_tokens=2"),
        ("unified", f"{DRAFTS} attention_chunk=7 alibi=true num_splits=2"),
        ("unified", "seq_q=20 causal=true tree_mask=random bidirectional_ranges=prefix"),
        ("unified-fp8", PAGED),
        ("unified-per-token", f"{PAGED} append=true"),
        ("unified-int4", PAGED),
        ("merge", "batch=2 heads_q=3 seq_q=9 seq_k=7 causal=true num_splits=2"),
    ],
)
def test_the_real_triton_kernels_pass(name, case, device):
    dtype = "bf16" if device.type == "cuda" else "fp16"
    result = judge(f"vllm-{name}", f"{case} dtype={dtype}", device)
    assert result.status == "pass", result.message
