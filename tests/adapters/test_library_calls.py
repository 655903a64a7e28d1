"""`watch` reads the calls that the adapters, and servers, make to the libraries' stand-ins."""

import dataclasses
import subprocess
import sys
from unittest import mock

import pytest
import torch
import watched_libraries
from judging import judge
from watched_libraries import adapter, installed

import attncheck
from attncheck.kernels.libraries import entry_points
from attncheck.watching import judging, sample

HEADS = "heads_q=4 heads_kv=2 scale=0.2"
DENSE = f"{HEADS} batch=2 seq_q=9 seq_k=20"
SINGLE = f"{HEADS} seq_q=9 seq_k=20"
LENGTHS = f"{HEADS} seq_q=5,0,9 seq_k=37,3,9"
PACKED = f"{LENGTHS} varlen=packed"
PAGED = f"{PACKED} paging=block_table causal=true"
CSR = f"{PACKED} paging=csr page_size=8"
STEP = f"{HEADS} seq_q=1 seq_k=37,1,20"
ONE = f"{HEADS} batch=2 seq_q=1 seq_k=20"
BAND = "causal=true window_left=4 softcap=2"
MLA = "heads_q=3 heads_kv=1 head_dim=576 value_dim=512 shared_kv=true scale=0.1"
FLASH_MLA = f"{MLA} seq_q=2 seq_k=70,2 paging=block_table page_size=64 causal=true"
HALF = "dtype=fp16"

JUDGED = [
    ("vllm-unified", f"{PAGED} {BAND} sink_logits=true"),
    ("vllm-unified", f"{PAGED} alibi=true num_splits=1"),
    ("vllm-unified", f"{PACKED} paging=block_table window_left=3 window_right=3"),
    ("vllm-unified-fp8", f"{PAGED} fp8=e4m3fn fp8_operands=kv"),
    ("vllm-fa3", f"{PAGED} {BAND} sink_logits=true out_buffer=contiguous"),
    ("vllm-fa3-fp8", f"{PACKED} fp8=e4m3fn fp8_operands=qkv"),
    ("vllm-fa3-mla", f"{MLA} seq_q=2,1 seq_k=20,5 varlen=packed paging=block_table causal=true"),
    ("vllm-flashmla", FLASH_MLA),
    ("vllm-flashmla-fp8", f"{FLASH_MLA} fp8=e4m3fn fp8_operands=qkv"),
    ("sglang-extend", f"{PAGED} {BAND} sink_logits=true"),
    ("sglang-extend", f"{PAGED} tree_mask=random"),
    ("sglang-extend", f"{HEADS} seq_q=5,9 varlen=packed paging=block_table causal=true"),
    ("sglang-extend-unified", f"{PACKED} paging=block_table window_left=3 window_right=3"),
    ("sglang-extend-unified", f"{PAGED} mask=random mask_dims=bqk"),
    ("sglang-decode", f"{STEP} paging=block_table softcap=2 sink_logits=true"),
    ("sglang-decode-mha", f"{STEP} heads_kv=4 paging=block_table fp8=e4m3fn fp8_operands=kv"),
    ("sglang-decode-mla", f"{MLA} seq_q=1 seq_k=20,3 paging=block_table"),
    ("flashinfer-prefill", f"{SINGLE} {BAND}"),
    ("flashinfer-prefill", f"{SINGLE} causal=true mask=random mask_dims=qk"),
    ("flashinfer-decode", f"{HEADS} seq_q=1 seq_k=20 window_left=6"),
    ("flashinfer-ragged", f"{PACKED} {BAND}"),
    ("flashinfer-ragged-fp8", f"{PACKED} fp8=e4m3fn fp8_operands=kv"),
    ("flashinfer-paged", f"{CSR} page_layout=hnd causal=true mask=random mask_dims=bqk"),
    ("flashinfer-batch-decode", f"{STEP} paging=csr window_left=6"),
    ("flashinfer-batch-decode-tc", f"{STEP} paging=csr"),
    ("flashinfer-fa3-ragged", f"{PACKED} causal=true"),
    ("flashinfer-fa3-paged-fp8", f"{CSR} fp8=e4m3fn fp8_operands=qkv"),
    ("sageattention", f"{HEADS} seq_q=70 causal=true"),
    ("sageattention-varlen", f"{HEADS} seq_q=9,20 seq_k=64,20 varlen=packed"),
    ("tilegym-fmha", f"{DENSE} causal=true"),
    ("tilegym-fmha-backward", f"{DENSE} causal=true align=top_left grad=true"),
    ("tilegym-decode", ONE),
    ("tilegym-sink", f"{DENSE} causal=true window_left=4 sink_logits=true"),
    ("tilegym-sink", f"{DENSE} causal=true align=top_left sink_logits=true"),
    ("tilegym-sink-decode", f"{ONE} window_left=6 sink_logits=true"),
    ("tilegym-gemma", f"{DENSE} align=top_left window_left=3 window_right=3 softcap=2"),
    ("tilegym-gemma-decode", f"{ONE} window_left=6 softcap=2"),
    ("tilegym-mla", f"{HEADS} heads_kv=1 seq_q=9 head_dim=192 value_dim=128 causal=true"),
    ("tilegym-mla-decode", f"{MLA} batch=2 seq_q=1 seq_k=20"),
    ("tilegym-mla-decode-split", f"{MLA} batch=2 seq_q=1 seq_k=20"),
    ("aiter-dense", f"{DENSE} bias=normal bias_dims=qk causal=true window_left=2 sink_tokens=3"),
    ("aiter-varlen", f"{PACKED} {BAND} sink_logits=true grad=true"),
    ("aiter-paged", f"{PAGED} page_size=128"),
    ("aiter-triton-mha", f"{HALF} {PACKED} causal=true alibi=true sink_logits=true"),
    ("aiter-triton-unified", f"{HALF} {PAGED} {BAND} fp8=e4m3fn fp8_operands=kv"),
    ("aiter-triton-decode", f"{HALF} {STEP} paging=block_table page_layout=hnd alibi=true"),
    ("flash-attn-2", f"{DENSE} {BAND} alibi=true grad=true"),
    ("flash-attn-2", f"{PAGED} page_size=256"),
    ("flash-attn-3", f"{STEP} paging=block_table fp8=e4m3fn fp8_operands=qkv"),
    ("flash-attn-3", f"{LENGTHS} varlen=padded causal=true"),
    ("flash-attn-4", f"{PACKED} sink_logits=true window_left=3 window_right=1"),
]
COUNTED = [
    ("vllm-unified", f"{PAGED} attention_chunk=8", "chunk_lookback is not read"),
    ("vllm-unified-per-token", f"{PAGED} quantised=kv:int8:1xall", "a scale for each token"),
    ("vllm-fa3", f"{PAGED} cp_world_size=2", "several ranks"),
    (
        "vllm-flashmla-sparse-decode",
        f"{FLASH_MLA} heads_q=64 causal=false mask=topk topk=64",
        "top-k",
    ),
    ("sglang-decode", f"{STEP} paging=block_table fp8=e4m3fn fp8_operands=qkv", "rounds Q"),
    ("sglang-extend", f"{PAGED} fp8=e4m3fn fp8_operands=kv", "a scale or a dtype"),
    ("sglang-extend", f"{PAGED} bidirectional_ranges=prefix", "block_boundaries is not read"),
    ("tilegym-sparse-mla", f"{SINGLE} head_dim=128 causal=true mask=topk topk=16", "top-k"),
    ("aiter-varlen", f"{LENGTHS} varlen=strided", "padded is not read"),
    ("aiter-triton-decode", f"{HALF} {STEP} paging=block_table quantised=kv:e4m3fn:1xall", "token"),
    ("flash-attn-4", f"{LENGTHS} varlen=strided", "gaps between"),
]


@pytest.fixture(autouse=True)
def _sound(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(watched_libraries, "FAULT", [])
    monkeypatch.setattr(judging, "diagnosed", lambda found, _: found.result)  # it takes long


def watched(program):
    with attncheck.watch(every=1, raises=False) as seen:
        program()
    return seen


def through(kernel, case):
    """Watch the adapter's own call, which the harness makes with the case's tensors."""
    fields = {"grad": "false"} | dict(each.split("=") for each in case.split())
    case = " ".join(f"{x}={y}" for x, y in fields.items())
    results = []
    seen = watched(lambda: results.append(judge(kernel, case)))
    assert results[0].status != "declined", results[0].message
    assert results[0].kind != "error", results[0].message
    return seen


def require_counted(seen, reason):
    assert not seen.rows or not any(row.checked for row in seen.rows), seen
    assert reason in repr(seen)


@pytest.mark.parametrize(("name", "case"), JUDGED)
def test_a_call_is_judged_by_the_arithmetic_of_its_adapter(name, case):
    with adapter(name) as kernel:
        with mock.patch.object(judging, "judged", wraps=judging.judged) as judged:
            seen = through(kernel, case)
        assert seen.passed, seen
        assert not seen.report.counts["declined"], seen
        assert ("backward" in {row.phase for row in seen.rows}) == ("grad=true" in case)
        assert all(name.startswith(row.backend) for row in seen.rows)

        declared = dataclasses.replace(kernel.arithmetic)
        if name == "sageattention-varlen":  # the reader takes the mean away itself
            declared = dataclasses.replace(declared, smoothed="none", smoothed_together=False)
        if name == "aiter-triton-mha":  # it declares a GPU's products of fp32
            declared = dataclasses.replace(declared, matmul="ieee")
        assert judged.call_args_list[0].args[1] == declared

        watched_libraries.FAULT.append(True)
        assert through(kernel, case).failures


@pytest.mark.parametrize(("name", "case", "reason"), COUNTED)
def test_what_cannot_be_said_is_counted_with_its_reason(name, case, reason):
    with adapter(name) as kernel:
        require_counted(through(kernel, case), reason)


def test_the_readers_import_no_library_and_no_adapter():
    script = (
        "import sys; from attncheck.kernels.libraries import entry_points, ADAPTERS\n"
        "roots = {x.split(':')[0].split('.')[0] for x in entry_points()} - {'torch'}\n"
        "files = {x.place.split(':')[0] for x in ADAPTERS.values()}\n"
        "ours = {'attncheck.kernels.adapters.' + x for x in files}\n"
        "assert not (roots | ours | {'triton'}) & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_call_to_fla_is_counted():
    places = [each.split(":") for each in entry_points() if each.startswith("fla.")]
    modules = {module: {} for module, _ in places}
    for module, name in places:
        modules[module][name] = lambda q: q
    with installed(modules):
        seen = watched(lambda: [getattr(sys.modules[x], y)(torch.ones(1)) for x, y in places])
    assert seen.report.counts["declined"] == len(places) == 5
    require_counted(seen, "the delta rule")


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).bfloat16()


def whole(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def test_a_padded_step_of_vllm_with_descales_beside_16_bits_is_judged():
    q, (k, v), out = randn(8, 4, 32), randn(2, 5, 16, 2, 32), torch.full((8, 4, 32), torch.nan)
    nothing = dict.fromkeys(("sinks", "alibi_slopes", "mm_prefix_range", "qq_bias", "output_scale"))
    descales = {f"{x}_descale": torch.full((1,), 3.0).expand(3, 2) for x in "qv"}

    def step():
        sys.modules["vllm.v1.attention.ops.triton_unified_attention"].unified_attention(
            *(q, k, v, out.bfloat16()),
            **nothing | descales | {"k_descale": None, "kv_quant_mode": 0, "softcap": 0},
            cu_seqlens_q=whole(0, 4, 5, 5),
            seqused_k=whole(20, 7, 0),
            block_table=whole(3, 1, 4, -1, -1, -1, -1, -1).view(4, 2),
            softmax_scale=0.2,
            causal=True,
            window_size=[9, 0],
            num_par_softmax_segments=1,
        )

    with installed(watched_libraries.vllm()):
        assert watched(step).passed


def test_packed_keys_with_gaps_are_judged():
    q, (k, v) = randn(5, 4, 32), randn(2, 30, 2, 32)
    options = dict.fromkeys(("seqused_q", "q_descale", "k_descale", "v_descale", "softmax_scale"))
    options |= {"causal": True, "window_size": (-2, -1), "softcap": 0.0, "num_splits": 1}

    def call():
        function = sys.modules["flash_attn_interface"].flash_attn_varlen_func
        function(
            q, k, v, whole(0, 2, 5), whole(0, 10, 30), 3, 20, seqused_k=whole(7, 12), **options
        )

    options["softmax_scale"] = 0.2
    with installed(watched_libraries.flash_attention()):
        assert watched(call).passed


class Paged:
    """A paged prefill of FlashInfer, on one pool of both K and V."""

    def __init__(self):
        kind = sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper
        self.wrapper, self.pages = kind(None, "NHD", backend="fa2"), whole(3, 0, 2)
        self.q, self.pool = randn(5, 4, 32), randn(4, 2, 8, 2, 32)
        self.unwatched_plan = self.wrapper.plan

    def plan(self, method=None):
        (method or self.wrapper.begin_forward)(
            *(whole(0, 2, 5), whole(0, 2, 3), self.pages, whole(3, 6), 4, 2, 32, 8),
            **dict.fromkeys(("q_data_type", "kv_data_type"), torch.bfloat16),
            causal=False,
            sm_scale=0.2,
            window_left=-1,
            logits_soft_cap=None,
        )

    def run(self, **options):
        self.wrapper.forward(self.q, self.pool.unbind(1), **options)


@pytest.fixture
def paged():
    with installed(watched_libraries.flashinfer()):
        yield Paged()


def test_the_settings_of_flashinfers_forward_replace_those_of_its_plan(paged):
    seen = watched(lambda: (paged.plan(), paged.run(causal=True, sm_scale=0.4), paged.run()))
    assert seen.passed
    assert seen.report.counts["pass"] == 2


def test_a_plan_from_before_the_watch_is_not_trusted(paged):
    watched(paged.plan)
    require_counted(watched(paged.run), "before the watch")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x.plan(x.unwatched_plan), "its plan was changed"),
        (lambda x: x.pages.copy_(whole(1, 2, 0)), "its plan was changed"),
        (lambda x: vars(x.wrapper).update(_jit_module=object()), "a custom variant"),
        (lambda x: vars(x.wrapper).update(_backend="cudnn"), "its backend, cudnn,"),
        (lambda x: vars(x.wrapper).update(_pos_encoding_mode="ROPE_LLAMA"), "by ROPE_LLAMA"),
        (lambda x: vars(x.wrapper).pop("_causal"), "cannot be read in this release"),
    ],
)
def test_a_wrapper_that_does_something_else_is_counted(paged, change, reason):
    require_counted(watched(lambda: (paged.plan(), change(paged), paged.run())), reason)


def test_a_later_sageattention_is_counted():
    modules = watched_libraries.sageattention()
    modules["sageattention.core"]["sageattn_qk_int8_pv_fp16_triton"] = lambda: None
    with installed(modules):
        core, (q, k, v) = sys.modules["sageattention.core"], randn(3, 1, 2, 64, 64)
        require_counted(watched(lambda: core.sageattn(q, k, v, sm_scale=1)), "a release after")


def test_a_sample_of_sageattentions_sequences_allows_for_the_mean_of_all(monkeypatch):
    monkeypatch.setitem(sample.MOST_ELEMENTS, "cpu", 2**14)
    (q, k, v), ends = randn(3, 128, 1, 64), whole(0, 64, 128)
    k[:64] += 8
    with installed(watched_libraries.sageattention()):
        core = sys.modules["sageattention.core"]
        seen = watched(lambda: core.sageattn_varlen(q, k, v, ends, ends, 64, 64, sm_scale=0.125))
    assert seen.passed, seen


def test_another_backend_of_tilegym_is_counted():
    with installed(watched_libraries.tilegym()):
        ops, (q, k, v) = sys.modules["tilegym.ops"], randn(3, 1, 2, 9, 32)
        seen = watched(lambda: ops.fmha(q, k, v, scaling=0.2, is_causal=True))
    require_counted(seen, "its backend, tilecpp,")
