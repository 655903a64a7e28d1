"""Which cases a run gets: shipped suites, shards, steering, and those that failed before."""

import dataclasses
import hashlib
import itertools
import json
import random

import pytest
import unruly
from unruly import small_suite, stored

import attncheck
from attncheck import Case
from attncheck.kernels import registry, tiled
from attncheck.running.plan import Request, plans
from attncheck.suites import suite
from attncheck.suites.combinations import Combinations, labels_of, possible_labels
from attncheck.suites.drawing import stream
from attncheck.suites.units import Shard, units

UNRULY = unruly.__file__
FOUR_FEATURES = """
import attncheck
from attncheck.kernels import tiled

@attncheck.kernel(gqa=False, strides="contiguous")
def f(q, k, v, *, causal, alibi_slopes, softcap, sink_logits):
    return tiled.attention(**locals())
"""


def planned(name, kernel, cases=None):
    (plan,) = plans(Request(suite=name, kernels=[kernel], cases=cases, device="cpu"))
    return [unit.case for unit in plan.units(plan.kernels[0])]


@pytest.mark.parametrize("copies", [1, 3])
def test_shards_and_resumed_runs_have_the_units_of_the_whole(copies, monkeypatch):
    for module in ("drawing.stream", "units"):
        monkeypatch.setattr(f"attncheck.suites.{module}.STEERED_PAGES", 2)
    monkeypatch.setattr(stream, "_HYPOTHESIS_PAGES", 1)
    settings = dataclasses.replace(suite.load("smoke"), cases=130 * copies)
    kernel = attncheck.kernel(lambda q, k, v, *, causal, bias: q, cases_per_shape=copies)
    fixed = [Case(seed=seed) for seed in range(4)]
    whole = list(units(settings, kernel, fixed, 3, Shard()))
    assert [unit.number for unit in whole] == list(range(4 + 130 * copies))
    shards = [list(units(settings, kernel, fixed, 3, Shard(n, 3))) for n in (1, 2, 3)]
    assert sorted(itertools.chain(*shards), key=lambda unit: unit.number) == whole
    assert min(map(len, shards)) > len(whole) / 5
    done = set(random.Random(0).sample(range(len(whole)), 50)) | set(range(64, 100))
    left = list(units(settings, kernel, fixed, 3, Shard(), done))
    assert left == [unit for unit in whole if unit.number not in done]


@pytest.mark.slow
def test_the_gate_merges_shards_and_misses_one(command, tmp_path):
    small_suite(tmp_path)
    line = f"run small.toml --kernel {UNRULY}:plain --device cpu"
    command(f"{line} --out whole")
    for number in (1, 3):
        assert command(f"{line} --shard {number}/3 --out shards/{number}")[0] == 0
    code, out, _ = command("gate shards")
    assert (code, "missing shard" in out, "no run is 2/3" in out) == (1, True, True)
    assert "missing shard" in command("report shards --format md")[1]
    command(f"{line} --shard 2/3 --out shards/2")
    assert command("gate shards --baseline whole")[0] == 0
    cases = [each["case"] for number in (1, 2, 3) for each in stored(f"shards/{number}")]
    assert sorted(cases, key=str) == sorted((each["case"] for each in stored("whole")), key=str)
    assert "I from 1 to N" in command(f"{line} --shard 0/3")[2]


@pytest.mark.slow
def test_steering_reaches_combinations_that_chance_misses(monkeypatch):
    def missing():
        combinations = Combinations(possible_labels(tiled.attention.choices))
        for case in planned("smoke", "tiled", 240):
            combinations.add(labels_of(case))
        assert combinations.reached(3)[1] >= 969  # the triples of 19 features
        return len(combinations.missing)

    steered = missing()
    monkeypatch.setattr(stream, "_STEERED_IN_A_PAGE", 0)
    assert steered < missing() / 3


def test_a_run_says_which_combinations_it_reached(command, tmp_path):
    cases = ["causal=true alibi=true softcap=5", "causal=true sink_logits=true"]
    (tmp_path / "s.toml").write_text(f"cases = 0\ninclude = {cases}")
    (tmp_path / "four.py").write_text(FOUR_FEATURES)
    out = command("run s.toml --kernel four.py:f --out r")[1]
    assert "reached 4 of 6 pairs of features and 1 of 4 triples; not alibi + sink_logits" in out
    stated = json.loads((tmp_path / "r/run.json").read_text())["summary"]["four.py:f"]
    reported = json.loads(command("report r --format json")[1])["kernels"][0]["coverage"]
    assert reported["combinations"].items() <= stated.items()
    assert stated["not_reached"] == ["alibi + sink_logits", "sink_logits + softcap"]


def test_probing_near_the_limit_finds_what_drawing_did_not(tmp_path, monkeypatch):
    """Its error grows with the keys, and is over the limit only beyond those that are drawn."""

    @attncheck.kernel(gqa=False, gradients=[], dtypes=["bf16"])
    def attention(q, k, v):
        out = unruly.sound(q.float(), k, v)
        out[0, 0, 0, 0] += k.shape[2] / 64 * 2**-8 * 1.8
        return out.to(q.dtype)

    fixed = Case(seq_q=4, seq_k=64, values="uniform", grad=False)
    monkeypatch.setattr(stream.Stream, "page", lambda self, number: [fixed])
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(attention, device="cpu", out=tmp_path / "r")
    drawn, probe = stored(tmp_path / "r")
    assert (drawn["status"], probe["status"], caught.value.report.counts["fail"]) == (
        "pass",
        "fail",
        1,
    )
    monkeypatch.setattr("attncheck.suites.search.checker.NEAR", 2)
    assert attncheck.check(attention, device="cpu").passed


@pytest.mark.slow
def test_cases_that_failed_before_run_first_until_they_pass(command, tmp_path):
    small_suite(tmp_path)
    source = f"import runpy\nattention = runpy.run_path({UNRULY!r})[open('which').read()]"
    (tmp_path / "changing.py").write_text(source)
    line = "run small.toml --kernel changing.py:attention --device cpu --cases 16"
    for number, which in enumerate(["raises", "raises", "plain", "plain"]):
        (tmp_path / "which").write_text(which)
        command(f"{line} --seed {number} --out {number}")
    (shrunk,) = stored("0", shrunk=True)
    firsts = [(x[0]["case"] == shrunk["case"], x[0]["status"], len(x)) for x in map(stored, "123")]
    assert firsts == [(True, "fail", 21), (True, "pass", 21), (False, "pass", 20)]


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("nightly", lambda case: True),
        ("decode", lambda case: case.max_q <= 8 and not case.grad),
        ("fp8", lambda case: case.fp8 != "none"),
        ("long-context", lambda case: case.max_k >= 8191),
    ],
)
@pytest.mark.parametrize("gpu", [False, True])
def test_drawn_suites_draw_what_they_say(name, holds, gpu):
    settings = dataclasses.replace(suite.load(name, gpu=gpu), cases=40)
    cases = [unit.case for unit in units(settings, tiled.attention, [], 0, Shard())]
    assert len(cases) == 40
    assert all(map(holds, cases))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "fp8", "long-context", "models", "nightly", "release"])
def test_shipped_suites_pass_on_the_default_kernels(name, command):
    assert command(f"run {name} --cases 2 --in-process")[0] == 0


def test_the_models_have_their_shapes():
    for gpu in (False, True):
        cases = suite.load("models", gpu=gpu).include
        shapes = {(x.heads_q, x.heads_kv, x.head_dim, x.value_dim, x.window_left) for x in cases}
        assert {(32, 8, 128, 128, 4095), (64, 8, 64, 64, 127), (128, 1, 576, 512, None)} <= shapes
        for window in {case.window_left for case in cases} - {None}:
            assert any(case.window_left == window and case.max_k > window + 1 for case in cases)


@pytest.mark.parametrize(
    ("kernel", "digest"),
    [
        ("tiled", "9e971cd8cd39"),
        (lambda q, k, v: q, "3d5ca1823c04"),
        (
            attncheck.kernel(
                lambda q, k, v, *, causal, window, cu_seqlens_q, cu_seqlens_k: q,
                unequal_lengths=False,
                gqa=False,
                dtypes=["fp16"],
            ),
            "6c738d786940",
        ),
        (
            lambda q, k, v, *, causal, block_table, seqlens_k, k_descale, v_descale: q,
            "66cfdc15ddd9",
        ),
    ],
)
def test_the_release_suite_fits_any_kernel_and_never_changes(kernel, digest):
    cases = planned("release", kernel)
    choices = registry.resolve(kernel, "cpu").choices
    assert sum(not choices.refusal(case) for case in cases) >= 570
    assert hashlib.sha256("\n".join(map(str, cases)).encode()).hexdigest()[:12] == digest
