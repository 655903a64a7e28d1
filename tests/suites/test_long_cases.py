"""Cases with long keys beside other features, and the few long sums of `smoke`."""

import dataclasses

import pytest
import torch
from judging import judge

import attncheck
from attncheck.kernels import tiled
from attncheck.reference.features.long_axes import RUNGS, cost, elements
from attncheck.suites import suite
from attncheck.suites.combinations import labels_of, possible_labels
from attncheck.suites.drawing import stream
from attncheck.suites.units import Shard, units


def drawn(name, kernel, count, seed=0, **changes):
    settings = dataclasses.replace(suite.load(name), cases=count, **changes)
    return [x.case for x in units(settings, kernel, [], seed, Shard())]


@pytest.fixture(autouse=True)
def _quick_draws(monkeypatch):
    monkeypatch.setattr(stream, "_HYPOTHESIS_PAGES", 0)


@pytest.mark.slow
def test_long_keys_meet_every_feature_early_and_within_their_cost():
    cases, stress = drawn("stress", tiled.attention, 600), suite.load("stress")
    assert all(cost(x) <= stress.max_cost or elements(x) <= stress.max_elements for x in cases)
    wanted = {*possible_labels(tiled.attention.choices)} - {"dropout_p"}
    for rung in RUNGS:
        past = [each for each in cases if each.max_k > rung]
        assert {x for each in past for x in labels_of(each)} >= wanted
        assert any(x.batch > 1 and x.gqa for x in past)
        assert {rung - 1, rung} & {each.max_k for each in cases}


def test_a_suite_without_max_cost_keeps_to_max_elements():
    cases = drawn("stress", tiled.attention, 120, max_cost=None, max_elements=100_000)
    assert max(map(elements, cases)) <= 100_000


def test_the_cost_counts_what_a_dense_kernel_repeats():
    grouped = attncheck.Case(heads_q=64, heads_kv=1, seq_q=1, seq_k=8192, grad=False)
    assert elements(grouped) / 4 < cost(grouped) < elements(grouped) / 3


def accumulating_in(narrow):
    def attention(q, k, v):
        weights = (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1)
        out = torch.zeros_like(q, dtype=q.dtype if narrow else torch.float32)
        for some, values in zip(weights.split(128, 3), v.split(128, 2), strict=True):
            out = (out + some @ values.float()).to(out.dtype)
        return out.to(q.dtype)

    return attention


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_smoke_has_sums_long_enough_for_a_16_bit_accumulator(dtype):
    declared = attncheck.kernel(dtypes=[dtype], gqa=False, gradients=[])
    narrow, wide = (declared(accumulating_in(x)) for x in (True, False))
    long = next(each for each in drawn("smoke", narrow, 60) if each.max_k > 320)
    assert (judge(narrow, long).status, judge(wide, long).status) == ("fail", "pass")


def test_long_sums_keep_to_what_the_kernel_claims():
    kernel = attncheck.kernel(lambda q, k, v: q, accepts={"seq_q": 1, "seq_k": range(1, 1001)})
    cases = drawn("smoke", kernel, 120)
    assert 320 < max(each.max_k for each in cases) <= 1000


@pytest.mark.parametrize("batch", [1, 8])
def test_long_sums_stay_cheap_for_a_kernel_with_many_heads(batch):
    accepts = {"heads_q": 32, "heads_kv": 8, "batch": batch}
    kernel = attncheck.kernel(lambda q, k, v: q, head_dims=[128], accepts=accepts)
    assert max(map(cost, drawn("smoke", kernel, 120))) <= 6_000_000
