"""A padded call may be refused or answered in several forms, but its real rows must not move."""

import dataclasses

import pytest
import torch
from judging import scaled_gradient, tiled_with, tried
from test_properties import DENSE, PAGED, RAGGED, doubled_when
from test_script import shows

import attncheck
from attncheck.kernels import faults, tiled
from attncheck.kernels.sound import SOUND

PACKED = f"{RAGGED} varlen=packed"
EVERY = [f"spare-room:{x}" for x in ("tokens", "nan", "sequences", "pages", "max-seqlen")]
TOKENS, NAN, SEQUENCES, PAGES, BOUNDS = EVERY


def has_spare_tokens(given):
    return len(given["q"]) > given["cu_seqlens_q"][-1]


def calls_of(case, trial, **changes):
    """The arguments of each call, the plain one first."""
    seen = []
    kernel = dataclasses.replace(tiled_with(lambda x: seen.append(x) or {}), **changes)
    result = tried(kernel, case, trial)
    assert (result.status, result.trials) == ("pass", (trial,))
    return seen


@pytest.mark.parametrize(
    ("case", "trials"),
    [
        (DENSE, []),
        (f"{PACKED} dropout_p=0.5", []),
        (f"{PACKED} sink_logits=true layout_k=fused", [TOKENS, NAN, SEQUENCES, BOUNDS]),
        (f"{PACKED} bias=normal mask=topk topk=4", [TOKENS, NAN, SEQUENCES]),
        (f"{PACKED} paging=csr fp8=e4m3fnuz fp8_operands=qkv fp8_scale=page", EVERY),
        (f"{RAGGED} varlen=strided shared_kv=true value_dim=8", [TOKENS, SEQUENCES, BOUNDS]),
        (f"{RAGGED} varlen=padded causal=true layout_q=transposed", [TOKENS, SEQUENCES]),
        (f"{RAGGED} varlen=padded bias=normal bias_dims=qk", [SEQUENCES]),
        (f"{PAGED} page_layout=hnd sink_logits=true", [SEQUENCES, PAGES, BOUNDS]),
    ],
)
def test_each_form_of_storage_gets_its_trials(case, trials, device):
    result = tried("tiled", case, "spare-room", device=device)
    assert (result.status, [*result.trials], result.unchecked) == ("pass", trials, {})


@pytest.mark.parametrize("name", ["packed_varlen", "bounded_varlen"])
def test_spare_rows_may_be_left_out_or_hold_anything(name):
    result = tried(SOUND[name], PACKED.replace("32", "16"), "spare-room")
    assert (result.status, result.trials[:3]) == ("pass", (TOKENS, NAN, SEQUENCES))


def test_a_result_without_all_the_real_rows_is_malformed():
    def finish(out, lse):
        return out if len(out) == 29 else out[:28], lse

    failure = tried(tiled_with(finish=finish), PACKED, TOKENS)
    assert (failure.kind, failure.trial) == ("shape", TOKENS)


def test_the_table_reaches_as_far_as_the_bound():
    plain, padded = calls_of(PAGED, BOUNDS)
    assert plain["max_seqlen_k"] < padded["max_seqlen_k"] <= padded["block_table"].shape[1] * 8
    assert plain["max_seqlen_q"] == padded["max_seqlen_q"]  # the queries are dense


def test_a_kernel_that_leaves_empty_rows_undefined_gets_spare_sequences_of_one_key():
    for empty_rows, keys in ((True, 0), (False, 1)):
        _, padded = calls_of(PAGED, SEQUENCES, empty_rows=empty_rows)
        assert {*padded["seqlens_k"][3:].tolist()} == {keys}
        assert len(padded["q"]) == len(padded["block_table"]) == len(padded["seqlens_k"])


def test_the_padding_keeps_within_what_the_kernel_claims():
    narrow = {"seq_q": range(1, 21), "seq_k": range(1, 31), "batch": 2}
    kernel = attncheck.kernel(SOUND["bounded_varlen"], accepts=narrow)
    result = tried(kernel, "seq_q=9,20 seq_k=30,5 varlen=packed", "spare-room")
    assert (result.status, result.trials) == ("pass", (TOKENS, NAN))


@pytest.mark.parametrize("error", [AssertionError(), SystemExit(1), attncheck.Unsupported("no")])
def test_an_error_declines_the_trial_and_is_noted(error):
    def change(given):
        if has_spare_tokens(given):
            raise error
        return {}

    result = tried(tiled_with(change), PACKED, "spare-room")
    assert (result.status, result.trials) == ("pass", (SEQUENCES, BOUNDS))
    assert result.unchecked == {"spare tokens": f"the kernel raised {type(error).__name__}"}


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (2, "fail")])
def test_an_error_in_backward_does_not_excuse_the_forward_pass(factor, status):
    def change(given):
        if not has_spare_tokens(given):
            return {}
        q = given["q"] * factor
        q.register_hook(lambda gradient: 1 / 0)
        return {"q": q}

    kernel = tiled_with(change)
    result = tried(kernel, PACKED, TOKENS)
    assert (result.status, result.trials) == (status, (TOKENS,) * result.failed)
    assert not result.failed or shows(kernel, result) == [True, False]


def test_a_kernel_may_be_exempt_from_it_or_from_its_nan():
    fault = faults.spare_queries_reach_dk
    assert 'exempt=["padding"]' in tried(fault, PACKED, "spare-room").message
    for exempt, trials in (("padding", (TOKENS, SEQUENCES)), ("spare-room", ())):
        result = tried(attncheck.kernel(fault, exempt=exempt), PACKED, "spare-room")
        assert (result.status, result.trials) == ("pass", trials)


def test_nan_is_not_blamed_where_any_padding_would_fail():
    failure = tried(doubled_when(has_spare_tokens), PACKED, NAN)
    assert "NaN" not in failure.message
    assert 'exempt=["spare-room"]' in failure.message


@pytest.mark.parametrize("name", ["q", "k", "bias", "sink_logits"])
def test_a_script_shows_a_wrong_gradient_beside_spare_sequences(name):
    def change(given):
        return {name: scaled_gradient(given[name], 1 + (len(given["seqlens_k"]) > 3))}

    kernel = tiled_with(change)
    failure = tried(kernel, f"{RAGGED} varlen=padded bias=normal sink_logits=true", SEQUENCES)
    assert failure.tensor == f"d{name.removesuffix('_logits')}"
    assert shows(kernel, failure) == [True, False]


def test_a_script_runs_backward_on_a_kernel_that_returns_only_real_rows():
    def attention(q, k, v, *, cu_seqlens_q, cu_seqlens_k):
        v = scaled_gradient(v, 1 + (len(v) > cu_seqlens_k[-1]).item())
        out, _ = tiled.attention(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        return out[: cu_seqlens_q[-1]]

    kernel = attncheck.kernel(attention, dtypes=torch.bfloat16)
    assert shows(kernel, tried(kernel, PACKED, TOKENS)) == [True, False]


def test_the_script_of_a_crash_makes_the_padded_call():
    kernel = tiled_with(lambda given: 1 / 0 if has_spare_tokens(given) else {})
    passed = tried(kernel, PACKED, "values")
    crash = dataclasses.replace(passed, status="fail", kind="crash", trial=TOKENS, measurements={})
    with pytest.raises(ZeroDivisionError) as raised:
        shows(kernel, crash)
    assert "shows_the_failure" in [each.name for each in raised.traceback]
