"""The fused reference against the plain one: on a GPU if there is one, else in the interpreter."""

import dataclasses
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import scaled_gradient, tiled_with

from attncheck.properties.check import Setup

pytest.importorskip("triton")

from compiling import compiling
from fused_agreement import largest, scale_of

import attncheck
from attncheck import Arithmetic, Case, strategies
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.properties.check import check_case
from attncheck.properties.expectations import fused_path
from attncheck.properties.expectations.cache import ExpectationCache
from attncheck.properties.expectations.source import ReferenceOptions
from attncheck.properties.selection import TrialSelection
from attncheck.reference.case import OFF
from attncheck.reference.expected import expect
from attncheck.reference.features import FEATURES
from attncheck.reference.fused import budget, launch
from attncheck.reference.fused import expected as fused
from attncheck.suites.workers import devices

DEVICE = devices.available()[0]
ON_A_GPU = DEVICE.type == "cuda"
FUSED = ReferenceOptions("fused")
SMALL = Case.parse("seq_q=40 seq_k=20 head_dim=8")
GQA = "heads_q=2 heads_kv=1 head_dim=24"
ARITHMETICS = [
    Arithmetic(),
    Arithmetic(prescaled=True, rounded_sum=True),
    Arithmetic(rounding="truncate", flush_subnormals=True, matmul="tf32"),
    Arithmetic(scores="input", accumulator="input", gradient_accumulator="input"),
]


@pytest.fixture(autouse=True)
def _fresh_trust(monkeypatch):
    monkeypatch.setattr(fused_path, "DISTRUSTED", {})


@pytest.fixture
def _probed(monkeypatch):
    """As if the fused path had passed its check before use."""
    monkeypatch.setattr(fused_path, "_probe", lambda *_: None)


def both(case, arithmetic=ARITHMETICS[0]):
    problem = fused_path.with_some_keep(inputs.build(case, DEVICE))
    fast, plain = (path(problem, arithmetic) for path in (fused.expect, expect))
    assert list(fast.tensors) == list(plain.tensors)
    assert torch.equal(fast.empty_rows, plain.empty_rows)
    fused_path.require_agreement(fast.tensors, plain.tensors)
    return fast.tensors, plain.tensors


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "seq_q=70 seq_k=100 causal=true head_dim=8",
        "seq_q=100 seq_k=40 causal=true dtype=fp16 head_dim=72 value_dim=40",
        "seq_q=40 seq_k=140 causal=true align=top_left head_dim=8 dtype=fp32",
        "seq_q=200 window_left=20 window_right=3 sink_tokens=4 head_dim=8",
        "seq_q=9 seq_k=12 head_dim=150 value_dim=130 shared_kv=true sink_logits=true",
        f"{GQA} seq_q=40 mask=block bias=normal bias_dims=hk softcap=5 alibi=true",
        f"{GQA} seq_q=20 bias=neg_inf bias_dims=qk scale=-0.3 dropout_p=0.3",
        f"{GQA} seq_q=9,0,20 seq_k=40,5,0 varlen=packed causal=true sink_logits=true",
        "heads_q=4 heads_kv=2 seq_q=3 seq_k=70 head_dim=8 mask=topk topk=5 grad=false",
        f"{GQA} seq_q=3 seq_k=70 paging=csr fp8=e4m3fn fp8_operands=qkv fp8_scale=page",
        "seq_q=20 seq_k=60 head_dim=8 scale=8",  # weights whose squares float32 cannot hold
        "seq_q=40 head_dim=8 values=tiny dtype=fp16",
    ],
)
def test_the_values_agree_and_the_budget_is_near_the_plain_one(text):
    fast, plain = both(Case.parse(text))
    for name, right in plain.items():
        value, sigma = fast[name].value, fast[name].sigma
        assert largest(value - right.value) <= 1e-12 * largest(right.value), name
        assert torch.equal(sigma.isinf(), right.sigma.isinf())
        ratios = (sigma / right.sigma)[right.sigma.isfinite()]
        assert 0.6 < ratios.median() < 1.02, name
        assert name != "dv" or ratios.min() > 0.5


@pytest.mark.slow
@settings(max_examples=300 if ON_A_GPU else 10)
@given(st.data(), st.sampled_from(ARITHMETICS))
def test_drawn_cases_agree(data, arithmetic):
    few = {"batch": [1, 2], "heads_q": [1, 2], "seq_q": range(33), "seq_k": range(50)}
    sizes = {"max_elements": 2**22} if ON_A_GPU else {"head_dim": 16, "value_dim": [8, 16], **few}
    unfused = {x.field: OFF[x.field] for x in FEATURES if not x.fused and x.field in OFF}
    case = data.draw(strategies.cases(**sizes, **unfused))
    fast, plain = both(case, arithmetic)
    for name, right in plain.items():
        assert largest(fast[name].value - right.value) <= 1e-12 * scale_of(right, case), name


@pytest.mark.slow
def test_the_fused_budget_tightens_with_sums_that_do_not_drift():
    case = Case.parse("dtype=fp32 seq_q=3 seq_k=1500 head_dim=8 values=uniform")
    fast, plain = both(case, Arithmetic(drifting_sums=False))
    for name, right in plain.items():
        assert 0.6 < (fast[name].sigma / right.sigma).median() < 1.02, name


def test_rows_that_the_plain_budget_gives_up_are_no_disagreement():
    _, plain = both(Case.parse("dtype=fp16 seq_q=9 head_dim=16 values=abyss"), ARITHMETICS[3])
    assert not plain["dq"].sigma.isfinite().any()


@pytest.mark.slow
def test_scores_that_rise_far_along_a_row_agree():
    problem = inputs.build(Case.parse("seq_q=3 seq_k=200 head_dim=8 grad=false"), DEVICE)
    bias = 7.0 * torch.arange(200, device=DEVICE).view(1, 1, 1, -1)  # past the range of exp
    problem = dataclasses.replace(problem, bias=bias)
    fast, plain = (x(problem, Arithmetic()).tensors for x in (fused.expect, expect))
    for name, right in plain.items():
        assert largest(fast[name].value - right.value) <= 1e-12 * largest(right.value), name


@pytest.mark.slow
def test_hidden_tiles_are_not_visited(monkeypatch):
    if ON_A_GPU:
        pytest.skip("it counts the interpreter's steps")
    from attncheck.reference.fused import tiles

    steps, real = [], tiles.factors
    monkeypatch.setattr(tiles, "factors", lambda *given: steps.append(1) or real(*given))

    def products(text, mask=None):
        steps.clear()
        problem = inputs.build(Case.parse(f"seq_q=192 head_dim=8 grad=false {text}"), DEVICE)
        fused.expect(dataclasses.replace(problem, mask=mask), Arithmetic())
        return len(steps)

    whole = products("")
    assert products("causal=true window_left=5") < 0.45 * whole
    documents = torch.block_diag(*torch.ones(3, 64, 64, dtype=torch.bool))[None, None]
    assert products("mask=document", documents) == products("mask=document", documents | True) / 3


@pytest.mark.slow
def test_a_sound_kernel_passes_and_the_result_says_how():
    report = attncheck.check_case(
        tiled.attention, SMALL, device=DEVICE, properties="values", reference="fused"
    )
    assert report.passed
    assert "The reference was fused." in report.text


@pytest.mark.slow
@pytest.mark.usefixtures("_probed")
def test_a_failure_is_the_plain_paths():
    kernel = tiled_with(lambda given: {"k": scaled_gradient(given["k"], 1.2)})
    fast, plain = (
        check_case(Setup(kernel, DEVICE, x), SMALL) for x in (FUSED, ReferenceOptions("plain"))
    )
    assert fast.failed
    assert fast == plain


@pytest.mark.usefixtures("_probed")
@pytest.mark.parametrize("trial", ["repeat", "merge", "mask"])
def test_a_budget_that_is_too_tight_fails_no_sound_kernel(trial, monkeypatch):
    real = budget._variance
    monkeypatch.setattr(budget, "_variance", lambda *given: real(*given) * 1e-6)
    selection = TrialSelection(names=frozenset([trial]))
    result = check_case(Setup(tiled.attention, DEVICE, FUSED), SMALL.replace(grad=False), selection)
    assert (result.status, result.reference, result.fallback) == ("pass", None, None)
    assert len(result.trials) == 1


def miscompiled(monkeypatch, result, factor, *, in_budget=False, where=...):
    real = launch.run

    def run(kernel, programs, arguments, form):
        real(kernel, programs, arguments, form)
        if (form.result, form.budget) == (result, in_budget):
            arguments[-2][0][where] *= factor

    monkeypatch.setattr(launch, "run", run)


@pytest.mark.slow
@pytest.mark.usefixtures("_probed")
@pytest.mark.parametrize(
    ("result", "factor", "in_budget", "words"),
    [
        ("out", 1 + 1e-7, False, "values of out"),
        ("dq", math.nan, False, "not finite"),
        ("dq", 1.0001, False, "sums of dk"),
        ("dk", 1.0001, False, "sums of dk"),
        ("dv", 1.0001, False, "sums of dv"),
        ("out", 100.0, True, "budget of out"),
    ],
)
def test_a_wrong_fused_path_is_given_up_during_a_run(result, factor, in_budget, words, monkeypatch):
    miscompiled(monkeypatch, result, factor, in_budget=in_budget)
    case = SMALL.replace(grad=result != "out")
    found = check_case(Setup(tiled.attention, DEVICE, FUSED), case)
    assert (found.status, found.reference) == ("pass", None)
    assert words in found.fallback
    monkeypatch.setattr(launch, "run", None)
    assert check_case(Setup(tiled.attention, DEVICE, FUSED), case).fallback == found.fallback


@pytest.mark.usefixtures("_probed")
def test_a_wrong_row_outside_the_sample_is_found_when_it_would_fail_a_kernel(monkeypatch):
    case = SMALL.replace(grad=False)
    sampled = fused_path.sampled_rows(case.replace(sample_rows=fused_path.SPOT_ROWS))
    miscompiled(monkeypatch, "out", 2.0, where=(0, 0, min({*range(case.max_q)} - {*sampled})))
    found = check_case(Setup(tiled.attention, DEVICE, FUSED), case)
    assert found.status == "pass"
    assert "values of out" in found.fallback


@pytest.mark.slow
@pytest.mark.usefixtures("_probed")
def test_what_was_found_wrong_is_not_shared(monkeypatch, tmp_path):
    miscompiled(monkeypatch, "dbias", 2.0)
    shared = ReferenceOptions("fused", cache=ExpectationCache(tmp_path, 2**20))
    found = check_case(Setup(tiled.attention, DEVICE, shared), SMALL.replace(bias="normal"))
    assert "values of dbias" in found.fallback
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("_probed")
def test_a_budget_that_checks_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr(budget.totals, "summed_variance", lambda *given: given[2] * math.nan)
    found = check_case(Setup(tiled.attention, DEVICE, FUSED), SMALL.replace(sink_logits=True))
    assert "not finite" in found.fallback


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os.abort()", "1 / 0"])
def test_a_crash_in_the_fused_path_is_not_the_kernels(fault, command):
    Path("mine.py").write_text(
        "import os, attncheck\n"
        "from attncheck.kernels import tiled\n"
        "from attncheck.properties.expectations import fused_path\n"
        "@attncheck.kernel\n"
        "def sound(q, k, v):\n"
        f"    fused_path._watched, fused_path.device_fault = lambda *_: {fault}, lambda _: 'lost'\n"
        "    return tiled.attention(q, k, v)\n"
    )
    status, out, _ = command("run --kernel mine.py:sound --reference fused --cases 3")
    assert status == 0
    assert "took the plain path, since the fused path crashed or hung" in out


@pytest.mark.slow
def test_what_no_sample_shows_is_found_before_use(monkeypatch):
    fused_path._probe.cache_clear()
    miscompiled(monkeypatch, "dv", 100.0, in_budget=True)
    assert "budget of dv" in check_case(Setup(tiled.attention, DEVICE, FUSED), SMALL).fallback


@pytest.mark.usefixtures("_probed")
def test_a_compiler_that_raises_is_not_the_kernels_fault(monkeypatch):
    def run(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(launch, "run", run)
    with pytest.warns(UserWarning, match="took the plain path.*no such instruction"):
        report = attncheck.check(
            dataclasses.replace(tiled.attention), cases=3, device=DEVICE, reference="fused"
        )
    assert report.passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_each_kernel_compiles_and_fits(target):
    built = {line.split()[1] for line in compiling("fused_compile.py", target).splitlines()}
    results = ("out", "dq", "dk", "dv", "dbias")
    whole = {f"{result}:{kind}" for result in results for kind in ("value", "budget")}
    assert built == whole | {"out:screen", "dq:screen", "dkv:screen", "widen", "add_up", "hash"}
