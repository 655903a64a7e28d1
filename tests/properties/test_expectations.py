"""Where expectations come from, and how large ones are made and measured in parts."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from judging import CPU, measure, problem_of, tiled_with

import attncheck
from attncheck import Arithmetic, Case, InputError, strategies
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.properties.check import Setup, check_case
from attncheck.properties.expectations import source
from attncheck.properties.expectations.cache import ExpectationCache
from attncheck.properties.expectations.source import ExpectationSource, ReferenceOptions
from attncheck.properties.verdict import error_sums
from attncheck.reference.attention import heads
from attncheck.reference.expected import Expected, expect
from attncheck.suites.workers import devices
from attncheck.suites.workers.runners import Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

CASE = Case.parse("heads_q=2 seq_q=30 seq_k=20 head_dim=8 causal=true")
WRONG = tiled_with(finish=lambda out, lse: (out * 1.1, lse))
DISTINCT = {"values": "normal", "layout_q": "contiguous"}  # no head has another's rows


@settings(max_examples=80)
@given(strategies.cases(heads_q=[4, 6], seq_q=range(20), seq_k=range(20), head_dim=8, **DISTINCT))
def test_a_few_heads_at_a_time_give_the_whole(case):
    problem, compute = problem_of(case), partial(expect, arithmetic=Arithmetic())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "PART_ELEMENTS", 700)
        parted = heads.by_heads(compute, problem)
    whole = compute(problem)
    assert torch.equal(parted.empty_rows, whole.empty_rows)
    assert list(parted.tensors) == list(whole.tensors)
    for name, each in whole.tensors.items():
        torch.testing.assert_close(parted.tensors[name].value, each.value, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(parted.tensors[name].sigma, each.sigma, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("elements", [1, 20, 50, 150])
@pytest.mark.parametrize("damage", [0.0, 9.0, torch.inf])
def test_a_result_measured_in_pieces_measures_the_same(elements, damage, monkeypatch):
    value, noise = torch.randn(2, 2, 3, 5, 8, generator=torch.Generator().manual_seed(0)).double()
    got, expected = value + noise / 2, Expected(value, torch.ones_like(value))
    got[1, 2, 3, 4] += damage
    whole = measure("out", got, expected, Case())
    monkeypatch.setattr(error_sums, "PIECE_ELEMENTS", elements)
    parted = measure("out", got, expected, Case())
    assert (parted.index, parted.passed) == (whole.index, not damage)
    assert vars(parted) | {"index": 0} == pytest.approx(vars(whole) | {"index": 0}, rel=1e-12)


def test_the_next_kernel_takes_the_expectation_from_the_cache(tmp_path, monkeypatch):
    shared = ReferenceOptions(cache=ExpectationCache(tmp_path, 2**20))
    first = check_case(Setup(tiled.attention, CPU, shared), CASE)
    assert first.reference is None
    with monkeypatch.context() as patch:
        patch.setattr(source, "expect", None)
        again = check_case(Setup(tiled.attention, CPU, shared), CASE)
    assert again == dataclasses.replace(first, reference="shared")
    assert check_case(Setup(WRONG, CPU, shared), CASE) == check_case(Setup(WRONG, CPU), CASE)
    other = dataclasses.replace(tiled.attention, arithmetic=Arithmetic(prescaled=True))
    assert check_case(Setup(other, CPU, shared), CASE).reference is None


@pytest.mark.parametrize(
    ("kernel", "case", "room"),
    [
        (WRONG, CASE, 2**20),
        (tiled.attention, CASE.replace(dropout_p=0.5), 2**20),
        (tiled.attention, CASE, 99),
    ],
    ids=["failure", "dropout", "no room"],
)
def test_what_is_not_cached(kernel, case, room, tmp_path):
    check_case(Setup(kernel, CPU, ReferenceOptions(cache=ExpectationCache(tmp_path, room))), case)
    assert not any(each.stat().st_size for each in tmp_path.iterdir())


def test_all_processes_share_the_caches_room(tmp_path):
    for seed in range(5):
        anew = ReferenceOptions(cache=ExpectationCache(tmp_path, 70_000))
        check_case(Setup(tiled.attention, CPU, anew), CASE.replace(seed=seed))
    assert 30_000 < sum(each.stat().st_size for each in tmp_path.iterdir()) <= 70_000


def test_a_damaged_cache_fails_no_sound_kernel(tmp_path):
    cache, problem = (
        ExpectationCache(tmp_path, 2**20),
        inputs.build(tiled.attention.adopt(CASE), CPU),
    )
    damaged = expect(problem, tiled.attention.arithmetic)
    damaged.tensors["dk"].value.mul_(2)
    cache.store(problem, tiled.attention.arithmetic, damaged)
    (file,) = (each for each in tmp_path.iterdir() if each.name != "taken")
    for _ in range(2):
        result = check_case(Setup(tiled.attention, CPU, ReferenceOptions(cache=cache)), CASE)
        assert (result.status, result.reference) == ("pass", None)
        file.write_bytes(file.read_bytes()[:-9])


@pytest.mark.slow
def test_a_run_of_two_kernels_shares_and_says_so(command):
    Path("two.py").write_text(
        "import attncheck\nfrom torch.nn.functional import scaled_dot_product_attention as sdpa\n"
        "def attend(q, k, v): return sdpa(q, k, v, enable_gqa=True)\n"
        "first, second = (attncheck.kernel(attend, name=x) for x in ('first', 'second'))\n"
    )
    status, out, _ = command(
        "run --kernel two.py:first --kernel two.py:second --cases 9 --device cpu --out run"
    )
    records = [*map(json.loads, Path("run/results.jsonl").read_text().splitlines())]
    shared = [x["kernel"] for x in records if x.get("reference") == "shared"]
    assert status == 0
    assert set(shared) == {"two.py:second"}
    assert len(shared) >= 8
    assert f"second: the reference was shared in {len(shared)} cases" in out


@pytest.mark.slow
def test_the_fused_path_on_a_cpu_falls_back_and_a_resumed_run_remembers(command, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    line = "run --kernel sdpa-math --device cpu --reference fused --cases 3 --in-process --out run"
    for status, out, _ in (command(line), command("run --resume --out run")):
        assert status == 0
        assert "in 3 cases the reference took the plain path, since" in out
    assert json.loads(Path("run/run.json").read_text())["reference"] == "fused"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"reference": "fast"}, "auto, plain, fused"),
        ({"reference_device": "tpu"}, "unknown device"),
    ],
)
def test_bad_choices_are_named(given, words):
    with pytest.raises(InputError, match=words):
        attncheck.check_case(tiled.attention, CASE, **given)


@pytest.mark.parametrize("other", devices.available(), ids=str)
def test_the_reference_may_run_on_any_device(device, other):
    case, there = CASE.replace(bias="normal"), ReferenceOptions(device=other)
    assert check_case(Setup(tiled.attention, device, there), case).status == "pass"
    assert check_case(Setup(WRONG, device, there), case).failed


@pytest.mark.parametrize(
    ("kernel", "reference", "visible", "within"),
    [
        ("cuda:2", "cuda:0", "2,0", "cuda:1"),
        ("cuda:2", "cuda:2", "2", "cuda:0"),
        ("cpu", "cuda:3", "3", "cuda:0"),
        ("cuda:1", "cpu", "1", "cpu"),
    ],
)
def test_a_worker_sees_the_references_gpu(kernel, reference, visible, within, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    there = ReferenceOptions(device=torch.device(reference))
    worker = Worker(tiled.attention, torch.device(kernel), TimeoutPolicy(1), 1, options=there)
    worker.close()
    assert worker._job.environment["CUDA_VISIBLE_DEVICES"] == visible
    assert str(worker._job.options.device) == within


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "meta"), (5.0, "cpu"), (torch.inf, "cpu")])
def test_a_large_case_leaves_a_device_whose_float64_is_slow(seconds, chosen, monkeypatch):
    monkeypatch.setattr(source, "_product_seconds", lambda x: 1.0 if x == CPU else seconds)
    monkeypatch.setattr(source, "_is_slow", source._is_slow.__wrapped__)
    monkeypatch.setattr(source, "LARGE", CASE.scores)
    reference = ExpectationSource(ReferenceOptions())
    assert reference._device(inputs.build(CASE, CPU).mapped(lambda x: x.to("meta"))).type == chosen
    assert bool(reference.fallback) == (chosen == "cpu")


@pytest.mark.parametrize(
    ("text", "is_fused"),
    [
        ("heads_q=4 seq_q=8192", True),
        ("heads_q=3 seq_q=8192", False),
        ("heads_q=256 seq_q=16 seq_k=131072", False),
        ("heads_q=4 seq_q=8192 sample_rows=64", False),
    ],
)
def test_a_gpu_takes_the_fused_path_where_it_pays(text, is_fused, monkeypatch):
    monkeypatch.setattr(ExpectationSource, "plain", lambda *_: None)
    problem = dataclasses.replace(inputs.build(CASE, CPU), case=Case.parse(text))
    reference = ExpectationSource(
        ReferenceOptions(
            device=torch.device("cuda:0"), obstacle="it was tried", screens_from=torch.inf
        )
    )
    reference.quickest(problem, Arithmetic())
    assert bool(reference.fallback) == is_fused
