"""The `serving` suite, and the models with serving features."""

import itertools

import pytest
from judging import CPU, drawn, judge

import attncheck
from attncheck.kernels import registry, tiled
from attncheck.reference.features import FEATURES
from attncheck.reference.features.serving import Serving
from attncheck.reference.fields import MODEL_VALUES
from attncheck.suites import files, suite
from attncheck.suites.fitting import fitted

INT8 = attncheck.Quantised("int8", tokens=1)
SERVING = [each for each in FEATURES if isinstance(each, Serving)]
EARLIER_MODELS = 57  # cases that come before those of the models with serving features

KERNELS = {
    "plain": attncheck.kernel(lambda q, k, v: q, gqa=False, unequal_lengths=False),
    "append": attncheck.kernel(
        lambda q, k, v, *, k_new, v_new, block_table, seqlens_k, out: q, accepts={"seq_q": 1}
    ),
    "rope": attncheck.kernel(
        lambda q, k, v, *, k_new, v_new, seqlens_k, causal, rotary_cos, rotary_sin: q,
        rotary="interleaved",
        padded_slots=True,
    ),
    "quantised": attncheck.kernel(
        lambda q, k, v, *, k_scales, v_scales: q, quantised={"k": INT8, "v": INT8}
    ),
    "mla": attncheck.kernel(
        lambda q, k, v, *, scale, causal, block_table, seqlens_k: q,
        quantised={"k": "mla656"},
        head_dims=[576],
        value_dims=[512],
        accepts={"shared_kv": True, "heads_kv": 1, "page_size": 64},
    ),
    "functions": attncheck.kernel(
        lambda q, k, v: q,
        score_mod=lambda score, b, h, i, j: score,
        mask_mod=lambda b, h, i, j: i >= j,
    ),
    "tiled": tiled.attention,
}
on_each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
on_each_device = pytest.mark.parametrize("gpu", [False, True], ids=["cpu sizes", "gpu sizes"])


def features_of(cases):
    return {each.field for each in SERVING for case in cases if each.is_on(case)}


def claimed_by(kernel):
    """The forward serving features that it claims."""
    allowed, off = kernel.choices.allowed, attncheck.Case.schema.off
    fields = {each.field for each in SERVING} - {"fp8_backward"}
    return {x for x in fields if x not in allowed or [*allowed[x][:2]] != [off[x]]}


@on_each_device
@on_each_kernel
def test_each_included_case_fits_the_kernel_and_stays_distinct(kernel, gpu):
    included = suite.load("serving", gpu=gpu).include
    cases = {fitted(kernel, case) for case in included}
    assert [why for case in cases if (why := kernel.choices.refusal(case))] == []
    assert len(cases) == len(included)


@pytest.mark.slow
@on_each_kernel
def test_it_draws_each_claimed_feature_forward_only(kernel):
    cases = [*itertools.islice(drawn(kernel, name="serving"), 90)]
    assert len(cases) == 90
    assert features_of(cases) == claimed_by(kernel)
    assert not any(x.grad or x.fp8_backward or x.dropout_p for x in cases)
    assert {x.values for x in cases} <= {*MODEL_VALUES}


@on_each_device
def test_it_includes_each_kind_of_step_and_each_feature(gpu):
    cases = suite.load("serving", gpu=gpu).include
    assert features_of(cases) == claimed_by(tiled.attention)
    assert not any(x.grad or x.paging == "none" for x in cases)
    assert any(x.max_q == 1 and 0 in x.lengths_k for x in cases)
    assert any(1 < x.max_q <= 8 and len({*x.lengths_k}) > 1 for x in cases)
    assert any(128 <= x.max_q < x.max_k for x in cases)
    assert any(1 in x.lengths_q and x.max_q > 64 for x in cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiled", "sdpa-math"])
def test_sound_kernels_pass_the_included_cases(name):
    kernel = registry.resolve(name, CPU)
    results = (judge(kernel, fitted(kernel, x)) for x in suite.load("serving").include)
    assert {each.status for each in results} == {"pass"}


@pytest.mark.parametrize(
    ("gpu", "digest"), [(False, "540b7ebe0d9118f3"), (True, "e70a278fde5e6560")]
)
def test_the_earlier_models_keep_their_cases_and_places(gpu, digest):
    cases = suite.load("models", gpu=gpu).include[:EARLIER_MODELS]
    assert files.digest(" ".join(map(str, cases))) == digest


@on_each_device
def test_the_later_models_have_their_features_and_add_few_declines(gpu):
    cases = suite.load("models", gpu=gpu).include
    later = cases[EARLIER_MODELS:]
    assert len({*cases}) == len(cases)
    masks = {"attention_chunk", "bidirectional_ranges", "tree_mask", "block_mask"}
    assert features_of(later) == {*masks, "quantised", "append", "rotary"}
    assert not any(map(tiled.attention.choices.refusal, later))
    assert 5 * sum(bool(features_of([x])) for x in cases) < len(cases)
    for case in later:
        assert (
            not case.attention_chunk or case.max_k - case.max_q < case.attention_chunk < case.max_k
        )
        assert case.mask != "topk" or case.topk < case.max_k
