"""`replay --script`: a script fails with the broken kernel, and passes with a sound one."""

import dataclasses
from pathlib import Path

import pytest
from judging import CPU, tiled_with, tried
from test_properties import BROKEN, DENSE, PAGED, RAGGED

import attncheck
from attncheck.kernels import faults, tiled
from attncheck.properties.check import Setup
from attncheck.properties.script import Writer
from attncheck.properties.selection import VALUES_ONLY

MINE = """\
from __future__ import annotations

import torch

import attncheck
from neighbour import weights


@attncheck.kernel(
    gqa=False,
)
def attention(q, k, v, *, causal):
    if q.shape[3] == 128:
        raise attncheck.Unsupported("too wide")
    return weights(q, k).to(q.dtype) @ v


def test_it():
    attncheck.check(attention)
"""


def shows(kernel, failure):
    """Whether the script for that failure fails with each of the kernels that it is then given."""
    kernel = dataclasses.replace(kernel, address="tiled")
    answer = Writer(failure, ["a\rnote"]).check_case(Setup(kernel, CPU), failure.case, VALUES_ONLY)
    assert answer.status == "pass", answer.message
    code, names = answer.message, {"__name__": "script"}
    exec(code[code.index("def shows_the_failure") :], names)
    return [names["shows_the_failure"](x, names["EXACT_INPUTS"]) for x in (kernel, tiled.attention)]


def too_sharp(given):
    return {"scale": given["scale"] * 1.5}


def only(name):
    """A gradient that is half as large again."""
    return lambda x: {name: x[name].detach() + (x[name] - x[name].detach()) * 1.5}


@pytest.mark.parametrize(
    ("change", "case"),
    [
        (too_sharp, f"{DENSE} causal=true window_left=9 sink_tokens=2 alibi=true softcap=5"),
        (too_sharp, f"{PAGED} fp8=e4m3fn fp8_scale=page page_layout=hnd"),
        (too_sharp, f"{DENSE} paging=csr fp8=e5m2 fp8_operands=qkv fp8_scale=head"),
        (only("q"), f"{RAGGED} varlen=strided mask=topk topk=4 dropout_p=0.5"),
        (only("k"), f"{RAGGED} varlen=packed shared_kv=true value_dim=8 window_right=1"),
        (only("v"), f"{PAGED} mask=random mask_dims=qk layout_v=fused dtype=fp32"),
        (only("bias"), f"{RAGGED} varlen=padded bias=neg_inf bias_dims=hk causal=true"),
        (only("sink_logits"), f"{DENSE} sink_logits=true causal=true align=top_left"),
        (lambda x: {"sink_logits": x["sink_logits"] - 99}, f"{DENSE} sink_logits=true"),
    ],
)
def test_the_scripts_reference_has_every_feature(change, case):
    kernel = tiled_with(change)
    assert shows(kernel, tried(kernel, case, "values")) == [True, False]


@pytest.mark.parametrize("varlen", ["packed", "padded"])
def test_a_wrong_lse_or_dtype_is_shown(varlen):
    for finish in (lambda out, lse: (out, lse + 1), lambda out, lse: (out.float(), lse)):
        kernel = tiled_with(finish=finish)
        assert shows(kernel, tried(kernel, f"{RAGGED} varlen={varlen}", "values")) == [True, False]


_SHOWN = [x[:3] for x in BROKEN if x[1] is not faults.writes_past_output and ":order" not in x[0]]


@pytest.mark.slow
@pytest.mark.parametrize(("trial", "kernel", "case"), _SHOWN, ids=[x[0] for x in _SHOWN])
def test_a_trial_is_repeated(trial, kernel, case):
    assert shows(kernel, tried(kernel, case, trial)) == [True, False]


def test_a_declined_backward_pass_is_left_out():
    def decline(gradient):
        raise attncheck.Unsupported("forward only")

    def forward_only(out, lse):
        if out.requires_grad:
            out.register_hook(decline)
        return out, lse

    kernel = tiled_with(lambda _: {"scale": 0.125}, forward_only)
    failure = tried(kernel, "seq_q=11 seq_k=13", "stale:scale")
    assert (failure.trial, list(failure.unchecked)) == ("stale:scale", ["gradients"])
    assert shows(kernel, failure) == [True, False]


@pytest.mark.slow
def test_a_users_file_runs_without_attncheck(command):
    Path("mine.py").write_text(MINE)
    Path("neighbour.py").write_text(
        "import attncheck\n\ndef weights(q, k):\n"
        "    return (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1)\n"
    )
    line = "replay 'seq_q=2 causal=true' --kernel mine.py:attention --device cpu"
    code, out, _ = command(f"{line} --script")
    assert (code, out.splitlines()[-1]) == (
        1,
        "Wrote reproduce.py. Run without attncheck, it fails too.",
    )
    script = Path("reproduce.py").read_text()
    assert "# The results fit a kernel that ignores causal." in script
    assert "test_it" not in script

    code, _, error = command(f"{line} --script mine.py")
    assert (code, Path("mine.py").read_text()) == (2, MINE)
    assert "is no reproducer" in error
    code, out, _ = command("replay seq_q=2 --kernel tiled --property values --script other.py")
    assert (code, Path("other.py").exists()) == (0, False)


@pytest.mark.slow
def test_an_sdpa_script_names_only_torch(command):
    line = "replay 'seq_q=1 seq_k=2 scale=-1 causal=true' --kernel sdpa-flash --device cpu"
    code, out, _ = command(f"{line} --script bug.py")
    if code == 0:
        pytest.skip("this torch has mended the fault")
    assert out.endswith("Run without attncheck, it fails too.\n")
    assert Path("bug.py").read_text().count("attncheck") == 1  # in its first line
