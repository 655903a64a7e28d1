"""`run --fail-fast`, and a replay that reports early and bounds its trials."""

import dataclasses
import json
import time
import tomllib
from pathlib import Path

import project
import pytest
from judging import CPU, tiled_with

import attncheck
from attncheck import Case
from attncheck.cli import progress
from attncheck.kernels import faults, tiled
from attncheck.properties.check import Setup, check_case
from attncheck.properties.selection import TrialSelection

RUN = "run suite.toml --kernel mine.py:attention --out run"
SLOW = "import time\nfrom attncheck.kernels import tiled\n" + (
    "def attention(q, k, v):\n    time.sleep(0.1)\n    return tiled.attention(q, k, v)\n"
)


def statuses():
    lines = map(json.loads, Path("run/results.jsonl").read_text().splitlines())
    return [each["status"] for each in lines if not each.get("shrunk")]


def test_a_run_stops_at_its_first_failure_and_can_be_resumed(fresh):
    project.write(factor=1.5)
    code, out, _ = fresh(f"{RUN} --kernel tiled --fail-fast")
    assert (code, statuses().count("fail"), statuses()[-1]) == (1, 1, "fail")
    assert "Replay: " in out
    assert "tiled: the run stopped at its first failure" in out
    assert "--resume" in out
    assert fresh("gate run")[0] == 1
    assert fresh("run --resume --out run")[0] == 1
    assert len(statuses()) == 24


def test_without_a_failure_it_is_a_whole_run(fresh):
    project.write()
    code, out, _ = fresh(f"{RUN} --fail-fast")
    assert (code, len(statuses()), "--resume" in out) == (0, 12, False)


def test_check_fails_fast_too():
    wrong = tiled_with(finish=lambda out, lse: (out * 2, lse))
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(wrong, cases=200, device="cpu", fail_fast=True)
    assert caught.value.report.counts["fail"] == 1


@pytest.mark.parametrize("mode", ["--in-process", pytest.param("", marks=pytest.mark.slow)])
def test_a_replay_tells_of_the_values_and_the_trials_as_it_goes(mode, command, monkeypatch):
    Path("slow.py").write_text(SLOW)
    monkeypatch.setattr(progress, "_PROMPT", 0)
    monkeypatch.setattr(progress, "_QUIET", 0)
    line = f"replay seq_q=9 --kernel slow.py:attention --device cpu --property memory {mode}"
    code, out, err = command(line)
    assert (code, out[:4]) == (0, "PASS")
    assert "The values pass" in err
    assert "Now at the trial guards" in err


def test_a_quick_replay_prints_only_its_verdict(command, monkeypatch):
    monkeypatch.setattr(progress, "_PROMPT", 1000)
    monkeypatch.setattr(progress, "_QUIET", 1000)
    code, _, err = command("replay seq_q=9 --kernel tiled --device cpu --in-process")
    assert (code, err) == (0, "")


def test_time_bounds_the_trials_and_the_verdict_says_so(monkeypatch):
    calls = []

    def attention(q, k, v):
        calls.append(1)
        return tiled.attention(q, k, v)

    monkeypatch.setattr(time, "monotonic", lambda: len(calls))  # a call takes a second
    report = attncheck.check_case(attention, "seq_q=9", device="cpu", time=2.5)
    assert (report.passed, len(calls)) == (True, 4)
    assert "Not checked: some trials; their time ran out." in report.text
    asked = attncheck.check_case(
        attention, "seq_q=9", device="cpu", time=0.5, properties="mask,guards"
    )
    assert not asked.passed
    assert "guards was not tried, since the time ran out" in asked.text
    assert "time ran out" not in attncheck.check_case(attention, "seq_q=9", device="cpu").text


def test_a_bad_time_is_named(command):
    code, _, err = command("replay seq_q=9 --kernel tiled --time -1 --in-process")
    assert (code, "time" in err) == (2, True)


@pytest.mark.parametrize(
    ("name", "trial"),
    [("batch_offset_int32", "offsets:batch-31"), ("one_key_of_thousands", "mask:out")],
)
def test_a_failure_that_was_seen_as_time_ran_out_is_reported(name, trial, monkeypatch):
    witness = tomllib.loads((Path(__file__).parents[1] / "witnesses.toml").read_text())[name]
    calls, fault = [], getattr(faults, name)
    slow = dataclasses.replace(fault, function=lambda *x, **y: calls.append(1) or fault(*x, **y))
    monkeypatch.setattr(time, "monotonic", lambda: len(calls))
    selection = TrialSelection(names=frozenset([trial]), seconds=0.5)
    assert check_case(Setup(slow, CPU), Case.parse(witness["case"]), selection).trial == trial
