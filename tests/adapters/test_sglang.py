"""The SGLang adapters, on a stand-in that reads its arguments as release 1.0.1 does."""

import contextlib
import importlib
import itertools
import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from judging import judge, tried

from attncheck import Case
from attncheck.kernels.adapters import checkout
from attncheck.kernels.libraries import ADAPTERS
from attncheck.suites import suite
from attncheck.suites.fitting import fitted

pytest.importorskip("triton")
VARIABLE, FOLDER = "ATTNCHECK_SGLANG_SOURCE", "attncheck.kernels.adapters.sglang"
KERNELS = "sglang.kernels.ops.attention"


def spans(indptr):
    return [slice(*each) for each in itertools.pairwise(indptr.tolist())]


def attended(q, k, v, visible, scale, cap, sinks):
    """Each operand is (tokens, heads, dim)."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * scale
    scores = (cap * (scores / cap).tanh() if cap > 0 else scores).masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(2)
    lse = lse if sinks is None else lse.logaddexp(sinks[:, None])
    return torch.einsum("hij,jhd->ihd", (scores - lse[..., None]).exp().nan_to_num(0), v), lse.T


def seen(prefix, new, causal, window, custom, ends=None):
    """A custom mask replaces causality and the boundaries, and a window comes on top."""
    rows, keys = prefix + torch.arange(new)[:, None], torch.arange(prefix + new)
    visible = (keys <= rows) | (not causal)
    if ends is not None and ends[0] >= 0:
        visible |= (keys < ends[0]) | ((rows >= ends[0]) & (keys < ends[1]))
    visible = visible if custom is None else custom.view(visible.shape).clone()
    if window > 0:
        visible &= (rows - keys <= window) & ((keys - rows <= window) | causal)
    return visible


def extend_attention_fwd(q, k, v, o, k_buffer, v_buffer, qo_indptr, kv_indptr, slots, *rest, **x):
    custom_mask, is_causal, mask_indptr, _, k_scale, v_scale = rest
    assert q.dtype == k.dtype == v.dtype
    if not x["bf16_dot"]:
        assert torch.equal(q, q.to(k_buffer.dtype).to(q.dtype))
    for n, (new, old) in enumerate(zip(spans(qo_indptr), spans(kv_indptr), strict=True)):
        keys = torch.cat([k_buffer[slots[old]].float() * k_scale, k[new]])
        values = torch.cat([v_buffer[slots[old]].float() * v_scale, v[new]])
        sizes, custom = (len(slots[old]), len(q[new])), None
        if custom_mask is not None:
            custom = custom_mask[spans(mask_indptr)[n]].view(sizes[1], sum(sizes)).clone()
            custom[:, : sizes[0]] |= x["skip_prefix_custom_mask"]
        ends = None if x["block_boundaries"] is None else x["block_boundaries"][n]
        visible = seen(*sizes, is_causal, x["sliding_window_size"], custom, ends)
        options = x["sm_scale"], x["logit_cap"], x["sinks"]
        o[new], x["lse_extend"][new] = attended(q[new], keys, values, visible, *options)


def extend_attention_fwd_unified(q, o, k_buffer, v_buffer, k_scale, v_scale, *rest, **x):
    qo_indptr, kv_indptr, slots, prefixes, _ = rest
    for n, (new, own) in enumerate(zip(spans(qo_indptr), spans(kv_indptr), strict=True)):
        k, v = k_buffer[slots[own]].float() * k_scale, v_buffer[slots[own]].float() * v_scale
        custom = None if x["custom_mask"] is None else x["custom_mask"][spans(x["mask_indptr"])[n]]
        visible = seen(prefixes[n], len(q[new]), x["is_causal"], x["sliding_window_size"], custom)
        options = x["sm_scale"], x["logit_cap"], x["sinks"]
        o[new], x["lse"][new] = attended(q[new], k, v, visible, *options)


def decode_attention_fwd(q, k_buffer, v_buffer, o, kv_indptr, slots, parts, lses, *rest, **x):
    splits, most, scale, k_scale, v_scale = rest
    assert parts.shape == (*lses.shape, o.shape[2]) == (*o.shape[:2], most, o.shape[2])
    assert splits.max() <= most
    v_buffer = k_buffer[..., : o.shape[2]] if x["has_mla"] else v_buffer
    for n, own in enumerate(spans(kv_indptr)):
        k, v = k_buffer[slots[own]].float() * k_scale, v_buffer[slots[own]].float() * v_scale
        given = q[n, None], k, v, torch.tensor(True), scale, x["logit_cap"]
        o[n], x["lse_out"][n] = attended(*given, x["sinks"])[0], attended(*given, None)[1]


def merge_state_triton(first, first_lse, second, second_lse, **x):
    assert all(each.is_contiguous() for each in (first, first_lse, second, second_lse))
    lses = torch.stack([first_lse, second_lse]) * x.get("unit", 1)
    merged = (lses.softmax(0)[..., None] * torch.stack([first, second])).sum(0)
    return merged.to(first.dtype), lses.logsumexp(0)


FILES = {
    "extend_attention": (extend_attention_fwd, extend_attention_fwd_unified),
    "decode_attention": (decode_attention_fwd,),
    "merge_state": (merge_state_triton,),
}


@contextlib.contextmanager
def fresh(modules, folder=""):
    """Import the adapters anew, as they are on a GPU, and forget them afterwards."""
    on_a_gpu = {"INTERPRETED": False, "TRITON_DTYPES": ("bf16", "fp16"), "TRITON_DEVICES": ("cpu",)}
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.dict(os.environ, {VARIABLE: str(folder)}),
        mock.patch.multiple(checkout, **on_a_gpu),
    ):
        for name in [each for each in sys.modules if each.startswith(f"{FOLDER}.")]:
            del sys.modules[name]
        yield


def load(name, changes=lambda options: {}):
    """The adapter, on a stand-in that replaces some of the keywords that it is given."""

    def changed(function):
        return lambda *args, **options: function(*args, **options | changes(options))

    arch = types.SimpleNamespace(current_arch=lambda: types.SimpleNamespace(supports_pdl=False))
    modules = {"sglang.kernels.arch": arch}
    for file, functions in FILES.items():
        named = {each.__name__: changed(each) for each in functions}
        path = f"/packages/{KERNELS.replace('.', '/')}/{file}.py"
        modules[f"{KERNELS}.{file}"] = types.SimpleNamespace(__file__=path, **named)
    file, _, function = ADAPTERS[name].place.partition(":")
    with fresh(modules), mock.patch("pathlib.Path.read_bytes", return_value=b""):
        return getattr(importlib.import_module(f"attncheck.kernels.adapters.{file}"), function)


EXTEND = "heads_q=4 heads_kv=2 seq_q=5,0,9 seq_k=37,3,9 varlen=packed scale=0.1"
DECODE = "seq_q=1 seq_k=37,1,70 paging=block_table scale=0.1"
GROUPED = f"{DECODE} heads_q=6 heads_kv=2"
LATENT = f"{DECODE} heads_q=3 heads_kv=1 head_dim=288 value_dim=256 shared_kv=true"
EXTENDS = ("sglang-extend", "sglang-extend-unified")
CASES = [
    *itertools.product(
        EXTENDS,
        (
            f"{EXTEND} causal=true window_left=4 softcap=1 sink_logits=true layout_q=fused",
            f"{EXTEND} window_left=2 window_right=2 value_dim=32 out_buffer=fused",
            f"{EXTEND} causal=true mask=random mask_dims=bqk",
            f"{EXTEND} tree_mask=random window_left=6 window_right=6 layout_k=transposed",
        ),
    ),
    ("sglang-extend", f"{EXTEND} causal=true bidirectional_ranges=prefix seed=1"),
    ("sglang-decode", f"{GROUPED} softcap=1 sink_logits=true num_splits=3 page_size=1"),
    ("sglang-decode-mha", f"{DECODE} heads_q=2 sink_logits=true num_splits=9 out_buffer=fused"),
    ("sglang-decode-mla", f"{LATENT} num_splits=2"),
    ("sglang-merge", "batch=2 heads_q=3 seq_q=5 head_dim=40 causal=true num_splits=2"),
]
FP8_CASES = [
    ("sglang-extend", f"{EXTEND} causal=true fp8=e5m2"),
    *itertools.product(EXTENDS, [f"{EXTEND} causal=true fp8=e4m3fn fp8_operands=qkv"]),
    ("sglang-decode", f"{GROUPED} fp8=e4m3fn fp8_operands=qkv"),
    ("sglang-decode-mha", f"{DECODE} fp8=e4m3fn"),
    ("sglang-decode-mla", f"{LATENT} fp8=e5m2 fp8_operands=qkv"),
]


@pytest.mark.parametrize(("name", "case"), CASES + FP8_CASES)
def test_an_adapter_passes(name, case):
    result = judge(load(name), case)
    assert result.status == "pass", result.message


@pytest.mark.parametrize(("name", "case"), [CASES[0], CASES[6], CASES[9]])
def test_an_adapter_reads_only_the_slots_in_use(name, case):
    result = tried(load(name), case, "padding", "page-order", "spare-room")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    ("name", "case", "changes"),
    [
        (*CASES[0], lambda x: {"sliding_window_size": x["sliding_window_size"] - 1}),
        (*CASES[2], lambda _: {"skip_prefix_custom_mask": True}),
        (*CASES[4], lambda _: {"sinks": None}),
        (*CASES[7], lambda _: {"custom_mask": None}),
        (*CASES[8], lambda x: {"block_boundaries": x["block_boundaries"] - torch.tensor([0, 1])}),
        (*CASES[9], lambda _: {"logit_cap": 0}),
        (*CASES[10], lambda x: {"sinks": x["sinks"].flip(0)}),
        (*CASES[11], lambda _: {"logit_cap": 2}),
        (*CASES[12], lambda _: {"unit": 0.693}),
    ],
)
def test_another_convention_is_rejected(name, case, changes):
    result = judge(load(name, changes), case)
    assert result.failed
    assert result.kind != "error", result.message


@pytest.mark.parametrize(
    "case",
    [
        "seq_q=3 seq_k=2",
        "window_left=2",
        "value_dim=128",
        "bidirectional_ranges=prefix causal=true window_left=2",
    ],
)
def test_extend_does_not_claim_what_it_cannot_be_told(case):
    kernel = load("sglang-extend")
    assert "predicate" in kernel.choices.refusal(kernel.adopt(Case.parse(case)))


def test_the_serving_batches_are_fitted_to_the_latent_cache():
    kernel = load("sglang-decode-mla")
    assert not any(kernel.choices.refusal(fitted(kernel, x)) for x in suite.load("serving").include)


@pytest.mark.parametrize("inside", ["", "sglang", "python/sglang"])
def test_a_folder_gives_its_kernel_files_without_the_server(tmp_path, inside):
    package = tmp_path / inside
    (kernels := package / "kernels/ops/attention").mkdir(parents=True)
    for file in ("__init__.py", "kernels/__init__.py", "kernels/spec.py"):
        (package / file).write_text("import the_whole_server\n")
    (kernels / "extend_attention.py").write_text(
        "from sglang.kernels.spec import PlatformInfo\nfrom sglang.srt.utils import is_hip\n"
    )
    with fresh({}, tmp_path):
        kernel = importlib.import_module(f"{FOLDER}.extend").two_stages
    assert kernel.versions["sglang"] == "unknown"
    assert kernel.versions["sglang_source"] == checkout.digest_of(kernels / "extend_attention.py")


@pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"needs {VARIABLE}")
@pytest.mark.parametrize(("name", "case"), CASES)
def test_the_real_kernels_pass(name, case):
    """Each has a process, since Triton chooses its interpreter when it is imported."""
    line = [
        "replay",
        f"{case} dtype=fp16",
        "--kernel",
        name,
        "--property",
        "values",
        "--in-process",
    ]
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-m", "attncheck", *line], env=os.environ | interpreter, check=True
    )
