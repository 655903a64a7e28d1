"""The features, the band and the tensors' descriptions agree with the case and the reference."""

import dataclasses
import pickle

import pytest
import torch
from hypothesis import given
from judging import CPU, problem_of

from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import tiled
from attncheck.kernels.keywords import KEYWORDS
from attncheck.properties.expectations.source import ExpectationSource, ReferenceOptions
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.band import Band
from attncheck.reference.base_case import features_of
from attncheck.reference.expected import expect
from attncheck.reference.features import BY_FIELD, FEATURES, features_in, removals
from attncheck.reference.features.feature import ScoreFunction
from attncheck.reference.problem import INPUTS, SPECS

SMALL = strategies.cases(max_elements=4000)


def test_each_switch_has_one_feature_and_each_feature_a_field():
    assert Case.schema.off.keys() <= BY_FIELD.keys()
    assert sorted(BY_FIELD) == sorted(each.field for each in FEATURES)
    assert {each.tensor for each in FEATURES} - {None} <= INPUTS.keys() & KEYWORDS.keys()


@given(SMALL)
def test_a_removal_switches_its_feature_off(case):
    assert removals(case).keys() == features_of(case)
    for name, changes in removals(case).items():
        if not (name == "unequal_dims" and case.shared_kv):
            assert name not in features_of(case.replace(**changes))


@pytest.mark.slow
@given(SMALL)
def test_tensors_have_the_axes_that_are_declared(case):
    problem = problem_of(case)
    results = {name: x.value for name, x in expect(problem, Arithmetic()).tensors.items()}
    sizes = {"batch": case.batch, "head": case.heads_q, "KV head": case.heads_kv}
    sizes |= {"row": case.max_q, "key": case.max_k}
    for name, spec in SPECS.items():
        if (tensor := results.get(name, getattr(problem, name, None))) is not None:
            assert tensor.dim() == len(spec.axes) + (name == "lse")
            for axis, size in zip(spec.axes, tensor.shape, strict=False):
                assert size in (1, sizes.get(axis, size)), name


@given(SMALL)
def test_no_key_beyond_the_bands_reach_is_visible(case):
    visible, band = Visibility(problem_of(case)).visible(slice(None)), Band.of(case)
    rows, keys = visible.any(0).any(0).nonzero().T
    assert all(
        j - i in band.reach() or j < band.sinks for i, j in torch.stack([rows, keys], 1).tolist()
    )


@pytest.mark.parametrize(
    "function",
    [each for each in FEATURES if isinstance(each, ScoreFunction)],
    ids=lambda x: x.field,
)
def test_a_score_functions_slope_and_script_agree_with_it(function):
    case = Case(**{function.field: function.favoured[-1] if function.favoured else True})
    before = torch.linspace(-60, 60, 400, dtype=torch.float64, device=CPU).requires_grad_()
    after = function.apply(case, before)
    (slope,) = torch.autograd.grad(after.sum(), before)
    torch.testing.assert_close(function.slope(case, before, after).double(), slope)
    names = {"torch": torch, "scores": before}
    exec("\n".join(function.script(case, None)), names)
    torch.testing.assert_close(names["scores"], after)


def test_a_feature_that_the_fused_path_lacks_takes_the_plain_one(monkeypatch):
    problem, source = (
        problem_of(Case(seq_q=4, alibi=True)),
        ExpectationSource(ReferenceOptions("fused")),
    )
    (feature,) = features_in(problem)
    monkeypatch.setattr(feature, "fused", False)
    assert source.quickest(problem, Arithmetic()).recompute is None
    assert source.fallback == "took the plain path, since the fused path lacks alibi"


def test_dropout_too_rare_to_change_the_keep_probability_still_applies_its_mask():
    problem = problem_of(Case(seq_q=3, seq_k=3, dropout_p=1e-20))
    dropped = dataclasses.replace(problem, keep=torch.zeros(problem.case.shape_of("bhqk")).bool())
    assert not expect(dropped, Arithmetic()).tensors["out"].value.any()


def test_a_kernels_choices_reach_another_process_whole():
    choices = tiled.attention.choices
    copy = pickle.loads(pickle.dumps(choices))
    assert (copy.allowed, copy.schema) == (choices.allowed, choices.schema)
