import itertools
import json
import time

import pytest
import torch
from judging import drawn, judge, scaled_gradient

import attncheck
from attncheck import CheckFailed, Unsupported
from attncheck.kernels import faults, tiled
from attncheck.properties.calling import raised
from attncheck.properties.triage.shrink import shrink
from attncheck.reference.base_case import features_of
from attncheck.suites.search import scheduling


def failing(kernel, cases=150, **options):
    with pytest.raises(CheckFailed) as caught:
        attncheck.check(kernel, cases=cases, time=600, device="cpu", **options)
    return caught.value.report


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("kernel", "needs"),
    [
        (faults.future_sink_tokens, {"causal", "window_left", "sink_tokens"}),
        (faults.gqa_bias_gradient, {"gqa", "bias"}),
    ],
)
def test_planted_faults_are_found_and_shrunk(kernel, needs, seed):
    (case,) = failing(kernel, cases=250, seed=seed).failures
    assert sum(case.lengths_q) + sum(case.lengths_k) <= 8
    assert features_of(case) == needs
    assert judge(kernel, case).kind == "wrong"
    assert judge("tiled", case).status == "pass"


@pytest.mark.slow
def test_one_fault_does_not_hide_the_others():
    def attention(q, k, v, *, alibi_slopes, softcap, bias, sink_logits):
        if sink_logits is not None and q.shape[3] == 128:
            raise RuntimeError(f"no variant for {q.shape[2]} rows")
        if bias is not None:
            q = scaled_gradient(q, 2)
        return tiled.attention(q, k, v, bias=bias, sink_logits=sink_logits)

    report = failing(attention)
    needs = sorted(sorted(features_of(case)) for case in report.failures)
    assert needs == [["alibi"], ["bias"], ["sink_logits"], ["softcap"]]
    assert report.text.count("FAIL attention") == 4 < report.counts["fail"]
    assert report.counts["fail"] + report.counts["pass"] >= 148


@pytest.mark.slow
def test_a_scale_that_is_slightly_off_is_reported_once():
    def attention(q, k, v, *, scale):
        return tiled.attention(q, k, v, scale=scale * 1.005)[0]

    assert len(failing(attention, cases=60).failures) == 1


@pytest.mark.slow
def test_a_fault_at_a_tile_edge_shrinks_to_that_edge():
    def attention(q, k, v):
        whole = k.shape[2] // 64 * 64 or k.shape[2]
        return tiled.attention(q, k[:, :, :whole], v[:, :, :whole])[0]

    (case,) = failing(attention, cases=40).failures
    assert (case.batch, case.heads_q, case.seq_q, case.seq_k) == (1, 1, 1, 65)


def test_shrinking_stops_at_its_deadline():
    kernel = faults.gqa_bias_gradient
    failure = judge(kernel, "heads_q=4 heads_kv=2 bias=normal")
    assert shrink(kernel, failure, pytest.fail, time.monotonic()) == (failure, False)


def test_the_search_stops_at_its_deadline(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(scheduling, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    assert 3 <= attncheck.check("tiled", time=6, device="cpu").counts["pass"] <= 7


def test_a_kernel_that_declines_everything_does_not_pass():
    def attention(q, k, v):
        raise Unsupported("not today")

    report = failing(attention, cases=5)
    assert (report.counts["declined"], report.failures) == (5, [])
    assert "NOT TESTED: attention" in report.text
    assert "not today" in report.text


def test_running_out_of_memory_is_neither_a_pass_nor_a_failure():
    def attention(q, k, v):
        if k.shape[2] > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return tiled.attention(q, k, v)

    report = failing(attention, cases=12)
    assert report.counts["oom"] > report.counts["pass"] > report.counts["fail"] == 0
    assert "the kernel ran out of memory" in report.text


@pytest.mark.parametrize(("steer", "first_bad_call"), [(False, 3), (True, 4)])
def test_a_poisoned_device_is_blamed_on_one_case(monkeypatch, steer, first_bad_call):
    """With steering, the fourth call is the second case's watched one, and that is run again."""
    calls = []

    def attention(q, k, v):
        calls.append(q)
        if len(calls) >= first_bad_call:
            raise RuntimeError("an illegal memory access was encountered")
        return tiled.attention(q, k, v)

    def fault(device):
        return "illegal access" * (len(calls) >= first_bad_call)

    monkeypatch.setattr(raised, "device_fault", fault)
    report = failing(attention, properties="values", steer=steer)
    assert (report.counts["pass"], report.counts["fail"]) == (2, 1)
    assert (len(calls), calls[-1].shape) == (first_bad_call + steer, calls[2].shape)
    assert "unusable" in report.text


@pytest.mark.slow
def test_the_seed_fixes_the_cases():
    def first_cases(seed):
        cases = drawn(tiled.attention, seed)
        return list(itertools.islice(cases, 70))

    assert first_cases(1) == first_cases(1) != first_cases(2)
    assert len(set(first_cases(1))) == 70


def test_a_kernel_that_plans_each_shape_gets_several_recipes_on_it():
    kernel = attncheck.kernel(lambda q, k, v: q, cases_per_shape=4)
    cases = list(itertools.islice(drawn(kernel, 0), 8))[4:]
    assert len({case.values for case in cases}) == 4
    assert len({case.replace(values="normal", seed=0) for case in cases}) == 1


@pytest.mark.slow
def test_the_run_folder_holds_every_result_as_strict_json(tmp_path):
    def attention(q, k, v, *, causal):
        return tiled.attention(q, k, v)[0] * (torch.nan if causal else 1)

    report = failing(attention, cases=20, out=tmp_path / "run")
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert (header["version"], header["device"]) == (1, "cpu")
    assert header["architecture"].startswith("cpu-")
    assert header["versions"]["torch"] == torch.__version__
    assert header["finished"] >= header["started"]
    lines = (tmp_path / "run/results.jsonl").read_text().splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    drawn = [record for record in records if not record.get("shrunk")]
    assert len(drawn) == 20
    assert sum(record["status"] == "fail" for record in drawn) == report.counts["fail"] > 0
    shrunk = next(record for record in records if record.get("shrunk"))
    assert attncheck.Case.parse(shrunk["case"]) == report.failures[0]
    assert (shrunk["kernel"], shrunk["measurements"]["out"]["got"]) == ("attention", "nan")
