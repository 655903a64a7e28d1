"""The fused screen, inputs and measure against the plain ones, on a GPU or in the interpreter."""

import dataclasses
import itertools
import math
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import scaled_gradient, tiled_with

pytest.importorskip("triton")

from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import faults, registry, tiled
from attncheck.properties import inputs
from attncheck.properties.check import Setup, check_case
from attncheck.properties.expectations import fused_path, fused_screen, source
from attncheck.properties.expectations.source import PLAIN, SEARCHING
from attncheck.properties.observer import Observer
from attncheck.properties.selection import TrialSelection, members
from attncheck.properties.verdict import error_sums, fused_sums
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.expected import Expected, expect
from attncheck.reference.fused import launch
from attncheck.reference.fused.noise import FusedNoise
from attncheck.reference.fused.screen import screen
from attncheck.reference.noise import Noise
from attncheck.suites.workers import devices

DEVICE = devices.available()[0]
ON_A_GPU = DEVICE.type == "cuda"
SMALL = Case.parse("seq_q=30 seq_k=20 head_dim=8")
GQA = "heads_q=2 heads_kv=1 head_dim=24"


@pytest.fixture(autouse=True)
def _in_use(monkeypatch):
    """As in a process on a GPU that has had many cases, and has probed the kernels."""
    monkeypatch.setattr(fused_path, "DISTRUSTED", {})
    monkeypatch.setattr(fused_screen, "SCREENED", Counter({DEVICE: SEARCHING.fuses_after + 1}))
    monkeypatch.setattr(source, "FUSED_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(fused_screen, "_probe", lambda *_, **__: None)


def ratios(case, arithmetic, is_general):
    """Each tensor's sigmas over the plain ones, once the rest has been found to agree."""
    problem = fused_path.with_some_keep(inputs.build(case, DEVICE))
    fast, plain = screen(problem, arithmetic, is_general=is_general), expect(problem, arithmetic)
    assert list(fast.tensors) == list(plain.tensors)
    assert torch.equal(fast.empty_rows, plain.empty_rows)
    if fast.tensors["out"].value.isnan().any():
        return {}
    found = {}
    for name, right in plain.tensors.items():
        each, checked = fast.tensors[name], right.sigma.isfinite()
        assert torch.equal(each.sigma.isfinite(), checked), name
        assert ((each.value - right.value).abs() <= 1e-6 * right.sigma)[checked].all(), name
        found[name] = (each.sigma / right.sigma)[checked & (right.sigma > 1e-14)]
        assert (found[name] <= 1).all(), name
    return found


@pytest.mark.parametrize("is_general", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "text",
    [
        "seq_q=70 seq_k=100 causal=true head_dim=8",
        "seq_q=100 seq_k=40 causal=true dtype=fp16 head_dim=72 value_dim=40",
        "seq_q=9 seq_k=12 head_dim=150 value_dim=130 shared_kv=true sink_logits=true",
        f"{GQA} seq_q=40 mask=block bias=normal bias_dims=hk alibi=true grad=false",
        f"{GQA} seq_q=20 scale=-0.3 dropout_p=0.3 softcap=50 window_left=5 sink_tokens=2",
        f"{GQA} seq_q=9,0,20 seq_k=40,5,0 varlen=packed causal=true sink_logits=true",
        f"{GQA} seq_q=3 seq_k=70 paging=csr fp8=e4m3fn fp8_scale=page mask=topk topk=5",
        "seq_q=40 head_dim=8 values=tiny dtype=fp16",
    ],
)
def test_the_values_agree_and_the_sigmas_are_a_little_under_the_plain_ones(text, is_general):
    if not is_general:  # only the general kernels take FP8
        text = text.replace("fp8=e4m3fn fp8_scale=page", "")
    found = ratios(Case.parse(text), Arithmetic(fast_tanh=False), is_general)
    assert min(each.median() for each in found.values()) > 0.6


@pytest.mark.slow
@settings(max_examples=300 if ON_A_GPU else 25)
@given(st.data(), st.sampled_from([Arithmetic(), tiled.attention.arithmetic]))
def test_drawn_cases_stay_under_the_plain_budget(data, arithmetic):
    few = {"batch": [1, 2], "heads_q": [1, 2], "seq_q": range(33), "seq_k": range(50)}
    sizes = {"max_elements": 2**20} if ON_A_GPU else {"head_dim": 16, "value_dim": [8, 16], **few}
    case = data.draw(
        strategies.cases(**sizes, dtype=["bf16", "fp16"], fp8_operands="kv", softcap=None)
    )
    case = case.replace(grad=case.grad and case.bias == "none")
    assert fused_screen.computes(inputs.build(case, DEVICE), Roundings(arithmetic, case))
    ratios(case, arithmetic, is_general=True)


@pytest.mark.parametrize("shape", [(5,), (3, 7), (2, 3, 5), (2, 3, 50, 9)])
@pytest.mark.parametrize("method", ["bits", "normal", "uniform", "signs"])
def test_the_fused_noise_has_the_same_bits(shape, method):
    for seed in (0, 1, 2, 2**63 - 1):
        fast, plain = (getattr(x(seed, DEVICE), method)("k", shape) for x in (FusedNoise, Noise))
        assert torch.equal(fast, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("damage", [0.0, 9.0, math.inf, math.nan])
def test_errors_are_measured_as_plain_torch_does(dtype, damage):
    value = Noise(0, DEVICE).normal("value", (2, 3, 9, 70))
    value[0, 1] = 0
    sigma = (value.abs() / 100).float()
    got = value.mT.contiguous().mT.to(dtype)
    sigma[1, 0, 4:], got[1, 0, 4:] = math.inf, math.nan
    got[1, 2, 8, 69] += damage
    pairs = [(got, Expected(value, sigma))]
    (fast,), (right,) = (each.error_sums(pairs) for each in (fused_sums, error_sums))
    assert fast.worst == pytest.approx(right.worst)
    assert (fast.worst > 5) == (damage != 0)
    if math.isfinite(damage):
        assert fast[:10] == pytest.approx(right[:10])


def test_a_sound_kernel_passes_its_trials_by_the_fused_screen(monkeypatch):
    monkeypatch.setattr(source, "expect", None)
    monkeypatch.setattr(source, "screen", None)
    trials = TrialSelection(names=members(["merge", "stale:seed", "freed", "inputs"]))
    result = check_case(Setup(tiled.attention, DEVICE, SEARCHING), SMALL, trials)
    assert (result.status, result.reference, len(result.trials)) == ("pass", "screened", 4)


def test_a_failure_is_the_plain_paths():
    kernel = tiled_with(lambda given: {"k": scaled_gradient(given["k"], 1.2)})
    fast, plain = (check_case(Setup(kernel, DEVICE, x), SMALL) for x in (SEARCHING, PLAIN))
    assert fast.failed
    assert fast == plain


def miscompiled(monkeypatch, result, part, factor):
    real = launch.run

    def run(kernel, programs, arguments, form):
        real(kernel, programs, arguments, form)
        if form.result == result and form.budget:
            getattr(arguments[-1], part).mul_(factor)

    monkeypatch.setattr(launch, "run", run)


@pytest.mark.parametrize(
    ("result", "part", "factor"), [("out", "sigma", 2), ("dkv", "sigma", 2), ("dq", "value", 1.001)]
)
def test_an_audit_finds_a_wrong_screen(result, part, factor, monkeypatch):
    miscompiled(monkeypatch, result, part, factor)
    fused_screen.SCREENED[DEVICE] = fused_screen.AUDITED - 1
    found = check_case(Setup(tiled.attention, DEVICE, SEARCHING), SMALL)
    assert found.status == "pass"
    assert f"in the screen's {part}s of" in found.fallback


def test_an_audit_finds_a_measure_that_sees_no_error(monkeypatch):
    real = fused_sums._joined
    monkeypatch.setattr(fused_sums, "_joined", lambda *x: [y._replace(worst=0) for y in real(*x)])
    fused_screen.SCREENED[DEVICE] = fused_screen.AUDITED - 1
    assert (
        "measure of errors" in check_case(Setup(tiled.attention, DEVICE, SEARCHING), SMALL).fallback
    )


@pytest.mark.parametrize("factor", [1, 3])
def test_some_rows_of_a_large_case_are_watched(factor, monkeypatch):
    miscompiled(monkeypatch, "out", "sigma", factor)
    monkeypatch.setattr(source, "_is_large", lambda case: True)
    case = SMALL.replace(seq_q=40, heads_q=2, heads_kv=2, grad=False)
    found = check_case(Setup(tiled.attention, DEVICE, SEARCHING), case)
    assert (found.status, bool(found.fallback)) == ("pass", factor != 1)


def test_wrong_inputs_are_never_used(monkeypatch):
    fused_screen.noise_type.cache_clear()
    monkeypatch.setattr(FusedNoise, "start", lambda self, label: 0)
    built = source.ExpectationSource(SEARCHING).built(SMALL, DEVICE)
    assert torch.equal(built.q, inputs.build(SMALL, DEVICE).q)
    assert "in the inputs" in fused_path.DISTRUSTED[DEVICE]


def test_the_plain_path_compiles_nothing(monkeypatch):
    monkeypatch.setattr(launch, "run_simple", None)
    options = dataclasses.replace(SEARCHING, path="plain")
    assert check_case(Setup(tiled.attention, DEVICE, options), SMALL).reference is None
    assert not fused_path.DISTRUSTED


def unawaited(kernel, case, *names):
    """The result when verdicts are read only at the end, and when each is read at once."""
    kernel, trials = registry.resolve(kernel, DEVICE), TrialSelection(names=members(names))
    setups = (Setup(kernel, DEVICE, SEARCHING, Observer(waits=x)) for x in (False, True))
    return [check_case(each, Case.parse(case), trials) for each in setups]


WITNESSES = tomllib.loads((Path(__file__).parents[1] / "witnesses.toml").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("page_tail_leaks", "reads_past_row_end", "writes_beside_query", "writes_past_output"),
        *("clears_page_tails", "plan_misses_scale", "output_buffer_reused", "future_sink_tokens"),
        *("lse_changes_base", "keys_cached_by_address"),
    ],
)
def test_a_verdict_that_is_put_off_is_the_same(name):
    witness = WITNESSES[name]
    trials = [witness.get("trial", "repeat"), "inference", "decode"]
    later, at_once = unawaited(getattr(faults, name), witness["case"], *trials)
    assert later.failed
    said = [(x.kind, x.trial, x.trials, x.tensor, x.variant) for x in (later, at_once)]
    assert said[0] == said[1]


@pytest.mark.parametrize("flips", [False, True])
def test_one_other_bit_is_seen_when_its_verdict_is_put_off(flips):
    calls = itertools.count()

    def finish(out, lse):
        out.view(torch.int16)[0, 0, 3, 2] ^= flips and next(calls) == 2
        return out, lse

    later, _ = unawaited(tiled_with(finish=finish), f"{SMALL} grad=false", "repeat")
    assert later.kind == ("nondeterministic" if flips else None)


def test_a_fault_that_strikes_once_is_not_lost_when_its_verdict_is_put_off():
    calls = itertools.count()
    once = tiled_with(finish=lambda out, lse: (out * (1 + (next(calls) == 3)), lse))
    later, _ = unawaited(once, f"{SMALL} grad=false", "decode", "merge", "freed")
    assert (later.kind, later.trial, later.trials) == (
        "wrong",
        "merge",
        ("freed", "decode:last", "merge"),
    )


@pytest.mark.slow
def test_a_sound_kernel_passes_when_its_verdicts_are_put_off():
    names = "mask", "repeat", "memory", "merge", "stale:layout-q", "offsets:heads-31"
    later, at_once = unawaited(tiled.attention, "heads_q=2 seq_q=9 head_dim=8", *names)
    assert (later.status, later.trials) == ("pass", at_once.trials)
