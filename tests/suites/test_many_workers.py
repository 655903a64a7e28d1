"""What lets a run feed many workers: a process that draws, and few waits for the GPU."""

import dataclasses
import os
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from judging import CPU

from attncheck import Case
from attncheck.kernels import registry, tiled
from attncheck.properties.expectations.source import ReferenceOptions
from attncheck.properties.selection import TrialSelection, members
from attncheck.running.plan import Plan, Request
from attncheck.suites.workers import drawer
from attncheck.suites.workers.runners import Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

pytestmark = pytest.mark.slow

CRASHING = """
import os, pathlib
from attncheck.kernels import tiled

def attention(q, k, v):
    mark = pathlib.Path("crashed")
    if q.shape[2] == 9 and not q.requires_grad and not ({once} and mark.exists()):
        mark.touch()
        os.abort()
    return tiled.attention(q, k, v)
"""


def test_other_processes_draw_the_same_units(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = Plan(Request(kernels=["tiled"], cases=2000, workers=6, shard="2/2"), [CPU])
    kernel, done = plan.kernels[0], {1, 7, 1501}
    with plan.supply(kernel, done) as units:
        assert units.__name__ == "merge"
        assert list(units) == list(plan.units(kernel, done))


def dying_elsewhere(home, kernel, done):
    from attncheck.suites.units import Unit

    for number in (x for x in range(100) if x not in done):
        if number == 80 and os.getpid() != home:
            os.abort()
        yield Unit(number, Case(seed=number))


def test_drawing_goes_on_here_if_such_a_process_dies():
    draw, left_out = partial(dying_elsewhere, os.getpid()), drawer.LeftOut({3}, 5, 40, 2)
    with drawer.drawn_ahead(draw, tiled.attention, left_out) as units:
        assert [each.number for each in units] == [x for x in range(100) if x != 3]


@pytest.mark.parametrize("once", [False, True])
def test_a_crash_among_unawaited_calls_is_run_again_and_never_lost(once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CRASHING.format(once=once))
    monkeypatch.setattr(Worker, "_may_skip_waits", lambda self, case: not self._must_wait)
    worker = Worker(registry.resolve("mine.py:attention", CPU), CPU, TimeoutPolicy(30), 1)
    launched, trial = [], TrialSelection(names=members(["inference"]))
    worker.note = launched.append
    try:
        assert worker.check(Case(seq_q=8), trial).status == "pass"
        result = worker.check(Case(seq_q=9), trial)
    finally:
        worker.close()
    assert (result.kind, result.trial) == ("crash", "inference")
    assert [each.max_q for each in launched] == [8, 9, 9]
    assert len(worker.history) == 1 + once  # the calls before it, which a flaky crash may need


WITH_A_CRASHING_SCREEN = """
import os
from attncheck.kernels import tiled
from attncheck.properties.expectations import fused_screen, source

source.FUSED_DEVICES = ("cpu",)
source.ExpectationSource._may_fuse = lambda x, _: not x.options.obstacle
fused_screen.small = lambda *_: os.abort()
fused_screen.noise_type = lambda _: source.inputs.Noise
attention = tiled.attention
"""
WRONG_WHILE_IT_TUNES = """
import time
from attncheck.kernels import tiled
calls = []

def attention(q, k, v):
    calls.append(time.sleep(0.4 * (not calls)))
    return tiled.attention(q, k, v)[0] * (2 if len(calls) == 1 else 1)
"""


def without_waits(source, cases, monkeypatch, timeout=30):
    Path("mine.py").write_text(source)
    monkeypatch.setattr(Worker, "_may_skip_waits", lambda self, case: not self._must_wait)
    options = ReferenceOptions(screens_from=0, fuses_after=2)
    kernel = dataclasses.replace(tiled.attention, address="mine.py:attention")
    with closing(Worker(kernel, CPU, TimeoutPolicy(timeout), 1, options=options)) as worker:
        return [worker.check(Case(seq_q=8, seed=n, grad=False)) for n in range(cases)]


def test_a_crash_of_the_fused_screen_is_not_the_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = without_waits(WITH_A_CRASHING_SCREEN, 4, monkeypatch)
    assert [each.status for each in results] == ["pass"] * 4
    assert [bool(each.fallback) for each in results] == [False, False, True, True]


def test_a_wrong_result_of_a_slow_call_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert without_waits(WRONG_WHILE_IT_TUNES, 1, monkeypatch, timeout=0.2)[0].kind == "wrong"


@pytest.mark.gpu
@pytest.mark.parametrize("writes", [False, True])
def test_a_changed_input_is_seen_without_a_wait(writes):
    from attncheck.properties.check import Setup, check_case
    from attncheck.properties.observer import Observer

    def attention(q, k, v):
        results = tiled.attention(q, k, v)
        k.detach().mul_(1 + writes)
        return results

    device = torch.device("cuda:0")
    setup = Setup(registry.resolve(attention, device), device, observer=Observer(waits=False))
    result = check_case(setup, Case(seq_q=9, grad=False), TrialSelection(names=members(["inputs"])))
    assert result.kind == ("overwrite" if writes else None)
