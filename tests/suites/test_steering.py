"""Steering by the kernel's dispatch: what it finds, what it stores, and what the gate says."""

import contextlib
import itertools
import json
import os
import random
import types
from pathlib import Path

import project
import pytest
import torch
import unruly
from unruly import stored

import attncheck
from attncheck import CheckFailed
from attncheck.kernels import tiled
from attncheck.properties import inputs
from attncheck.properties.signature import launches
from attncheck.properties.signature.path import LAUNCHES
from attncheck.properties.signature.path import Path as DispatchPath
from attncheck.suites.runs.paths import PathNumbers
from attncheck.suites.steering import steering
from attncheck.suites.steering.breeding import Breeding
from attncheck.suites.steering.mutations import Mutations
from attncheck.suites.steering.scouting import Scouting
from attncheck.suites.steering.substitutions import Substitutions
from attncheck.suites.suite import load

declared = attncheck.kernel(gqa=False, gradients=[], strides="contiguous")
NARROW = "if q.shape[2] == 77 and q.shape[3] == 16: scores = scores * {}"


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "s.toml").write_text(project.SUITE.format(cases=100).replace("3000", "40000"))
    return tmp_path / "s.toml"


def check(kernel, suite, **options):
    return attncheck.check(kernel, suite, device="cpu", properties="values", **options)


def narrow(factor):
    @declared
    def attention(q, k, v):
        if q.shape[2] == 11 and k.shape[2] % 37 == 0 and q.shape[3] == 64:
            v = v * factor
        return unruly.sound(q, k, v)

    return attention


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_it_finds_a_narrow_path_that_chance_misses(suite, seed):
    assert check(narrow(2), suite, seed=seed, steer=False).passed
    with pytest.raises(CheckFailed) as caught:
        check(narrow(2), suite, seed=seed, fail_fast=True)
    assert caught.value.report.failures[0].max_q == 11
    assert (
        "reached 8 paths of its dispatch, in 4 signatures"
        in check(narrow(1), suite, seed=seed).text
    )


@pytest.mark.slow
def test_both_sides_of_a_boundary_are_tested_though_no_constant_names_it(suite, tmp_path):
    limit = 10 * 10 - 7

    @declared
    def attention(q, k, v):
        return unruly.sound(q, k, v) if k.shape[2] <= limit else unruly.sound(q, k, v).clone()

    check(attention, suite, out=tmp_path / "r")
    steered = [x["case"] for x in stored(tmp_path / "r") if x.get("steered")]
    assert {93, 94} <= {each.max_k for each in steered}


@pytest.mark.slow
def test_features_are_spread_over_a_rare_path(suite):
    @declared
    def attention(q, k, v, *, softcap):
        scores = q.float() @ k.float().mT * q.shape[3] ** -0.5
        capped = scores if softcap is None else softcap * (scores / softcap).tanh()
        scores = scores if q.shape[2] == 23 else capped
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    with pytest.raises(CheckFailed) as caught:
        check(attention, suite, fail_fast=True)
    assert caught.value.report.failures[0].softcap


@pytest.mark.slow
def test_steered_cases_come_on_top_and_a_kernel_without_dispatch_gets_none(suite, tmp_path):
    def cases(kernel, name, **options):
        check(kernel, suite, out=tmp_path / name, **options)
        return [(x["case"], "steered" in x) for x in stored(tmp_path / name)]

    listed, steered = cases(narrow(1), "a", steer=False), cases(narrow(1), "b")
    assert [x for x in steered if not x[1]] == listed != steered
    assert cases(declared(unruly.sound), "c") == listed


@pytest.mark.slow
def test_like_and_resume_keep_steered_cases_and_the_gate_names_a_lost_path(fresh):
    project.write(body=NARROW.format(1), cases=60)
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("3000", "20000"))
    line = "run --kernel mine.py:attention --property values"
    assert fresh(f"{line} suite.toml --out old")[0] == 0
    old = stored("old")
    assert any(x["case"].max_q == 77 and x.get("steered") for x in old)

    code, out, _ = fresh("run --resume --cases 70 --out old")
    cases = [x["case"] for x in stored("old")]
    assert (code, stored("old")[: len(old)], len({*cases})) == (0, old, len(cases))
    assert sum("unit" in x for x in stored("old")) == 70
    assert f"steered {sum('steered' in x for x in stored('old'))} more cases" in out

    project.write(body=NARROW.format(2), cases=60)
    assert fresh(f"{line} --like old --out broken")[0] == 1
    project.write(cases=60)
    assert fresh(f"{line} --like old --out new")[0] == 0
    code, out, _ = fresh("gate new --baseline old")
    assert (code, "did not reach 4 paths" in out, "attention: " in out) == (0, True, True)
    assert "did not reach" not in fresh("gate old --baseline new")[1]
    report = json.loads(fresh("report old --format json")[1])
    assert report["kernels"][0]["coverage"]["paths"]["reached"] == 6


@pytest.mark.slow
def test_a_run_that_steers_elsewhere_is_no_loss_of_coverage(fresh):
    project.write(body=NARROW.format(1), cases=50)
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("3000", "20000"))
    line = "run suite.toml --kernel mine.py:attention --property values"
    fresh(f"{line} --out old")
    fresh(f"{line} --no-steer --out new")
    assert len(stored("old")) > 1.15 * len(stored("new"))
    assert fresh("gate new --baseline old")[0] == 0


@pytest.mark.slow
def test_a_crash_under_the_watch_is_not_blamed_on_the_kernel(suite):
    @declared
    def attention(q, k, v):
        import sys

        if sys.gettrace():
            os.abort()
        return (
            (q.float() @ k.float().mT * q.shape[3] ** -0.5)
            .softmax(-1)
            .matmul(v.float())
            .to(q.dtype)
        )

    with pytest.warns(UserWarning, match="watched for its paths"):
        report = check(attention, suite, cases=30, workers=1)
    assert report.counts["pass"] == 32  # the two that it watched were checked again
    assert "2 calls failed while watched" in report.text.splitlines()[-1]


@pytest.mark.slow
def test_a_crash_on_a_scouted_path_is_confirmed_as_a_case(suite):
    @declared
    def attention(q, k, v):
        if q.shape[2] == 23 and k.shape[2] == 41:
            os.abort()
        return (
            (q.float() @ k.float().mT * q.shape[3] ** -0.5)
            .softmax(-1)
            .matmul(v.float())
            .to(q.dtype)
        )

    with pytest.raises(CheckFailed, match=r"(?s)crashed.*seq_q=23 seq_k=41"):
        check(attention, suite, workers=1, fail_fast=True)


@pytest.mark.slow
@pytest.mark.parametrize("with_launches", [False, True])
@pytest.mark.parametrize("name", ["packed_groups", "resident_keys", "shared_prefix"])
def test_a_deep_path_gets_its_corners_and_features_soon(name, with_launches, suite, monkeypatch):
    """On a GPU, torch's operators add a set of kernels that turns with every size."""
    build, sizes = inputs.build, []

    def noting(case, *arguments):
        sizes[:] = case.max_q.bit_length(), case.max_k.bit_length(), case.heads_q.bit_length()
        return build(case, *arguments)

    @contextlib.contextmanager
    def profiler(found, device):
        yield
        found[f"{LAUNCHES}gemm<{sizes}>"] = DispatchPath()

    if with_launches:
        monkeypatch.setattr(inputs, "build", noting)
        monkeypatch.setattr(launches, "on_the_gpu", profiler)
    suite.write_text("cases = 60\ntime = 600\nshrink_time = 0\n")
    kernel = f"{Path(__file__).parents[2]}/benchmarks/narrow_faults.py:{name}"
    with pytest.raises(CheckFailed) as caught:
        attncheck.check(
            kernel, suite, device="cpu", properties="values", workers=0, seed=3, fail_fast=True
        )
    assert "steered" in caught.value.report.text


@pytest.mark.slow
@pytest.mark.parametrize("are_plentiful", [False, True])
def test_sets_of_gpu_kernels_are_bred_unless_chance_finds_plenty(are_plentiful, suite, monkeypatch):
    launched, steps, step = [], [], Breeding.step

    def odd_dim(dim):
        return 0 if dim % 8 == 0 else dim

    @attncheck.kernel(gqa=False, gradients=[], strides="contiguous", head_dims=range(1, 129))
    def attention(q, k, v):
        launched[:] = [f"kernel<{(q.shape, k.shape) if are_plentiful else odd_dim(q.shape[3])}>"]
        return unruly.sound(q, k, v)

    @contextlib.contextmanager
    def profiler(found, device):
        yield
        found |= {LAUNCHES + each: DispatchPath() for each in launched}

    monkeypatch.setattr(launches, "on_the_gpu", profiler)
    monkeypatch.setattr(Breeding, "step", lambda self: steps.append(self) or step(self))
    out = suite.with_name("run")
    attncheck.check(attention, suite, device="cpu", cases=60, workers=0, out=out)
    assert bool(steps) != are_plentiful
    drawn, steered = ([x for x in stored(out) if ("steered" in x) == y] for y in (False, True))
    dims = [{odd_dim(x["case"].head_dim) for x in each} for each in (drawn, steered)]
    assert are_plentiful or len(dims[1] - dims[0]) >= 15
    assert min(len(x["trials"]) for x in steered) == 1 < min(len(x["trials"]) for x in drawn)


def test_paths_are_read_as_they_were_stored():
    signatures = [["a", "b"], [], ["b", "c", "a"], ["c"]]
    writer, reader = PathNumbers(), PathNumbers()
    records = [writer.stored(each) for each in signatures]
    assert [sorted(reader.read(each)) for each in records] == [*map(sorted, signatures)]
    assert [x["new_paths"] for x in records] == [["a", "b"], [], ["c"], []]


@pytest.mark.slow
def test_a_fault_in_the_first_call_of_each_shape_is_not_scouted_away(suite):
    seen = set()

    @declared
    def attention(q, k, v):
        is_new = (q.shape, k.shape) not in seen
        seen.add((q.shape, k.shape))
        return unruly.sound(q, k, v) * (1 + is_new if k.shape[2] == 53 else 1)

    with pytest.raises(CheckFailed, match="seq_k=53"):
        check(attention, suite, cases=60, fail_fast=True)


def test_a_short_run_has_just_the_cases_that_were_asked_for(suite):
    report = check(narrow(1), suite, cases=25)
    assert (sum(report.counts.values()), "paths of its dispatch" in report.text) == (25, True)


@pytest.mark.slow
def test_a_rare_path_is_tested_at_a_bound_that_it_shares_with_common_ones(suite):
    @declared
    def attention(q, k, v):
        if k.shape[2] <= 150 and q.shape[2] == 11 and q.shape[3] == 32:
            v = v * (torch.tensor(k.shape[2]) < 150)
        return unruly.sound(q, k, v)

    with pytest.raises(CheckFailed, match="seq_q=11 seq_k=150"):
        check(attention, suite, cases=200, fail_fast=True)


@pytest.fixture
def scouting():
    kernel = attncheck.kernel(tiled.attention, value_dims=range(8, 257, 8))
    generator = random.Random(0)
    return Scouting(None, Mutations(kernel, load("stress"), generator), None, generator)


def test_a_product_of_large_numbers_is_not_tried_as_a_batch(scouting):
    case = attncheck.Case.parse("batch=2 seq_q=3,5 varlen=packed")
    batch = scouting.mutations.axis(case, "batch")
    assert scouting.mutations.resized(case, batch, 2**40) is None
    assert scouting.mutations.resized(case, batch, 3).lengths_q == (3, 5, 3)


def test_a_bisection_ends_though_its_axis_is_gone_in_the_middle(scouting):
    low, high = (attncheck.Case(head_dim=64, value_dim=x) for x in (8, 72))
    axis = scouting.mutations.axis(low, "value_dim")
    search = scouting.bisected(axis, (low, {"narrow": None}), (high, {"wide": None}), ["narrow"])
    tried = [next(search).value_dim]
    with contextlib.suppress(StopIteration):
        while len(tried) < 10:
            tried.append(search.send({"narrow" if tried[-1] <= 64 else "wide": None}).value_dim)
    assert tried == [40, 56]


def test_breeding_does_not_scout_what_it_reached_by_another_way(scouting):
    scouting.targets = types.SimpleNamespace(launches_anew=lambda signature: bool(signature))
    breeding, parent = Breeding(scouting), attncheck.Case.parse("seq_q=64")
    launched = {LAUNCHES + "kernel": DispatchPath()}
    breeding.add(parent.replace(causal=True, seed=5), {**launched})
    breeding.add(parent, launched)
    children = []
    while any(change.parents for change in breeding._changes.values()):
        children += itertools.islice(breeding.step(), 1)
    plain = [x.replace(seed=0, values="normal") for x in children]
    assert parent.replace(grad=False) in plain
    assert not {parent, parent.replace(causal=True)} & {*plain}


def bred(scouting, parents, launched):
    """Breed until nothing is left, and return the children that were scouted."""
    tested, children = set(), []

    def signature(case):
        return {LAUNCHES + name: DispatchPath() for name in launched(case)}

    def meet(case):
        breeding.add(case, signature(case))
        tested.add(frozenset(signature(case)))

    scouting.targets = types.SimpleNamespace(launches_anew=lambda x: frozenset(x) not in tested)
    breeding = Breeding(scouting)
    for each in parents:
        meet(attncheck.Case.parse(each))
    while any(change.parents for change in breeding._changes.values()):
        for child in itertools.islice(search := breeding.step(), 1):
            children.append(child)
            meet(child)
            with contextlib.suppress(StopIteration):
                search.send(signature(child))
    return children


def test_a_bred_family_does_not_inherit_its_founders_extremes(scouting):
    children = bred(scouting, ["seq_q=8 scale=-1 values=abyss"], lambda x: [f"f<{x.dtype}>"])
    assert len(children) > 10
    assert not any(each.scale == -1 or each.values == "abyss" for each in children)


def test_a_set_is_foreseen_once_each_of_its_kernels_has_met_the_change():
    known = Substitutions()
    known.learn("fp16", frozenset(["f<bf16, 1>", "g<bf16>"]), frozenset(["f<fp16, 1>", "g<fp16>"]))
    assert known.foreseen("fp16", frozenset(["f<bf16, 2>", "g<bf16>"])) is None
    known.learn("fp16", frozenset(["f<bf16, 2>"]), frozenset(["f<fp16, 2>", "cast"]))
    both = known.foreseen("fp16", frozenset(["f<bf16, 2>", "g<bf16>"]))
    assert both == {"f<fp16, 2>", "g<fp16>", "cast"}
    assert known.foreseen("causal", frozenset(["g<bf16>"])) is None


def test_time_spent_compiling_earns_no_scouting(monkeypatch):
    clock, kernel = types.SimpleNamespace(now=0.0), declared(lambda q, k, v: q)
    monkeypatch.setattr(steering, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    search, signature = steering.Steering(kernel, load("stress"), "0"), {"a": DispatchPath("b")}
    for seed in range(20):
        search.add(attncheck.Case(seed=seed), signature, is_steered=False)
    clock.now = 100.0

    def compiling(case):
        clock.now += 10
        return signature

    list(search.offers(compiling))
    assert clock.now == 120
