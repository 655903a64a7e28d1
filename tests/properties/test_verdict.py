"""Each feature and each result: the sound kernel passes, and one that mishandles it fails."""

import pytest
import torch
from hypothesis import given, settings
from judging import judge, measure, scaled_gradient, tiled_with

from attncheck import Case, strategies
from attncheck.properties.verdict.measurement import WORST_LIMIT
from attncheck.reference.expected import Expected

BASE = "heads_q=4 heads_kv=2 seq_q=40 seq_k=70 head_dim=32"
RAGGED = "heads_q=4 heads_kv=2 seq_q=9,0,20 seq_k=30,5,17 head_dim=32"
PAGED = "heads_q=4 heads_kv=2 seq_q=3 seq_k=30,5,17 head_dim=32 page_size=8"


def setting(name, value):
    return tiled_with(lambda arguments: {name: value})


def altering(name, change):
    return tiled_with(lambda arguments: {name: change(arguments[name])})


def interleaved_heads(arguments):
    return {name: arguments[name].repeat(1, 2, 1, 1) for name in "kv"}


def ignoring_strides(tensor):
    return tensor.as_strided(tensor.shape, tensor.contiguous().stride())


WRONG_FORWARD = {
    "scale 2% off": (f"{BASE} dtype=fp16", altering("scale", lambda scale: scale * 1.02)),
    "other alignment": (f"{BASE} causal=true", setting("align", "top_left")),
    "left window too wide": (f"{BASE} window_left=7", setting("window", (8, None))),
    "right window too narrow": (f"{BASE} window_right=7", setting("window", (None, 6))),
    "a sink token lost": (f"{BASE} window_left=7 sink_tokens=4", setting("sink_tokens", 3)),
    "sink logit counted twice": (
        f"{BASE} sink_logits=true num_splits=2",
        altering("sink_logits", lambda logits: logits + 0.693),
    ),
    "cap ignored": (f"{BASE} softcap=30 dtype=fp16 values=peaked", setting("softcap", None)),
    "slopes reversed": (f"{BASE} alibi=true", altering("alibi_slopes", lambda x: x.flip(0))),
    "mask of head 0": (f"{BASE} mask=random", altering("mask", lambda mask: mask[:, :1])),
    "documents ignored": (f"{BASE} mask=document", setting("mask", None)),
    "blocks ignored": (f"{BASE} mask=block", setting("mask", None)),
    "last index lost": (f"{BASE} mask=topk", altering("topk_indices", lambda x: x[..., :-1])),
    "bias scaled": (f"{BASE} bias=normal", altering("bias", lambda bias: bias * 32**-0.5)),
    "heads interleaved": (BASE, tiled_with(interleaved_heads)),
    "strides ignored": (f"{BASE} layout_k=transposed", altering("k", ignoring_strides)),
    "wrong half of shared K": (
        f"{BASE} shared_kv=true value_dim=16",
        tiled_with(lambda arguments: {"v": arguments["k"][..., 16:]}),
    ),
    "dropout not rescaled": (
        f"{BASE} dropout_p=0.1",
        tiled_with(finish=lambda out, lse: (out * 0.9, lse)),
    ),
    "packed boundary moved": (
        f"{RAGGED} varlen=packed",
        altering("cu_seqlens_k", lambda ends: (ends - 1).clamp_min(0)),
    ),
    "padding read": (f"{RAGGED} varlen=padded", setting("seqlens_k", None)),
    "gap read": (f"{RAGGED} varlen=strided", altering("seq_starts_k", lambda starts: starts + 1)),
    "pages in pool order": (
        f"{PAGED} paging=block_table",
        altering("block_table", lambda table: table.sort().values),
    ),
    "last page read whole": (
        f"{PAGED} paging=csr page_layout=hnd",
        altering("kv_last_page_len", lambda lengths: lengths * 0 + 8),
    ),
    "K's descale for V": (
        f"{BASE} fp8=e4m3fn",
        tiled_with(lambda arguments: {"v_descale": arguments["k_descale"]}),
    ),
    "descale of head 0": (
        f"{BASE} fp8=e4m3fnuz fp8_operands=qkv fp8_scale=head",
        altering("q_descale", lambda descale: descale[:, :1]),
    ),
    "descale of another page": (
        f"{PAGED} paging=csr fp8=e5m2 fp8_scale=page",
        altering("v_page_descale", lambda descale: descale.roll(1, 0)),
    ),
}


@pytest.mark.parametrize("fault", WRONG_FORWARD)
def test_a_mishandled_feature_is_wrong(fault):
    case, broken = WRONG_FORWARD[fault]
    assert judge("tiled", case).status == "pass"
    result = judge(broken, case)
    assert (result.status, result.kind, result.tensor) == ("fail", "wrong", "out")


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(
    ("leaf", "tensor"),
    [("q", "dq"), ("k", "dk"), ("v", "dv"), ("bias", "dbias"), ("sink_logits", "dsink")],
)
def test_each_gradient_is_judged_alone(leaf, tensor, dtype):
    case = f"{BASE} dtype={dtype} bias=normal sink_logits=true"
    factor = {"bf16": 1.2, "fp16": 1.02, "fp32": 1.001}[dtype]
    assert judge("tiled", case).measurements[tensor].informative
    result = judge(altering(leaf, lambda value: scaled_gradient(value, factor)), case)
    assert [name for name, each in result.measurements.items() if not each.passed] == [tensor]


@pytest.mark.parametrize(
    ("finish", "kind", "tensor"),
    [
        (lambda out, lse: (out, lse * 1.4427), "wrong", "lse"),
        (lambda out, lse: (out.index_fill(2, torch.tensor([3]), torch.nan), lse), "nan", "out"),
        (lambda out, lse: (out.index_fill(2, torch.tensor([3]), torch.inf), lse), "nan", "out"),
        (lambda out, lse: (out, lse * torch.nan), "nan", "lse"),
        (lambda out, lse: (out.transpose(1, 2), lse), "shape", "out"),
        (lambda out, lse: (out, lse[..., None]), "shape", "lse"),
        (lambda out, lse: (out, lse, lse), "shape", "out"),
        (lambda out, lse: None, "shape", "out"),
        (lambda out, lse: (out.detach(), lse), "shape", "out"),
        (lambda out, lse: (out.float(), lse), "dtype", "out"),
        (lambda out, lse: (out, lse.bfloat16()), "dtype", "lse"),
        (lambda out, lse: 1 / 0, "error", None),
    ],
)
def test_malformed_results_fail(finish, kind, tensor):
    result = judge(tiled_with(finish=finish), BASE)
    assert (result.status, result.kind, result.tensor) == ("fail", kind, tensor)


def test_a_failure_names_the_element():
    def spoil(out, lse):
        out = out.clone()
        out[0, 2, 17, 5] = 9
        return out, lse

    message = judge(tiled_with(finish=spoil), f"{BASE} grad=false").message
    assert message.startswith("out at batch 0, head 2, row 17, dim 5: got 9, expected ")
    assert "allowed ±" in message


def test_empty_rows_must_be_zero_and_have_the_declared_lse():
    case = "seq_q=9 seq_k=4 causal=true grad=false"
    assert judge("tiled", case).status == "pass"
    leaky = judge(tiled_with(finish=lambda out, lse: (out + 1e-6, lse)), case)
    assert leaky.kind == "wrong"
    assert "sees no key" in leaky.message
    zero_lse = tiled_with(finish=lambda out, lse: (out, lse.nan_to_num(neginf=0)))
    assert judge(zero_lse, case).tensor == "lse"


def test_padding_may_hold_anything():
    def spoil(out, lse):
        return out.index_fill(0, torch.tensor([1]), torch.nan), lse  # the empty sequence

    assert judge(tiled_with(finish=spoil), f"{RAGGED} varlen=padded").status == "pass"


@pytest.mark.parametrize("rate", [0.0, 0.4, 0.999])
def test_dropout_at_another_rate_fails(rate):
    rescaled = tiled_with(
        lambda arguments: {"dropout_p": rate},
        lambda out, lse: ((out.float() * (1 - rate) / 0.75).to(out.dtype), lse),
    )
    case = f"{BASE} dropout_p=0.25 grad=false"
    assert judge("tiled", case).status == "pass"
    assert judge(rescaled, case).tensor == "dropout"


def test_a_case_that_zeros_would_pass_is_uninformative():
    assert judge("tiled", "seq_q=4 seq_k=4 dtype=fp32 values=huge_equal scale=1e5").status == (
        "uninformative"
    )


def test_the_rms_and_the_mean_catch_what_the_worst_element_misses():
    case, generator = Case(seq_q=256, head_dim=256), torch.Generator().manual_seed(0)
    value = torch.randn(1, 1, 256, 256, generator=generator).double() * 100
    noise = torch.rand(value.shape, generator=generator) * 2 - 1

    def measured(error):
        return measure("out", value + error, Expected(value, torch.ones_like(value)), case)

    assert measured(noise).passed
    noisy, shrunk = measured(3 * noise), measured(-value.sign())
    assert max(noisy.worst, shrunk.worst) < WORST_LIMIT
    assert (noisy.rms > noisy.rms_limit, abs(noisy.mean) > noisy.mean_limit) == (True, False)
    assert (shrunk.rms > shrunk.rms_limit, abs(shrunk.mean) > shrunk.mean_limit) == (False, True)
    assert not noisy.passed
    assert not shrunk.passed


@pytest.mark.slow
@settings(max_examples=300)
@given(strategies.cases(max_elements=30_000))
def test_tiled_meets_the_budget_on_any_case(case):
    result = judge("tiled", case)
    assert result.status in ("pass", "uninformative"), result.message


@pytest.mark.slow
def test_tiled_on_each_device_with_every_feature(device):
    case = (
        "heads_q=4 heads_kv=2 seq_q=70,0,130 seq_k=200,9,65 head_dim=40 value_dim=24 causal=true "
        "window_left=70 sink_tokens=3 sink_logits=true softcap=5 alibi=true mask=random "
        "bias=normal dropout_p=0.1 varlen=strided paging=csr num_splits=3"
    )
    result = judge("tiled", case, device)
    assert result.status == "pass"
    assert all(each.informative for each in result.measurements.values())
    assert len(result.measurements) == 7


@pytest.mark.parametrize(
    ("got", "value", "passes"),
    [
        (65504, 1e5, True),
        (torch.inf, 1e5, True),
        (-65504, -1e5, True),
        (-65504, 1e5, False),
        (65472, 1e5, False),
        (65504, 6e4, False),
    ],
)
def test_only_a_result_beyond_its_format_may_stop_at_the_largest_number(got, value, passes):
    value = torch.full((1, 1, 1, 1), value, dtype=torch.float64)
    got = torch.full_like(value, got, dtype=torch.float16)
    assert measure("dv", got, Expected(value, value.abs() / 1000), Case()).passed == passes
