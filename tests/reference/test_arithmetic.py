"""A shortcut fails as less accurate until it is declared, and passes once it is."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judging import CPU, judge, measure, tiled_with

import attncheck
from attncheck import Arithmetic, InputError, strategies
from attncheck.kernels import sound, tiled
from attncheck.properties import inputs
from attncheck.reference.expected import expect

STRICT = Arithmetic(fast_exp=False, fast_tanh=False)


def chop(x, bits):
    """Truncate float32 to so many fraction bits."""
    return (x.float().contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


def softmax_parts(q, k):
    scores = q.float() @ k.float().mT * q.shape[3] ** -0.5
    top = scores.amax(3, keepdim=True)
    return (scores - top).exp(), top


def narrow_scores(q, k, v):
    return (q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v


def prescaled(q, k, v):
    return tiled.attention(q * q.shape[3] ** -0.5, k, v, scale=1.0)


def narrow_accumulator(q, k, v):
    weights, out = softmax_parts(q, k)[0], torch.zeros_like(q)
    for start in range(0, k.shape[2], 16):
        keys = slice(start, start + 16)
        out = (out + weights[..., keys] @ v[:, :, keys].float()).to(q.dtype)
    return (out / weights.sum(3, keepdim=True)).to(q.dtype)


def narrow_gradient_accumulator(q, k, v):
    parts = [tiled.attention(rows, k, v)[0] for rows in q.split(16, 2)]
    return torch.cat(parts, 2)  # autograd adds the parts' dK and dV in the input dtype


def truncating(q, k, v):
    weights = softmax_parts(q, k)[0]
    return chop(chop(weights, 7) @ v.float() / weights.sum(3, keepdim=True), 7).bfloat16()


def rounded_sum(q, k, v):
    weights, top = softmax_parts(q, k)
    weights = weights.to(q.dtype).float()
    total = weights.sum(3, keepdim=True)
    return (weights @ v.float() / total).to(q.dtype), (top + total.log())[..., 0]


def tf32(q, k, v):
    weights = softmax_parts(chop(q, 10), chop(k, 10))[0]
    return chop(weights, 10) @ chop(v, 10) / weights.sum(3, keepdim=True)


def flushing(q, k, v):
    def flush(x):
        return x * (x.abs() >= torch.finfo(x.dtype).smallest_normal)

    return flush(tiled.attention(flush(q), flush(k), flush(v))[0])


def rough_exp(q, k, v):
    weights, top = softmax_parts(q, k)
    weights = chop(weights, 13)
    total = weights.sum(3, keepdim=True)
    return (weights @ v.float() / total).to(q.dtype), (top + total.log())[..., 0]


def rough_tanh(q, k, v, *, softcap):
    scores = softcap * chop(torch.tanh(q @ k.mT * q.shape[3] ** -0.5 / softcap), 11)
    return scores.softmax(3) @ v


def dequantising(q, k, v, *, k_descale, v_descale):
    k, v = (
        (x.float() * y[..., None, None]).to(q.dtype) for x, y in ((k, k_descale), (v, v_descale))
    )
    return tiled.attention(q, k, v)


def unscaled_fp8_weights(q, k, v, *, q_descale, k_descale, v_descale):
    weights = softmax_parts(q.float() * q_descale, k.float() * k_descale)[0]
    out = weights.to(q.dtype).float() @ v.float() * v_descale
    return (out / weights.sum(3, keepdim=True)).bfloat16()


@pytest.mark.parametrize(
    ("function", "declaration", "case"),
    [
        (narrow_scores, {"scores": "input"}, "values=peaked grad=false"),
        (prescaled, {"prescaled": True}, "head_dim=32 values=outliers grad=false"),
        (narrow_accumulator, {"accumulator": "input"}, "seq_k=1024 values=uniform grad=false"),
        (narrow_gradient_accumulator, {"gradient_accumulator": "input"}, "seq_q=4096 seq_k=16"),
        (truncating, {"rounding": "truncate"}, "values=uniform grad=false"),
        (rounded_sum, {"rounded_sum": True}, "seq_k=8 grad=false"),
        (tf32, {"matmul": "tf32"}, "dtype=fp32 grad=false"),
        (flushing, {"flush_subnormals": True}, "dtype=fp16 seq_k=4 values=tiny grad=false"),
        (rough_exp, {"fast_exp": True}, "values=flat grad=false"),
        (rough_tanh, {"fast_tanh": True}, "dtype=fp32 softcap=30 values=peaked grad=false"),
        (dequantising, {"dequantised": True}, "dtype=fp16 seq_k=129 values=first_key seed=183"),
        (unscaled_fp8_weights, {"fp8_weight_scale": 1}, "seq_k=2048 values=first_key"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_shortcut_must_be_declared(function, declaration, case):
    def declared(arithmetic):
        return attncheck.kernel(function, dtypes=["bf16", "fp16", "fp32"], arithmetic=arithmetic)

    looser = dataclasses.replace(STRICT, **declaration)
    result = judge(declared(STRICT), case)
    assert (result.status, result.kind) == ("fail", "imprecise")
    assert looser in result.fits
    # Values small enough to be flushed leave nothing to tell from zero.
    accepted = "uninformative" if function is flushing else "pass"
    assert judge(declared(looser), case).status == accepted


def test_a_loose_declaration_does_not_hide_a_wrong_mask():
    loose = Arithmetic(scores="input", accumulator="input", rounding="truncate")
    broken = dataclasses.replace(tiled_with(lambda _: {"window": (4, None)}), arithmetic=loose)
    assert judge(broken, "seq_q=32 causal=true window_left=3").kind == "wrong"


@pytest.mark.slow
def test_plain_pytorch_is_told_about_its_scores():
    def attention(q, k, v):
        return narrow_scores(q, k, v)

    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(attncheck.kernel(attention, gqa=False), cases=60, device="cpu")
    text = str(caught.value)
    assert text.count("FAIL attention") == 1
    assert "less accurate than declared" in text
    assert "16-bit scores" in text
    assert 'arithmetic=attncheck.Arithmetic(scores="input")' in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp32_softmax", "eager", "prescaled", "online"])
@given(data=st.data())
def test_plain_kernels_meet_what_they_declare(name, data):
    kernel = sound.SOUND[name]
    result = judge(kernel, data.draw(strategies.cases(claimed_by=kernel, max_elements=50_000)))
    assert not result.failed, result.message


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("online", "dtype=fp16 seq_q=3 seq_k=96 seed=12"),  # the gradient of the row's maximum
        ("online", "seq_q=17 seq_k=3952 head_dim=16 values=signs seed=123"),  # tied maxima
        ("online", "seq_q=207 head_dim=40 softcap=1.0 values=offset seed=980"),  # like weights
        ("online", "dtype=fp32 seq_q=3 seq_k=4200 head_dim=8 values=uniform seed=965"),
        ("online", "dtype=fp32 heads_q=16 seq_q=1 seq_k=4096 head_dim=8 values=uniform"),
        ("rounded_sum", "heads_q=2 heads_kv=1 seq_q=11 seq_k=8562 values=ties grad=false seed=162"),
        ("prescaled", "dtype=fp16 seq_q=2 head_dim=128 scale=0.0001 values=flat seed=67"),
        ("eager", "dtype=fp16 heads_q=8 seq_q=1 head_dim=8 bias=lowest values=sunken seed=731"),
    ],
)
def test_cases_that_need_a_term_of_their_own(name, case):
    assert judge(sound.SOUND[name], case).status == "pass"


def test_equal_elements_of_a_key_are_dequantised_alike():
    case = "dtype=fp16 batch=2 seq_q=64 seq_k=33 head_dim=128 fp8=e4m3fn fp8_scale=head seed=121"
    assert judge(sound.fp8_cache, f"{case} values=huge_equal").measurements["lse"].passed


@pytest.mark.slow
def test_weights_may_be_rounded_again_when_dropout_rescales_them():
    """As in SDPA's efficient backend. Near-equal weights can then part by two steps."""

    def attention(q, k, v, *, scale, dropout_p, seed):
        weights = (q.float() @ k.float().mT * scale).softmax(-1).to(q.dtype)
        keep = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
        return (
            (weights * (keep / (1 - dropout_p)).to(q.dtype)).float().matmul(v.float()).to(q.dtype)
        )

    case = "heads_q=2 seq_q=1023 seq_k=251 head_dim=128 scale=0.0001 dropout_p=0.17 values=ties"
    assert judge(attention, case).measurements["dv"].worst < 3.5


def test_heads_that_round_alike_add_their_errors():
    case = "dtype=fp16 batch=2 heads_q=15 heads_kv=1 seq_q=18 seq_k=25 scale=0 causal=true"
    assert judge("tiled", f"{case} layout_do=broadcast_heads seed=289").status == "pass"


@pytest.mark.slow
def test_dropped_keys_that_round_alike_add_their_errors():
    case = "batch=3 heads_q=2 seq_q=2387 seq_k=31 value_dim=72 causal=true align=top_left"
    result = judge("tiled", f"{case} dropout_p=0.9 values=ties seed=204")
    assert result.measurements["dq"].worst < 2.5


@pytest.mark.parametrize(
    "case",
    [
        "seq_q=1 seq_k=10 head_dim=80 scale=1.0 values=rising seed=131",
        "batch=4 heads_q=8 seq_q=1 seq_k=1000 head_dim=32 scale=0.15 values=sharp seed=4",
    ],
    ids=["a weight", "a gradient just above the range"],
)
def test_flushed_numbers_are_no_fault_in_the_backward_pass(case):
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        assert judge("tiled", case).status == "pass"
    finally:
        torch.set_flush_denormal(False)


def test_a_bad_declaration_names_the_field():
    with pytest.raises(InputError, match=r"Arithmetic scores: unknown number format 'fp17'"):
        Arithmetic(scores="fp17")


class RoundsWeightsInBackward(torch.autograd.Function):
    """As SDPA's memory-efficient backend does, it makes dS from P as rounded."""

    @staticmethod
    def forward(ctx, q, k, v, scale):
        p = (q.float() @ k.float().mT * scale).softmax(-1)
        ctx.kept = q.float(), k.float(), v.float(), p, scale
        return (p @ v.float()).half()

    @staticmethod
    def backward(ctx, dout):
        (q, k, v, p, scale), dout = ctx.kept, dout.float()
        dp = dout @ v.mT
        ds = p.half().float() * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        return (ds @ k).half(), (ds.mT @ q).half(), (p.mT @ dout).half(), None


@pytest.mark.slow
def test_equal_keys_round_their_subnormal_weights_alike():
    def attention(q, k, v, *, scale):
        return RoundsWeightsInBackward.apply(q, k, v, scale)

    case = "dtype=fp16 heads_q=2 seq_q=2465 value_dim=192 scale=1 values=ties seed=644"
    case += " layout_q=broadcast_batch layout_do=broadcast_heads"
    assert judge(attncheck.kernel(attention, value_dims=[192]), case).measurements["dq"].worst < 3


@pytest.mark.slow
def test_dropped_keys_of_near_equal_weight_round_alike():
    """dS is subnormal here. Without its term, sound rounding reaches 3 sigma, and on a GPU 6."""
    text = "dtype=fp16 seq_q=600 seq_k=900 head_dim=576 scale=0.0001 dropout_p=0.5 values=outliers"
    problem = inputs.build(attncheck.Case.parse(text), CPU)
    keep = torch.rand(1, 1, 600, 900, generator=torch.Generator().manual_seed(0)) > 0.5
    expected = expect(dataclasses.replace(problem, keep=keep), Arithmetic()).tensors["dq"]
    q, k, v, dout = (each.double() for each in (problem.q, problem.k, problem.v, problem.dout))
    p, dp = (q @ k.mT * 1e-4).softmax(-1), dout @ v.mT * keep * 2
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * 1e-4
    sound, flushed = ds.half().double(), ds * (ds.abs() >= 2**-20)
    assert measure("dq", (sound @ k).half(), expected, problem.case).worst < 2.5
    assert not measure("dq", (flushed @ k).half(), expected, problem.case).passed
