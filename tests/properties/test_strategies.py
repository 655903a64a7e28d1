import functools
import itertools

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import drawn

import attncheck
from attncheck import Case, InputError, strategies
from attncheck.kernels import tiled
from attncheck.reference import fields
from attncheck.reference.base_case import features_of
from attncheck.reference.choices import Choices

PLAIN = Case(batch=2, heads_q=2, seq_q=5, seq_k=9, head_dim=8)


@functools.cache
def sample(name, count):
    cases = drawn(tiled.attention, name=name, gpu=True)
    return list(itertools.islice(cases, count))


def smallest(strategy, condition=lambda case: True):
    return hypothesis.find(strategy, condition, settings=hypothesis.settings(max_examples=2000))


EDGES = {
    "one query": lambda c: c.max_q == 1 < c.max_k,
    "one key": lambda c: c.max_k == 1 < c.max_q,
    "a tile and one": lambda c: c.max_q == 65,
    "a tile less one": lambda c: c.max_k == 127,
    "half a tile": lambda c: c.max_k == 64,
    "just past a split": lambda c: c.num_splits > 1 and c.max_k % (16 * c.num_splits) == 1,
    "causal with more queries": lambda c: c.causal and c.max_q > c.max_k,
    "zero window": lambda c: c.window_left == 0,
    "oversized window": lambda c: (c.window_right or 0) > c.max_k,
    "asymmetric window": lambda c: None not in (c.window_left, c.window_right),
    "rows among the sinks": lambda c: c.causal and c.sink_tokens > 1 and c.max_q >= c.max_k > 1,
    "no queries in the first sequence": lambda c: c.lengths_q[0] == 0 < c.lengths_k[0],
    "no keys in the last sequence": lambda c: c.lengths_k[-1] == 0 < c.lengths_q[-1],
    "MQA": lambda c: c.heads_kv == 1 < c.heads_q,
    "GQA": lambda c: 1 < c.heads_kv < c.heads_q,
    "MLA": lambda c: c.shared_kv and (c.head_dim, c.value_dim) == (576, 512),
    "8 modulo 16": lambda c: c.head_dim % 16 == 8 < c.head_dim,
    "an odd head dim": lambda c: c.head_dim % 2,
    "65,536 keys": lambda c: c.max_k >= 65536,
    "65,536 queries": lambda c: c.max_q >= 65536,
    "65,536 heads": lambda c: c.heads_q >= 65536,
    "65,536 sequences": lambda c: c.batch >= 65536,
    "a causal scale under 0": lambda c: c.causal and c.softmax_scale < 0,
    "FP8, window and sinks": lambda c: c.fp8 != "none" and c.sink_tokens and c.paging != "none",
    "an fp32 bias on bf16": lambda c: (c.dtype, c.bias_dtype) == ("bf16", "fp32"),
    "K and V with head stride 0": lambda c: c.layout_k == c.layout_v == "broadcast_heads",
}


@pytest.mark.slow
def test_stress_reaches_every_value_and_edge():
    cases = sample("stress", 3000)
    assert [name for name, edge in EDGES.items() if not any(map(edge, cases))] == []
    for field, values in {
        "dtype": ("bf16", "fp16", "fp32"),
        "align": (None, *fields.ALIGNMENTS),
        "mask": fields.MASKS,
        "bias": fields.BIASES,
        "varlen": fields.VARLENS,
        "paging": fields.PAGINGS,
        "page_layout": fields.PAGE_LAYOUTS,
        "fp8": ("none", "e4m3fn", "e4m3fnuz", "e5m2"),
        "fp8_scale": fields.FP8_SCALES,
        "values": (*fields.MODEL_VALUES, *fields.EXTREME_VALUES),
        "grad": (False, True),
        **dict.fromkeys(fields.LAYOUT_FIELDS, fields.LAYOUTS),
    }.items():
        assert {getattr(case, field) for case in cases} == set(values), field

    main = ("causal", "window_left", "sink_tokens", "sink_logits", "softcap", "alibi", "mask")
    main += ("bias", "dropout_p", "varlen", "paging", "fp8", "num_splits", "gqa")
    present = {features_of(case) for case in cases}
    trios = map(set, itertools.combinations(main, 3))
    assert [trio for trio in trios if not any(trio <= each for each in present)] == []


@pytest.mark.slow
def test_smoke_keeps_to_model_values():
    cases = sample("smoke", 400)
    assert {case.values for case in cases} == set(fields.MODEL_VALUES)
    assert all(0 < case.softmax_scale <= 1 for case in cases)


@pytest.mark.slow
def test_a_long_list_of_dims_does_not_drown_the_usual_ones():
    kernel = attncheck.kernel(lambda q, k, v: q, head_dims=list(range(8, 257)))
    cases = itertools.islice(drawn(kernel), 200)
    dims = [case.head_dim for case in cases]
    assert dims.count(64) + dims.count(128) > 25
    assert sum(dim % 8 != 0 for dim in dims) > 10


@pytest.mark.slow
def test_cases_shrink_to_the_plainest():
    plainest = Case(seq_q=1, head_dim=8, grad=False)
    assert smallest(strategies.cases()) == plainest
    assert smallest(strategies.shapes()) == plainest.replace(grad=True)
    found = smallest(strategies.cases(), lambda case: case.gqa and case.bias != "none")
    assert found == plainest.replace(heads_q=2, bias="normal")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plainest", "far"),
    [
        ("causal_masks", {"causal": True, "align": "bottom_right"}, {"align": "top_left"}),
        ("windows", {"window_left": 0, "align": "bottom_right"}, {"window_right": 25}),
        (
            "sink_tokens",
            {"sink_tokens": 1, "window_left": 0, "align": "bottom_right"},
            {"sink_tokens": 12},
        ),
        ("sink_logits", {"sink_logits": True}, {"sink_logits": True}),
        ("masks", {"mask": "random"}, {"mask": "topk", "topk": 17}),
        ("biases", {"bias": "normal"}, {"bias": "lowest", "bias_dims": "k"}),
        ("alibis", {"alibi": True, "align": "bottom_right"}, {"align": "top_left"}),
        ("softcaps", {"softcap": 30}, {"softcap": 1}),
        ("scales", {"scale": 1}, {"scale": 0.02}),
        ("dropouts", {"dropout_p": 0.5}, {"dropout_p": 0.9}),
        ("splits", {"num_splits": 2}, {"num_splits": 16}),
        ("varlens", {"varlen": "packed", "seq_k": (9, 1)}, {"varlen": "strided", "seq_q": (0, 5)}),
        ("paged_caches", {"paging": "block_table", "seq_k": (9, 1)}, {"page_layout": "hnd"}),
        ("fp8_caches", {"fp8": "e4m3fn"}, {"fp8": "e5m2", "fp8_operands": "qkv"}),
        ("layouts", {}, {"layout_q": "fused", "layout_do": "column_major"}),
        ("values", {}, {"values": "sunken"}),
    ],
)
def test_each_feature_shrinks_and_reaches(name, plainest, far):
    strategy = getattr(strategies, name)(PLAIN)
    assert smallest(strategy) == PLAIN.replace(**plainest)
    reached = smallest(strategy, lambda case: far.items() <= vars(case).items())
    assert far.items() <= vars(reached).items()


FEATURES = sorted(set(strategies.__all__) - {"cases", "shapes"})


@pytest.mark.slow
@hypothesis.settings(max_examples=150)
@given(st.lists(st.sampled_from(FEATURES), min_size=2, max_size=6, unique=True), st.data())
def test_features_compose_in_any_order(names, data):
    strategy = strategies.shapes()
    for name in names:
        strategy = strategy.flatmap(getattr(strategies, name))
    case = data.draw(strategy)
    assert ("softcaps" in names) == (case.softcap is not None)
    assert ("varlens" in names) == (case.varlen != "none")
    assert ("paged_caches" in names) == (case.paging != "none")


@pytest.mark.parametrize(
    "allowed",
    [
        {"seq_q": 1, "seq_k": range(500, 600), "paging": "csr", "page_size": 5},
        {"heads_q": 32, "heads_kv": [8, 32], "head_dim": 128, "batch": 7},
        {"heads_kv": 6, "gqa": True},
        {"unequal_lengths": False, "varlen": "packed", "causal": True},
        {"unequal_lengths": False, "seq_k": [64, 128]},
        {"unequal_lengths": True, "seq_q": range(1, 4), "seq_k": range(1, 4)},
        {"seq_q": range(128, 1025, 128), "seq_k": range(128, 1025, 128)},
        {"head_dim": 576, "value_dim": 512, "shared_kv": True},
        {"fp8": "e5m2", "fp8_scale": "page", "dtype": "fp16"},
        {"window_right": [3], "window_left": None},
        {"ragged_q": True},
        {"layout_k": "broadcast_batch"},
        {"seed": range(5000, 6000), "values": "ties", "grad": False},
    ],
    ids=str,
)
@given(data=st.data())
def test_constraints_are_met_without_filtering(allowed, data):
    assert Choices(allowed).refusal(data.draw(strategies.cases(**allowed))) is None


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        ({"heads_q": 3, "heads_kv": 2}, "no value of heads_q"),
        ({"seq_q": 0}, "no value of seq_q"),
        ({"seq_q": 3, "seq_k": 4, "unequal_lengths": False}, "seq_"),
        ({"head_dims": 8}, "did you mean head_dim"),
    ],
)
def test_impossible_constraints_raise(allowed, message):
    with pytest.raises(InputError, match=message):
        smallest(strategies.cases(**allowed))
