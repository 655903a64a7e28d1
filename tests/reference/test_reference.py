import dataclasses
import itertools

import numpy as np
import pytest
import scalar_attention as scalar
import torch
from hypothesis import given, settings
from judging import CPU, problem_of
from mpmath import mpf
from scipy import special
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.expected import expect

TINY = {
    "batch": range(1, 3),
    "heads_q": range(1, 5),
    "seq_q": range(6),
    "seq_k": range(8),
    "head_dim": [3, 4],
    "value_dim": [2, 3, 4],
    "page_size": [1, 2, 3],
    "topk": [1, 3],
    "bias": ["none", "normal", "large", "fill", "neg_inf"],
    "values": ["normal", "peaked", "offset", "ties"],
}


def values_of(problem, **options):
    tensors = expect(problem, Arithmetic(), **options).tensors
    return {name: each.value for name, each in tensors.items()}


@pytest.mark.slow
@settings(max_examples=200)
@given(strategies.cases(**TINY))
def test_out_and_lse_match_mpmath(case):
    problem = problem_of(case)
    values, x = values_of(problem), scalar.numbers(problem)
    for index in scalar.rows(case):
        out, lse = scalar.row(problem, x, *index)
        assert values["out"][index].tolist() == pytest.approx(list(map(float, out)), abs=1e-10)
        assert values["lse"][index].item() == pytest.approx(float(lse), rel=1e-13, abs=1e-13)


@pytest.mark.slow
@settings(max_examples=120)
@given(strategies.cases(**TINY, fp8="none", grad=True))
def test_gradients_match_finite_differences(case):
    problem = problem_of(case)
    values, x = values_of(problem), scalar.numbers(problem)
    names = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias", "dsink": "sink_logits"}
    present = {"dv": not case.shared_kv, "dbias": case.bias != "none", "dsink": case.sink_logits}
    assert values.keys() - {"out", "lse"} == {name for name in names if present.get(name, True)}
    base, step = scalar.loss(problem, x), mpf(10) ** -25
    for name in values.keys() & names.keys():
        generator = torch.Generator().manual_seed(1)
        direction = torch.randn(values[name].shape, generator=generator).double()
        moved = {
            key: value + step * direction[key[1]].item() if key[0] == names[name] else value
            for key, value in x.items()
        }
        slope = float((scalar.loss(problem, moved) - base) / step)
        assert (values[name] * direction).sum().item() == pytest.approx(slope, abs=1e-8), name


@pytest.mark.parametrize(("head_dim", "value_dim"), [(8, 8), (72, 40), (256, 256), (576, 512)])
@pytest.mark.parametrize("recipe", ["normal", "negative", "huge_equal"])
def test_matches_scipy(head_dim, value_dim, recipe):
    sizes = {"seq_q": 70, "seq_k": 150, "head_dim": head_dim, "value_dim": value_dim}
    problem = problem_of(Case(heads_q=4, heads_kv=2, causal=True, values=recipe, **sizes))
    q, k, v = (getattr(problem, name).double().numpy() for name in "qkv")
    scores = q @ k.repeat(2, 1).swapaxes(2, 3) / np.sqrt(head_dim)
    scores = np.where(np.tri(70, 150, 80, dtype=bool), scores, -np.inf)
    values = values_of(problem, block_rows=16)
    out = special.softmax(scores, 3) @ v.repeat(2, 1)
    np.testing.assert_allclose(values["out"], out, atol=1e-11)
    np.testing.assert_allclose(values["lse"][..., 0], special.logsumexp(scores, 3), atol=1e-11)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (1, 5), (5, 1), (4, 4), (3, 6), (6, 3)])
def test_every_small_mask_matches_enumeration(align, seq_q, seq_k):
    plain = problem_of(Case(seq_q=seq_q, seq_k=seq_k, head_dim=1, align=align))
    widths = (None, 0, 1, 2, 9)
    for causal, left, right, sinks in itertools.product((False, True), widths, widths, (0, 2, 9)):
        case = plain.case.replace(
            causal=causal, window_left=left, window_right=right, sink_tokens=sinks
        )
        problem = dataclasses.replace(plain, case=case)
        visible = Visibility(problem).visible(slice(None))[0, 0]
        seen = [each.nonzero().flatten().tolist() for each in visible]
        assert seen == [scalar.seen_keys(problem, 0, 0, i) for i in range(seq_q)], case


def test_a_window_with_sink_tokens_as_a_picture():
    case = Case(seq_q=6, seq_k=6, causal=True, window_left=1, sink_tokens=2)
    visible = Visibility(problem_of(case)).visible(slice(None))[0, 0].tolist()
    picture = ["".join(".x"[each] for each in row) for row in visible]
    assert picture == ["x.....", "xx....", "xxx...", "xxxx..", "xx.xx.", "xx..xx"]


@given(strategies.cases(**TINY))
def test_the_block_size_changes_nothing(case):
    whole, by_row = (expect(problem_of(case), Arithmetic(), rows).tensors for rows in (99, 1))
    for name, each in whole.items():
        torch.testing.assert_close(by_row[name].value, each.value, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(by_row[name].sigma, each.sigma, rtol=1e-4, atol=1e-12)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
def test_neither_the_reference_nor_tiled_holds_the_score_matrix():
    problem = inputs.build(Case(seq_q=2048, head_dim=8, causal=True, sink_logits=True), CPU)
    q, k, v = (getattr(problem, name).clone().requires_grad_() for name in "qkv")
    with LargestTensor() as largest:
        expect(problem, Arithmetic())
        tiled.attention(q, k, v, causal=True)[0].backward(problem.dout)
    assert 0 < largest.elements <= 2048 * 2048 // 16
