"""Properties in runs: choosing them, storing what they find, known problems, and `selftest`."""

import json
from pathlib import Path

import pytest
from judging import CPU
from unruly import small_suite, stored

import attncheck
from attncheck import Case
from attncheck.kernels import faults, sound
from attncheck.properties.check import Setup
from attncheck.properties.selection import VALUES_ONLY
from attncheck.suites.selftest.peers import PEERS

LEAKS = "attncheck.kernels.faults:page_tail_leaks"
CRASHES_IN_DECODE = """
import os
from attncheck.kernels import tiled

def attention(q, k, v, *, causal):
    if q.shape[2] == 1:
        os._exit(3)
    return tiled.attention(q, k, v, causal=causal)
"""


@pytest.mark.slow
def test_a_property_that_is_chosen_is_the_only_one_and_must_be_tried(command, tmp_path):
    run = f"run {small_suite(tmp_path, 8)} --kernel tiled --in-process --device cpu"
    code, out, _ = command(f"{run} --property Repeat,freed --out a")
    assert (code, "cases for each property: freed 8, repeat 8\n" in out) == (0, True)
    code, out, _ = command(f"{run} --property graphs --out b")
    assert (code, "cuda_graphs=True" in out) == (125, True)
    assert command("gate b")[0] == 1
    assert command("replay seq_q=2 --kernel tiled --property padding")[0] == 125
    code, _, error = command(f"{run} --property stale:scael")
    assert (code, "did you mean stale:scale?" in error) == (2, True)

    assert command("run --like a --in-process --out c")[0] == 0
    assert [x["trials"] for x in stored("c")] == [["freed", "repeat"]] * 8
    assert command("run --like a --in-process --property freed --out d")[0] == 0
    code, out, _ = command("gate d --baseline a")
    assert (code, "the repeat property is no longer tried" in out) == (1, True)


@pytest.mark.slow
def test_a_finding_is_shrunk_replayed_recorded_and_hides_nothing_else(command, tmp_path):
    run = f"run {small_suite(tmp_path, 12)} --kernel {LEAKS} --device cpu"
    code, out, _ = command(f"{run} --out a")
    assert (code, out.count("FAIL attncheck")) == (1, 1)
    assert "NaN or infinity, found by the padding property" in out
    replay = out.partition("Replay: attncheck ")[2].partition("\n")[0]
    assert "seq_q=1 seq_k=1 " in replay
    assert command(replay)[0] == 1
    assert command(replay.replace("padding", "values"))[0] == 0

    assert command("adiffs record a --accept-defects --reason 'pools start as zeros'")[0] == 0
    assert 'properties = ["padding"]' in next(Path("adiffs").iterdir()).read_text()
    assert command("gate a")[0] == 0
    results = Path("a/results.jsonl")
    results.write_text(results.read_text().replace('"trial": "padding", ', ""))
    assert command("gate a")[0] == 1


def test_a_crash_in_a_trial_is_laid_to_the_case_that_it_ran(command):
    Path("mine.py").write_text(CRASHES_IN_DECODE)
    Path("one.toml").write_text('cases = 0\nshrink_time = 1\ninclude = ["seq_q=5 causal=true"]')
    code, out, _ = command("run one.toml --kernel mine.py:attention --device cpu --out a")
    (record,) = stored("a")
    assert (code, record["kind"], record["trial"]) == (1, "crash", "decode:last")
    assert Case.parse(record["variant"]).seq_q == 1
    assert "--property" not in out  # the case with one query fails alone


def test_the_report_has_the_diagnosis_and_its_picture(command):
    case = "seq_q=9 causal=true window_left=2 sink_tokens=4"
    Path("one.toml").write_text(f'cases = 0\ninclude = ["{case}"]')
    kernel = "attncheck.kernels.faults:future_sink_tokens"
    assert command(f"run one.toml --kernel {kernel} --in-process --device cpu --out a")[0] == 1
    command("report a --out a.html")
    command("report a --format json --out a.json")
    example = json.loads(Path("a.json").read_text())["failures"][0]["examples"][0]
    assert "future sink token" in example["diagnosis"][0]
    assert "+" in example["key_map"]["cells"]
    assert example["diagnosis"][0] in Path("a.html").read_text()
    assert 'alt="The keys that each query saw"' in Path("a.html").read_text()


def test_a_trial_stays_within_the_suite(tmp_path):
    def attention(q, k, v, *, causal):
        return sound.fp32_softmax(
            q,
            k,
            v,
            scale=q.shape[3] ** -0.5,
            causal=False,
            window=(None, None),
            softcap=None,
            bias=None,
        )

    suite = tmp_path / "plain.toml"
    suite.write_text(
        "cases = 3\ntrials = 99\nmax_elements = 2000\n[draw]\ncausal = false\nvalues = 'normal'"
    )
    assert attncheck.check(attention, suite, properties="stale", device="cpu").passed
    with pytest.raises(attncheck.CheckFailed, match=r"which fails by itself: .*causal=true"):
        attncheck.check_case(attention, "seq_q=4", properties="stale", device="cpu")


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_rule_accepts_a_sound_kernel_and_rejects_a_broken_one(peer):
    def status(kernel, case):
        return PEERS[peer].check_case(Setup(kernel, CPU), Case.parse(case), VALUES_ONLY).status

    everything = "sink_logits=true bias=neg_inf alibi=true softcap=5 dropout_p=0.1 varlen=padded"
    sizes = "dtype=fp32 heads_q=4 heads_kv=2 seq_q=9,3 seq_k=7,5 causal=true align=bottom_right"
    assert status(attncheck.kernels.tiled.attention, f"{sizes} {everything}") == "pass"
    case = "seq_q=4 causal=true window_left=1 sink_tokens=4"
    assert status(faults.future_sink_tokens, case) == "fail"


def test_a_peers_false_alarm_is_not_counted_as_a_catch():
    peer, case = PEERS["allclose"], Case.parse("seq_q=300 seq_k=4 scale=1")
    arguments = Setup(faults.writes_beside_query, CPU), case, VALUES_ONLY
    assert (peer.check_case(*arguments).failed, peer.check_fault(*arguments).failed) == (
        True,
        False,
    )


@pytest.mark.slow
def test_selftest_counts_catches_misses_and_false_alarms(command):
    code, out, _ = command("selftest --only page_tail_leaks --only packed_varlen --cases 12")
    rows = {line.split()[0]: line.split() for line in out.splitlines() if line}
    assert code == 0
    assert rows["page_tail_leaks"][-5:-2] == ["missed"] * 3
    assert rows["page_tail_leaks"][-1] == "padding"
    assert rows["attncheck"][1:4] == ["1", "of", "1"]
    assert rows["packed_varlen"][1:3] == ["0", "of"]
    code, out, _ = command("selftest --only grid_too_large --cases 1 --no-peers")
    assert (code, "Missed: grid_too_large" in out) == (1, True)
    assert command("selftest --only nothing")[0] == 2
