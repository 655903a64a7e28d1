"""What a report says of each tensor, and the forms that return it without raising."""

import math

import pytest
import torch

import attncheck
from attncheck.kernels import tiled

CASE = "seq_q=9 seq_k=20 heads_q=2 head_dim=32"


def doubles_dv(q, k, v):
    return tiled.attention(q, k, 2 * v - v.detach())[0]


def test_a_case_gives_each_tensors_verdict_label_and_place():
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check_case(doubles_dv, CASE, device="cpu")
    report = attncheck.check_case(doubles_dv, CASE, device="cpu", raises=False)
    assert not report.passed
    assert report.tensors == caught.value.report.tensors
    verdicts = {name: (x.verdict, x.label) for name, x in report.tensors.items()}
    assert verdicts == {
        **dict.fromkeys(("out", "dq", "dk"), ("pass", None)),
        "dv": ("fail", "wrong"),
    }
    dv = report.tensors["dv"]
    assert dv.got == pytest.approx(2 * dv.expected, rel=0.02)
    assert dv.worst > 5 > report.tensors["out"].worst > 0
    assert ", ".join(f"{axis} {n}" for axis, n in dv.place.items()) in report.text


def test_a_run_gives_the_failure_or_else_the_nearest_case():
    broken = attncheck.check(doubles_dv, cases=4, device="cpu", raises=False)
    assert (broken.passed, broken.tensors["dv"].verdict) == (False, "fail")
    assert broken.tensors["dv"].case in broken.failures
    sound = attncheck.check(tiled.attention, cases=6, device="cpu", raises=False)
    assert {each.verdict for each in sound.tensors.values()} <= {"pass", "uninformative"}
    assert f"used {max(x.load for x in sound.tensors.values()):.0%} of" in sound.text


def test_a_malformed_result_has_a_label_and_no_figures():
    report = attncheck.check_case(lambda q, k, v: q.float(), CASE, device="cpu", raises=False)
    assert (report.tensors["out"].label, math.isnan(report.tensors["out"].worst)) == ("dtype", True)


def test_tensors_that_are_only_less_accurate_are_labelled_so():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (3 * torch.randn(3, 1, 2, 64, 64, generator=generator)).bfloat16()
    out = (q @ k.mT / 8).softmax(-1) @ v
    report = attncheck.assert_attention_close(out, q, k, v, raises=False)
    assert (report.passed, report.tensors["out"].label) == (False, "imprecise")
    with pytest.raises(attncheck.InputError):
        attncheck.assert_attention_close(out[..., :3], q, k, v, raises=False)


def test_nothing_tested_is_no_pass_without_raising_either():
    for report in (
        attncheck.check("sdpa-cudnn", device="cpu", raises=False),
        attncheck.check_case("sdpa-cudnn", CASE, device="cpu", raises=False),
    ):
        assert (report.passed, report.tensors) == (False, {})
