"""Kernels written from the contract alone, one sequence at a time, and their declarations."""

import math
from functools import partial

import pytest
import torch
from judging import judge

import attncheck
from attncheck import InputError, Unsupported
from attncheck.kernels import tiled


def attend(q, k, v, causal=False):
    """One sequence, as (tokens, heads, dim). Returns float32 out, and LSE as (heads, tokens)."""
    k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
    visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q) * causal)
    weights = scores.masked_fill(~visible, -1e30).softmax(2) * visible
    return torch.einsum("hqk,khd->qhd", weights, v), scores.masked_fill(~visible, -1e30).logsumexp(
        2
    )


def dense(q, k, v, causal=False):
    parts = [attend(*each, causal) for each in zip(q, k, v, strict=True)]
    outs, lses = zip(*parts, strict=True)
    return torch.stack(outs), torch.stack(lses)


@attncheck.kernel(layout="bshd", lse_base=2)
def tokens_first(q, k, v, *, causal):
    out, lse = dense(q, k, v, causal)
    return out.to(q.dtype), lse / math.log(2)


def packed(q, k, v, *, causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_q):
    assert (cu_seqlens_q.dtype, max_seqlen_q) == (torch.int32, cu_seqlens_q.diff().max())
    by_q, by_k = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    sequences = zip(q.split(by_q), k.split(by_k), v.split(by_k), strict=True)
    outs, lses = zip(*(attend(*each, causal) for each in sequences), strict=True)
    return torch.cat(outs).to(q.dtype), torch.cat(lses, 1)


def paged(q, k, v, *, block_table, seqlens_k):
    outs = []
    for rows, pages, length in zip(q, block_table, seqlens_k, strict=True):
        keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (k, v))
        outs.append(attend(rows.transpose(0, 1), keys, values)[0].transpose(0, 1))
    return torch.stack(outs).to(q.dtype)


@attncheck.kernel(accepts={"page_layout": "hnd"})
def csr_prefill(q, k, v, *, cu_seqlens_q, kv_indptr, kv_indices, kv_last_page_len):
    outs, pages = [], kv_indices.split(kv_indptr.diff().tolist())
    for n, rows in enumerate(q.split(cu_seqlens_q.diff().tolist())):
        length = (len(pages[n]) - 1) * k.shape[2] + kv_last_page_len[n]
        keys, values = (pool[pages[n]].transpose(1, 2).flatten(0, 1)[:length] for pool in (k, v))
        outs.append(attend(rows, keys, values)[0])
    return torch.cat(outs).to(q.dtype)


@attncheck.kernel(layout="bshd")
def fp8_cache(q, k, v, *, k_descale, v_descale):
    assert k.dtype == v.dtype == torch.float8_e4m3fn
    k, v = k.float() * k_descale[:, None, :, None], v.float() * v_descale[:, None, :, None]
    return dense(q, k, v)[0].to(q.dtype)


@attncheck.kernel(layout="bshd")
def through_numpy(q, k, v):
    q32, k32, v32 = (torch.from_numpy(each.float().numpy()) for each in (q, k, v))
    return dense(q32, k32, v32)[0].to(q.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "checked"),
    [
        (tokens_first, "out lse dq dk dv"),
        (packed, "out lse dq dk dv"),
        (paged, "out dq dk dv"),
        (csr_prefill, "out dq dk dv"),
        (fp8_cache, "out"),
        (through_numpy, "out"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gradients not checked")
def test_a_kernel_that_follows_the_contract_passes(kernel, checked):
    report = attncheck.check(kernel, cases=40, time=600, device="cpu")
    assert report.counts["pass"] >= 38
    assert report.text.splitlines()[1].endswith(f"  {checked}")
    assert ("gradients not checked" in report.text) == (kernel is through_numpy)


def test_named_keywords_arrive_with_their_off_values():
    got = {}

    def attention(q, k, v, *, scale, causal, window, sink_tokens, softcap, mask, dropout_p, seed):
        got.update(locals())
        raise Unsupported("only looking")

    result = judge(attention, "head_dim=64 seed=3")
    assert (result.status, result.message) == ("declined", "only looking")
    off = {"scale": 0.125, "causal": False, "window": (None, None), "sink_tokens": 0}
    off |= {"softcap": None, "mask": None, "dropout_p": 0.0, "seed": 3}
    assert {name: got[name] for name in off} == off


def test_an_unclaimed_feature_is_declined():
    result = judge(tokens_first, "softcap=5")
    assert result.status == "declined"
    assert "softcap=5.0 is not among [none]" in result.message


def test_a_typed_case_takes_the_storage_that_the_kernel_needs():
    result = judge(csr_prefill, "seq_q=5")
    assert result.status == "pass"
    assert "varlen=packed paging=csr page_layout=hnd" in str(result.case)


def test_a_kernel_cannot_change_what_the_reference_reads():
    def attention(q, k, v):
        return v.zero_().clone()

    assert judge(attention, "seq_q=4 grad=false").kind == "wrong"


def test_a_misspelt_optional_keyword_is_pointed_out():
    def attention(q, k, v, is_causal=False):
        return tokens_first(q, k, v, causal=is_causal)[0]

    with pytest.warns(UserWarning, match=r"is_causal is not a keyword .* did you mean causal\?"):
        report = attncheck.check(attncheck.kernel(attention, layout="bshd"), cases=3, device="cpu")
    assert "causal" not in report.text.splitlines()[2].partition("tested with")[2]


@attncheck.kernel(layout="bshd")
def tunable(q, k, v, *, causal=False, obeys=True):
    return dense(q, k, v, causal and obeys)[0].to(q.dtype)


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, *, causal=False):
        return self.function(q, k, v, causal=causal)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        torch.no_grad(),
        attncheck.kernel(dtypes=["bf16"]),
        lambda inner: attncheck.kernel(Layer(inner), layout="bshd"),
    ],
    ids=["partial", "no_grad", "declared again", "module"],
)
def test_a_wrapped_kernel_keeps_its_keywords_and_declarations(wrap):
    sound, broken = (attncheck.kernel(partial(tunable, obeys=each)) for each in (True, False))
    assert judge(wrap(sound), "seq_q=9 heads_q=2 causal=true").status == "pass"
    assert judge(wrap(broken), "seq_q=9 heads_q=2 causal=true").kind == "wrong"


def raising_in_backward(error, **declarations):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise error

    def attention(q, k, v, *, causal):
        out = tunable(q, k, v, causal=causal)
        return Identity.apply(out) if causal else out

    return attncheck.kernel(attention, layout="bshd", **declarations)


@pytest.mark.parametrize(
    ("error", "declared", "status"),
    [
        (Unsupported("not when causal"), ["q", "k", "v"], "pass"),
        (NotImplementedError(), None, "pass"),
        (NotImplementedError(), ["q", "k", "v"], "fail"),
        (NotImplementedError("\"bitwise_and\" not implemented for 'Half'"), None, "fail"),
        (RuntimeError("a leaf Variable that requires grad is being used in-place"), None, "fail"),
    ],
)
def test_an_error_in_backward_fails_unless_it_declines(error, declared, status):
    result = judge(raising_in_backward(error, gradients=declared), "seq_q=9 causal=true")
    assert result.status == status
    assert ("gradients" in result.unchecked) == (status == "pass")


@pytest.mark.slow
def test_gradients_that_only_some_cases_get_are_pointed_out():
    with pytest.warns(UserWarning, match=r"gradients not checked in \d+ cases: backward raised"):
        attncheck.check(raising_in_backward(NotImplementedError()), cases=25, device="cpu")


def test_gradients_are_checked_under_inference_mode():
    with torch.inference_mode():
        assert "dk" in judge(tunable, "seq_q=9").measurements


@pytest.mark.slow
def test_the_other_alignment_is_suggested_once():
    def attention(q, k, v, *, causal):
        return tiled.attention(q, k, v, causal=causal, align="top_left")

    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(attention, cases=40, device="cpu")
    assert len(caught.value.report.failures) == 1
    assert '@attncheck.kernel(align="top_left")' in str(caught.value)


def plain(q, k, v):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("function", "declarations", "message"),
    [
        (lambda q, k: q, {}, "must start with q, k and v"),
        (lambda *args, **kwargs: args, {}, "must start with q, k and v"),
        (plain, {"gradients": ["bias"]}, "gradients: unknown value 'bias'"),
        (lambda q, k, v, *, casual: q, {}, "did you mean causal"),
        (lambda q, k, v, *, dropout_p: q, {}, "also needs seed"),
        (lambda q, k, v, *, block_table: q, {}, "also needs seqlens_k"),
        (lambda q, k, v, *, q_descale: q, {"dtypes": ["fp16"]}, "must include bfloat16"),
        (plain, {"dtype": ["bf16"]}, "did you mean dtypes"),
        (plain, {"dtypes": [torch.int8]}, "dtypes: unknown number format"),
        (plain, {"dtypes": [torch.float8_e5m2]}, "its keywords can only express"),
        (plain, {"head_dims": []}, "no value to choose from"),
        (plain, {"layout": "sbhd"}, "layout: unknown value"),
        (plain, {"accepts": {"causal": True}}, "its keywords can only express"),
        (plain, {"arithmetic": "fp32"}, "expected attncheck.Arithmetic"),
        (3, {}, "a kernel is a function"),
    ],
)
def test_bad_declarations_name_their_cause(function, declarations, message):
    with pytest.raises(InputError, match=message):
        attncheck.kernel(function, **declarations)


def test_a_librarys_name_for_a_keyword_gets_the_right_hint():
    with pytest.raises(InputError, match=r"did you mean scale\?"):
        attncheck.kernel(lambda q, k, v, softmax_scale: q)


def test_a_chained_error_keeps_its_cause():
    def attention(q, k, v):
        raise RuntimeError("at 12:4") from ValueError("arange's range must be a power of 2")

    assert "Caused by ValueError: arange's" in judge(attncheck.kernel(attention), "seq_q=2").message
