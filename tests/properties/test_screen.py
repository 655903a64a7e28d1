"""The screen may pass a result, but only one that the whole budget passes and counts as tested."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import CPU, drawn, problem_of, scaled_gradient, tiled_with

import attncheck
from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import sound, tiled
from attncheck.properties.check import Setup, check_case
from attncheck.properties.expectations import source
from attncheck.properties.expectations.source import PLAIN, SEARCHING, ExpectationSource
from attncheck.properties.selection import TrialSelection
from attncheck.properties.verdict.judge import Judge
from attncheck.properties.verdict.measure import screened
from attncheck.reference.attention import heads
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.budget.screen import is_screenable, screen
from attncheck.reference.expected import Expected, expect

CASES = strategies.cases(max_elements=2**14)
ARITHMETICS = st.sampled_from(
    [
        Arithmetic(),
        tiled.attention.arithmetic,
        Arithmetic(weights="fp32", partials="input", merged_splits=False),
        Arithmetic(prescaled=True, dequantised=True, rounded_sum=True, rounded_bias=True),
        Arithmetic(rounding="truncate", matmul="tf32", differentiated_maximum=False),
        Arithmetic(accumulator="input", gradient_accumulator="input", matmul="tf32x3"),
    ]
)


@settings(max_examples=250)
@given(CASES, ARITHMETICS)
def test_no_sigma_of_the_screen_is_above_the_whole_budgets(case, arithmetic):
    if not is_screenable(Roundings(arithmetic, case)):
        arithmetic = dataclasses.replace(arithmetic, fp8_accumulator_bits=23)
    problem = problem_of(case)
    quick, plain = screen(problem, arithmetic), expect(problem, arithmetic)
    assert list(quick.tensors) == list(plain.tensors)
    assert torch.equal(quick.empty_rows, plain.empty_rows)
    if not quick.tensors["out"].value.isnan().any():  # or it passes nothing
        for name, each in quick.tensors.items():
            value, sigma = map(each.chosen, (plain.tensors[name].value, plain.tensors[name].sigma))
            torch.testing.assert_close(
                each.value,
                value,
                rtol=1e-9,
                atol=1e-300 + 1e-9 * sigma[sigma.isfinite()].sum().item(),
            )
            assert (each.sigma <= sigma).all(), name
            assert torch.equal(each.sigma.isinf(), sigma.isinf()), name


@settings(max_examples=250)
@given(CASES, ARITHMETICS, st.data())
def test_the_quick_path_gives_the_plain_paths_verdict(case, arithmetic, data):
    problem, generator = problem_of(case), torch.Generator().manual_seed(case.seed)
    quick = Judge("k", arithmetic, source=ExpectationSource(SEARCHING))
    plain, got = expect(problem, arithmetic), {}
    wrong = data.draw(st.sampled_from([None, *plain.tensors]))
    noise, bias, spike = (data.draw(st.sampled_from(x)) for x in ([0.2, 1.2], [0, 0.7], [0, 5.5]))
    for name, each in plain.tensors.items():
        errors = torch.randn(each.value.shape, generator=generator) * 0.1
        if name == wrong:
            errors = errors * noise * 10 + bias
            errors.view(-1)[case.seed % errors.numel()] += spike
        got[name] = each.value + errors * each.sigma.nan_to_num(0, 0)
    first, second = (quick.verdict(problem, got, x) for x in (quick.expect(problem), plain))
    assert (first.status, first.message) == (second.status, second.message)
    for name, each in second.measurements.items():
        assert first.measurements[name].informative == each.informative
        assert first.measurements[name].rms_abs_error == pytest.approx(each.rms_abs_error, rel=1e-6)


@pytest.mark.parametrize("kernel", [tiled.attention, sound.online])
def test_the_screen_settles_nearly_every_case_of_a_sound_kernel(kernel):
    cases = [x for x, _ in zip(drawn(kernel), range(240), strict=False) if x.scores < 30_000]
    cases = [x for x in cases if is_screenable(Roundings(kernel.arithmetic, x))]
    cases = [x for x in cases if x.format_of("q") == x.dtype]  # FP8 weights leave it no margin
    results = [check_case(Setup(kernel, CPU, SEARCHING), each) for each in cases]
    ways = [each.reference for each in results if each.status == "pass"]
    assert ways.count("screened") > 0.85 * len(ways) > 30


@pytest.mark.parametrize(
    "kernel",
    [
        tiled_with(lambda given: {"scale": given["scale"] * 1.02}),
        tiled_with(lambda given: {"k": scaled_gradient(given["k"], 1.05)}),
        tiled_with(finish=lambda out, lse: (out, lse + 1e-3)),
    ],
)
@pytest.mark.parametrize("case", ["seq_q=70 values=peaked", "seq_q=90 sample_rows=16 causal=true"])
def test_a_failure_is_the_plain_paths(kernel, case):
    quick, plain = (check_case(Setup(kernel, CPU, x), Case.parse(case)) for x in (SEARCHING, PLAIN))
    assert quick.failed
    assert quick == plain


def test_errors_that_cancel_in_the_screens_mean_do_not_settle_it():
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(1, 1, 4096, 512)
    expected = Expected(100 * torch.randn_like(signs).sign(), torch.ones_like(signs))

    def settled(size):
        results = {"out": (expected.value + size * signs, expected)}
        return (
            screened(results, Case(seq_q=4096, head_dim=1024), is_fused=False, most=1)() is not None
        )

    assert settled(0.6)  # the limit on the mean is 0.64 here, and that on the RMS 1.125
    assert not settled(0.66)


@pytest.mark.parametrize("case", ["values=abyss scale=1", "bias=lowest bias_dims=bhq"])
def test_huge_scores_are_left_to_the_whole_budget(case):
    case = Case.parse(f"seq_q=20 {case}")
    quick, plain = (check_case(Setup(tiled.attention, CPU, x), case) for x in (SEARCHING, PLAIN))
    assert (quick.status, quick.reference) == (plain.status, None)


@pytest.mark.parametrize("empty_rows", [True, False])
def test_a_sample_holds_only_its_rows_and_takes_every_trial(empty_rows, monkeypatch):
    monkeypatch.setattr(heads, "PART_ELEMENTS", 700)
    case = Case.parse("heads_q=2 seq_q=90 seq_k=70 head_dim=8 causal=true sample_rows=16")
    found = ExpectationSource(SEARCHING).quickest(problem_of(case), Arithmetic())
    assert [x.value.shape[2] for x in found.tensors.values()] == [16, 90, 16, 70, 70]
    kernel = dataclasses.replace(tiled.attention, empty_rows=empty_rows)
    for each in (case, case.replace(causal=False)):
        result = check_case(Setup(kernel, CPU, SEARCHING), each, TrialSelection(most=1000))
        assert (result.status, result.reference) == ("pass", "screened")
    assert "merge" in result.trials


def test_one_case_is_shown_in_the_whole_budget_unless_it_is_large(monkeypatch):
    def says():
        return attncheck.check_case(tiled.attention, "seq_q=40", properties="values").text

    assert "screened" not in says()
    monkeypatch.setattr("attncheck.api.read_reference_options", lambda *_: source.SEARCHING)
    assert "screened, so these sigmas are upper bounds" in says()


@pytest.mark.parametrize(
    "text",
    [
        "softcap=500 values=abyss",
        "softcap=30 values=negative",
        "softcap=5 values=sharp dtype=fp16",
        "dtype=fp16 values=tiny scale=30 bias=lowest seq_q=33 seq_k=3000 head_dim=8 seed=1021",
    ],
)
def test_what_zeros_would_pass_does_not_count_as_checked(text):
    case = Case(**{"seq_q": 5, "seq_k": 300} | dict(each.split("=") for each in text.split()))
    kernel = dataclasses.replace(tiled.attention, arithmetic=Arithmetic())
    quick, plain = (check_case(Setup(kernel, CPU, x), case) for x in (SEARCHING, PLAIN))
    checked = [{x for x, y in z.measurements.items() if y.informative} for z in (quick, plain)]
    assert (quick.status, checked[0]) == (plain.status, checked[1])


def test_a_wrong_dropout_rate_is_named_in_a_sample():
    kernel = tiled_with(lambda given: {"dropout_p": 0.0}, lambda out, lse: (out * 2, lse))
    case = Case.parse("seq_q=64 dropout_p=0.5 sample_rows=16 grad=false")
    result = check_case(Setup(kernel, CPU, SEARCHING), case, TrialSelection())
    assert (result.kind, result.tensor) == ("wrong", "dropout")
