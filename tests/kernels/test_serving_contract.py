"""How a kernel claims serving features, and the tensors that it then gets."""

import itertools
from collections import Counter

import pytest
import torch
from judging import CPU, drawn, judge

import attncheck
from attncheck import Case, InputError, Quantised
from attncheck.kernels import tiled
from attncheck.kernels.keywords import CLAIMABLE
from attncheck.kernels.sound import SOUND
from attncheck.properties import inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import UNOBSERVED
from attncheck.reference.base_case import features_of
from attncheck.reference.features import FEATURES
from attncheck.suites import suite
from attncheck.suites.combinations import possible_labels
from attncheck.suites.fitting import fitted

SERVING = {each.field for each in FEATURES if each.needs_claim}
INT8 = Quantised("int8", tokens=1)


def with_parameters(parameters):
    return eval(f"lambda q, k, v, *, {parameters}: None")


def claimed(kernel):
    return SERVING & {*possible_labels(kernel.choices)}


@pytest.mark.parametrize("name", CLAIMABLE)
def test_a_parameter_with_a_default_claims_nothing(name):
    kernel = attncheck.kernel(with_parameters(f"causal, {name}=None"))
    assert (kernel.keywords, kernel.unused_parameters) == ({"causal"}, (name,))
    assert not claimed(kernel)


@pytest.mark.parametrize(
    ("parameters", "declarations", "field", "values"),
    [
        ("out", {}, "out_buffer", {True}),
        ("out=None", {"claims": ["out"]}, "out_buffer", {True, False}),
        ("k_new, v_new", {}, "append", {True}),
        ("k_new=None, v_new=None", {"accepts": {"append": [False, True]}}, "append", {True, False}),
        ("attention_chunk=0", {"accepts": {"attention_chunk": 64}}, "attention_chunk", {True}),
        ("rotary_cos=None, rotary_sin=None", {"rotary": "interleaved"}, "rotary", {True, False}),
        ("k_scales=None", {"quantised": {"k": INT8}}, "quantised", {True}),
        ("k_scales", {"quantised": [None, {"k": INT8}]}, "quantised", {True, False}),
        ("out_descale", {}, "out_dtype", {True}),
        ("scale", {"out_dtype": torch.float32}, "out_dtype", {True}),
        ("scale", {"max_logit": True}, "max_logit", {True}),
        ("scale", {"score_mod": max}, "score_mod", {True}),
    ],
)
def test_a_name_or_a_declaration_claims_just_its_feature(parameters, declarations, field, values):
    kernel = attncheck.kernel(with_parameters(parameters), **declarations)
    assert claimed(kernel) == {field}
    assert {field in features_of(x) for x in itertools.islice(drawn(kernel), 30)} == values


@pytest.mark.parametrize(
    ("parameters", "declarations", "message"),
    [
        ("k_new", {}, "also needs v_new"),
        ("block_mask", {}, "also needs block_shape"),
        ("cp_world_size, cp_rank", {}, "also needs cp_seqlens_k"),
        ("k_scales", {}, "must declare quantised="),
        ("k_scales", {"quantised": {"k": INT8, "v": INT8}}, "must name v_scales"),
        ("k_scales", {"quantised": {"k": Quantised("nvfp4")}}, "must name k_descale"),
        ("k_scales", {"quantised": "k:int4:zero"}, "must name k_zero_points"),
        ("k_scales", {"quantised": {"k": 8}}, "expected attncheck.Quantised"),
        ("q_scales", {"quantised": {"q": INT8}, "dtypes": ["fp16"]}, "must include bfloat16"),
        ("scale", {"claims": ["out"]}, "has no parameter out"),
        ("scale", {"claims": ["outt"]}, "did you mean out"),
        ("scale", {"rotary": "half"}, "can only express"),
        ("rotary_cos, rotary_sin", {"rotary": "neox"}, "unknown value 'neox'"),
        ("rotary_cos, rotary_sin", {"rotary": ["half", "interleaved"]}, "name rotary_interleaved"),
        ("scale", {"padded_slots": True}, "needs k_new"),
        ("k_scales", {"quantised": {}}, "must declare quantised"),
        ("scale", {"out_dtype": "e4m3fn"}, "can only express"),
        ("scale", {"mask_mod": "causal"}, "mask_mod: expected a function"),
        ("scale", {"batch_invariant": "always"}, "batch_invariant: unknown value"),
    ],
)
def test_a_bad_declaration_is_named(parameters, declarations, message):
    with pytest.raises(InputError, match=message):
        attncheck.kernel(with_parameters(parameters), **declarations)


@pytest.mark.parametrize("name", ["smoke", "stress"])
def test_the_suites_draw_every_feature_that_is_claimed(name):
    cases = [*itertools.islice(drawn(tiled.attention, name=name), 300)]
    counts = Counter(x for case in cases for x in features_of(case))
    assert {x: counts[x] for x in claimed(tiled.attention) if counts[x] < 5} == {}
    assert claimed(tiled.attention) == SERVING - {"mask_mod", "score_mod"}
    assert any(case.padded_slots for case in cases)
    assert any(case.append and case.rotary != "none" and case.paging != "none" for case in cases)


@pytest.mark.parametrize(
    "name",
    ["paged_append", "narrow_rotation", "microscaled", "latent_records", "built_in_functions"],
)
def test_most_of_the_release_suite_is_fitted_to_a_kernel_whose_features_are_never_off(name):
    kernel = SOUND[name]
    cases = [fitted(kernel, case) for case in suite.load("release").include]
    assert sum(not kernel.choices.refusal(each) for each in cases) > 0.9 * len(cases) > 300


def test_a_case_that_cannot_have_the_kernels_append_is_declined():
    result = judge(SOUND["narrow_rotation"], "seq_q=5 seq_k=3")
    assert (result.status, "padded_slots" in result.message) == ("declined", True)


INT4 = "quantised=kv:int4:1x16:zero"
PAGED = "heads_q=4 heads_kv=2 seq_q=3 seq_k=20,9 paging=block_table page_size=8"


@pytest.mark.parametrize(
    ("case", "forms"),
    [
        (
            "batch=2 heads_q=4 heads_kv=2 seq_q=3 seq_k=70 quantised=q:int8:2x48+k:e5m2:32xall",
            {"q": "int8 2 4 3 64", "q_scales": "float32 2 4 2 2", "k_scales": "float32 2 2 3 1"},
        ),
        (f"{PAGED} {INT4}", {"v": "uint8 7 8 2 32", "v_zero_points": "float32 7 8 2 4"}),
        (f"{PAGED} page_layout=hnd quantised=k:int8:4xall", {"k_scales": "float32 7 2 2 1"}),
        (f"{PAGED} quantised=k:int8:allx1", {"k_scales": "float32 2 2 1 64"}),
        (
            f"seq_q=3,1 varlen=packed {INT4} append=true",
            {"k_scales": "float32 4 1 4", "k_new": "bfloat16 4 1 64"},
        ),
        (
            f"{PAGED} append=true rotary=half rotary_dim=16 out_buffer=sliced",
            {
                "v_new": "bfloat16 2 2 3 64",
                "rotary_cos": "float32 23 8",
                "out": "bfloat16 2 4 3 64",
            },
        ),
        (
            f"{PAGED} tree_mask=random bidirectional_ranges=spans block_mask=random block_keys=8",
            {
                "tree_mask": "bool 2 3 3",
                "bidirectional_ranges": "int32 2 3 2",
                "block_mask": "bool 2 4 1 3",
            },
        ),
        (
            "seq_q=2 seq_k=11 cp_world_size=3 cp_rank=2",
            {"k": "bfloat16 1 1 3 64", "cp_seqlens_k": "int32 1"},
        ),
        (
            "seq_q=2 fp8=e5m2 fp8_backward=true",
            {"dout": "float8_e5m2 1 1 2 64", "dout_descale": "float32 1"},
        ),
    ],
)
def test_tensors_have_the_documented_forms(case, forms):
    given = Call(tiled.attention, inputs.build(Case.parse(case), CPU), UNOBSERVED).tensors()
    found = {x: " ".join(map(str, (given[x].dtype, *given[x].shape))) for x in forms}
    assert found == {name: f"torch.{form}" for name, form in forms.items()}
