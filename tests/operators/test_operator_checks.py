"""Verdicts and properties of the other families, and their way through runs and the gate."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from judging import CPU, drawn

import attncheck
from attncheck import Arithmetic
from attncheck.kernels import elementwise, faults, registry, sound
from attncheck.kernels.delta_rule import chunked
from attncheck.properties.selection import TrialSelection, members
from attncheck.reference.family import parse_case
from attncheck.suites.workers.runners import InProcess

DELTA = "op=delta_rule head_dim=16"
PLAIN = f"{DELTA} batch=2 seq=20 initial_state=true"
FAULTS = "attncheck.kernels.faults"


def tried(kernel, case, *names, device=CPU):
    runner = InProcess(registry.resolve(kernel, device), device)
    return runner.check(parse_case(case), TrialSelection(names=members(names)))


def changed(change):
    """Our kernel, with its arguments and results passed through `change(run, given)`."""

    def function(q, k, v, g, beta, *, initial_state):
        given = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state}
        return change(lambda **others: chunked(**given | others), given)

    return attncheck.kernel(function, op="delta_rule", head_dims=[16], deterministic=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (
            "delta-rule",
            f"{DELTA} seq=33,0,5 varlen=packed chunk=16 heads_v=2 value_dim=8 "
            "initial_state=true final_grad=true state_layout=vk strides=sliced",
        ),
        (
            "delta-rule",
            f"{DELTA} dtype=fp16 seq=70 gate=channel normalise=true "
            "decay=resets strides=transposed",
        ),
        (
            "delta-rule",
            "op=delta_rule seq=87 head_dim=14 chunk=32 scale=0.02 final_grad=true decay=none "
            "values=repeated seed=428",
        ),
        ("delta-rule", f"{DELTA} batch=3 seq=2 pool=input padded_slots=true"),
        ("delta-rule", f"{DELTA} dtype=fp32 batch=2 seq=9 pool=fp32 state_layout=vk value_dim=4"),
        (sound.recurrent_delta_rule, f"{DELTA} seq=65 decay=none beta=mixed values=repeated"),
        (sound.narrow_delta_rule, "op=delta_rule heads_k=3 seq=118 head_dim=8 beta=mixed seed=179"),
        (
            sound.narrow_delta_rule,
            f"{DELTA} seq=511 initial_state=true decay=resets beta=one values=one_key seed=192",
        ),
        (
            sound.narrow_delta_rule,
            f"{DELTA} dtype=fp16 seq=512 final_grad=true decay=weak beta=mixed "
            "values=alike seed=723",
        ),
        (sound.narrow_delta_rule, "op=delta_rule dtype=fp16 seq=3 decay=strong values=tiny"),
        (
            "rope",
            "op=rope batch=2 heads_q=4 heads_kv=2 rotary_dim=16 "
            "interleaved=true batched_tables=true",
        ),
        (sound.narrow_rope, "op=rope dtype=fp16 values=outliers strides=transposed"),
        (
            "rms-norm",
            "op=rms_norm dim=100 offset=1 weight_dtype=fp32 values=zero_rows strides=sliced",
        ),
        (sound.narrow_rms_norm, "op=rms_norm dtype=fp16 seq=300 values=large"),
    ],
)
def test_sound_kernels_pass_every_trial(kernel, case, device):
    result = tried(kernel, case, "all", device=device)
    assert result.status == "pass", result.message
    assert {"inputs", "repeat", "freed", "stale:contents"} <= {*result.trials}


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("gate", ["head", "channel"])
def test_a_decay_that_is_2_percent_off_fails_in_the_forward_pass(dtype, gate):
    case = (
        f"op=delta_rule dtype={dtype} seq=100 head_dim=32 gate={gate} grad=false initial_state=true"
    )
    assert tried("delta-rule", case).status == "pass"
    assert tried(faults.decay_is_2_percent_off, case).kind == "wrong"


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_state"])
def test_each_gradient_is_judged(name):
    def steeper(run, given):
        return run(**{name: given[name] + 0.125 * (given[name] - given[name].detach())})

    result = tried(changed(steeper), f"{PLAIN} dtype=fp16")
    assert result.failing == [f"d{name.removeprefix('initial_')}"]


def continues_from_half(run, given):
    """It keeps the last state for the call that continues from it, but has dropped half of it."""
    state = given["initial_state"]
    is_continued = (
        state is not None and state.shape == KEPT[0].shape and torch.equal(state, KEPT[0])
    )
    out, KEPT[0] = run(initial_state=state.triu()) if is_continued else run()
    return out, KEPT[0]


def one_token_has_no_beta(run, given):
    return run(beta=torch.ones_like(given["beta"])) if given["v"].shape[1] == 1 else run()


def leaks(axis):
    def change(run, given):
        out, state = run()
        return out + 1e-6 * given["v"].detach().flip(axis), state

    return change


def writes_to_its_input(run, given):
    results = run(g=given["g"].clone())
    given["g"].data.zero_()
    return results


def reads_new_memory(run, given):
    out, state = run()
    return out.masked_fill(torch.empty(out.shape).isnan().all(), torch.nan), state


def forgets_without_gradients(run, given):
    return run() if any(x.requires_grad for x in given.values()) else run(initial_state=None)


def needs_dq_for_the_others(run, given):
    out, state = run()
    return (out if given["q"].requires_grad else 2 * out - out.detach()), state


def varies(run, given):
    (out, state), KEPT[1] = run(), KEPT[1] + 1
    return out, state * (1 + 2**-20 * KEPT[1])


def remembers_by_shape(run, given):
    KEPT[2] = given["beta"].detach() if KEPT[2] is None else KEPT[2]
    return run(beta=given["beta"] - given["beta"].detach() + KEPT[2])


KEPT = []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("carry", continues_from_half),
        ("decode", one_token_has_no_beta),
        ("causality", leaks(1)),
        ("other-sequences", leaks(0)),
        ("inputs", writes_to_its_input),
        ("freed", reads_new_memory),
        ("inference", forgets_without_gradients),
        ("one-gradient", needs_dq_for_the_others),
        ("repeat", varies),
        ("stale", remembers_by_shape),
    ],
)
def test_each_property_passes_our_kernel_and_finds_a_fault_that_the_values_hide(name, change):
    KEPT[:] = torch.empty(0), 0, None
    result = tried(changed(change), f"{PLAIN} seed=1", name)
    assert (result.status, result.broken) == ("fail", name), result.message
    result = tried(changed(lambda run, given: run()), f"{PLAIN} seed=1", name)
    assert (result.status, len(result.trials)) == ("pass", 1)


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (lambda out, state: (out.float(), state), "dtype"),
        (lambda out, state: (out, state.bfloat16()), "dtype"),
        (lambda out, state: (out.transpose(1, 2), state), "shape"),
        (lambda out, state: (out, state, state), "shape"),
        (lambda out, state: None, "shape"),
        (lambda out, state: (out * torch.nan, state), "nan"),
        (lambda out, state: 1 / 0, "error"),
    ],
)
def test_a_malformed_result_is_named(finish, kind):
    assert tried(changed(lambda run, given: finish(*run())), PLAIN).kind == kind


def test_what_a_kernel_does_not_give_is_said_to_be_unchecked():
    result = tried(changed(lambda run, given: run()[0].detach()), PLAIN)
    assert (result.status, [*result.measurements]) == ("pass", ["out"])
    assert result.unchecked.keys() == {"final_state", "gradients"}


@pytest.mark.parametrize(("bias", "status"), [(2.0**-24, "pass"), (2.0**-18, "fail")])
def test_an_exp_may_err_one_way_by_a_rounding(bias, status):
    def decaying(q, k, v, g, beta, *, initial_state):
        logs = (g.double() - bias).cumsum(1).exp()
        out = logs[..., None] * (q.double().transpose(1, 2) @ initial_state.double()).transpose(
            1, 2
        )
        return (out / 4).to(v.dtype), (logs[:, -1, :, None, None] * initial_state).float()

    kernel = attncheck.kernel(
        decaying, op="delta_rule", head_dims=[16], arithmetic={"weights": "fp32"}
    )
    case = f"{DELTA} seq=2000 initial_state=true beta=zero decay=weak grad=false"
    assert tried(kernel, case).status == status


def test_a_result_that_zeros_would_match_is_no_pass():
    assert tried("delta-rule", f"{DELTA} seq=5 beta=zero").status == "uninformative"


def test_an_undeclared_rounding_is_called_imprecise_and_a_fault_is_not():
    strict = attncheck.kernel(sound.narrow_rope, arithmetic=Arithmetic())
    result = tried(strict, "op=rope seq=200")
    assert (result.kind, result.fits) == ("imprecise", (Arithmetic(rotation="input"),))
    assert (
        tried(faults.rope_uses_the_first_table, "op=rope batch=2 batched_tables=true").kind
        == "wrong"
    )


def test_a_kernel_may_work_in_place_if_it_says_so():
    def in_place(q, k, cos, sin):
        return [x.copy_(y) for x, y in zip((q, k), elementwise.rope(q, k, cos, sin), strict=True)]

    declared = attncheck.kernel(in_place, op="rope", exempt=["inputs"])
    result = tried(declared, "op=rope heads_q=2 strides=transposed", "all")
    assert (result.status, "dk" in result.measurements) == ("pass", True), result.message
    assert (
        tried(attncheck.kernel(in_place, op="rope"), "op=rope grad=false", "all").kind
        == "overwrite"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [faults.beta_is_clamped_to_1, faults.eps_is_outside_the_root])
def test_a_short_smoke_run_meets_a_high_beta_and_an_eps_that_matters(kernel):
    cases = itertools.islice(drawn(kernel), 20)
    assert any(tried(kernel, str(case)).failed for case in cases)


def test_the_gate_warns_of_a_final_state_that_was_never_returned(command):
    Path("s.toml").write_text('op = "delta_rule"\ncases = 2\ntrials = 0\ndraw.seq = 3')
    kernel = changed(lambda run, given: run()[0])
    with pytest.warns(UserWarning, match="final_state not checked"):
        report = attncheck.check(kernel, "s.toml", device="cpu", out="run")
    assert "no final state checked" in report.text
    assert "no final state checked" in command("gate run")[1]


def test_rms_norm_and_rope_mean_what_they_usually_do():
    x, weight = torch.tensor([[[3.0, 4.0]]]), torch.tensor([1.0, 2.0])
    assert elementwise.rms_norm(x, weight, eps=12.5, offset=1)[0, 0].tolist() == pytest.approx(
        [1.2, 2.4]
    )
    heads, turn = torch.tensor([1.0, 2, 3, 4]).view(1, 1, 1, 4), torch.tensor([[[0.0, 1.0]]])
    assert elementwise.rope(heads, heads, turn, 1 - turn)[0].flatten().tolist() == [-3, 2, 1, 4]
    turned = elementwise.rope(heads, heads, turn, 1 - turn, interleaved=True)
    assert turned[1].flatten().tolist() == [-2, 1, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["beta=two grad=false", "beta=two seq=1"])
def test_a_reproducer_runs_without_attncheck(command, case):
    Path("mine.py").write_text(
        "import attncheck\n"
        "@attncheck.kernel(op='delta_rule')\n"
        "def first(q, k, v, g, beta):\n"
        "    scores = (q.float() * k.float()).sum(-1, keepdim=True) * q.shape[-1] ** -0.5\n"
        "    return (scores * beta.detach()[..., None] * v).to(v.dtype)\n"
    )
    code, out, _ = command(
        f"replay 'op=delta_rule {case}' --kernel mine.py:first --in-process --script r.py"
    )
    assert (code, "Run without attncheck, it fails too." in out) == (1, True), out
    mended = Path("r.py").read_text().replace("beta.detach()", "beta")
    ran = subprocess.run([sys.executable, "-c", mended], capture_output=True, check=False)
    assert ran.returncode == ("seq=1" not in case)  # with one token, that was its only fault


@pytest.mark.slow
def test_one_gate_judges_every_family_and_a_fault_can_be_recorded(command):
    Path("s.toml").write_text("cases = 12\nmax_elements = 9000\ntrials = 0\nshrink_time = 5")
    kernels = "--kernel tiled --kernel delta-rule --kernel rope --kernel rms-norm"
    assert command(f"run s.toml {kernels} --in-process --out old")[0] == 0
    assert command("run --like old --in-process --out new")[0] == 0
    code, out, _ = command("gate new --baseline old")
    assert (code, out.count("PASSED")) == (0, 1), out
    reported = json.loads(command("report new --format json")[1])["kernels"]
    lacking = {x["kernel"]: x["coverage"] for x in reported}
    assert not {"pool", "final_grad", "partial"} & {*lacking["tiled"]["features_not_tested"]}
    assert not {"causal", "alibi"} & {*lacking["delta-rule"]["features_not_tested"]}
    assert {*lacking["rope"]["values_not_tested"]} <= {"outliers", "tiny"}

    broken = f"--kernel {FAULTS}:value_heads_are_interleaved"
    Path("d.toml").write_text(
        'op = "delta_rule"\ncases = 8\nmax_elements = 20000\ntrials = 0\ndraw.heads_k = 2'
    )
    code, out, _ = command(f"run d.toml {broken} --in-process --out bad")
    assert (code, "It needs gqa" in out, "heads_k=2 heads_v=4 seq=1 " in out) == (1, True, True), (
        out
    )
    assert command("gate new bad --baseline old")[0] == 1
    assert json.loads(command("report new bad --format json")[1])["passed"] is False
    assert command("report new bad")[0] == 0
    assert "cannot be written as a test id" in "".join(command("adiffs export bad")[1:])
    assert command("adiffs record bad --accept-defects --reason 'It is known'")[0] == 0
    assert command("gate new bad")[0] == 0
    code, _, error = command("run --like bad --kernel tiled")
    assert (code, "is of op=delta_rule" in error) == (2, True)
