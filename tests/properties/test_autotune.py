"""The `autotune` property, on a Triton kernel and on quick stand-ins under a real autotuner."""

import dataclasses
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from judging import CPU, tried

import attncheck
from attncheck import Case
from attncheck.properties.autotuning import pins
from attncheck.properties.check import Setup, check_case
from attncheck.properties.selection import TrialSelection, read_names
from attncheck.reference.errors import InputError

triton = pytest.importorskip("triton")
autotuned = pytest.importorskip("autotuned")
Autotuner = triton.runtime.autotuner.Autotuner

FILE = Path(autotuned.__file__)
CASE = "dtype=fp16 seq_q=5 seq_k=40 head_dim=16"
FORWARD = "autotune:forward:BLOCK={}:num_warps=4:num_stages=3".format
BACKWARD = "autotune:backward:ROWS={}:num_warps=4:num_stages=3".format
TILE = "autotune:tile:BLOCK={}:num_warps=4:num_stages=3".format
SUITE = """
cases = {cases}
time = 600
shrink_time = {seconds}
max_elements = 3000
[draw]
seq_q = {{ min = 5, max = 8 }}
seq_k = {{ min = 33, max = 60 }}
"""
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it relies on which one wins")


def stand_in(spoil=lambda out, block: out, blocks=(1, 2, 3), times=None, key=(), **declared):
    """Return a kernel and its autotuner. Unless `times` says otherwise, the first block wins."""

    class Function:
        def __init__(self):
            def tile(): ...

            self.fn = tile

        def run(self, out, right, rows, *, BLOCK, **_):
            out.copy_(spoil(right, BLOCK))

    def bench(call, quantiles):
        call()
        return [next(times) if times else 1.0] * 3

    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    tuner = Autotuner(
        Function(), ["out", "right", "rows"], configs, key, None, None, do_bench=bench
    )

    @attncheck.kernel(gqa=False, gradients=[], head_dims=[16], **declared)
    def attention(q, k, v):
        right = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()
        tuner[(1,)](out := q.new_empty(q.shape), right, q.shape[2])
        return out

    return attention, tuner


def wrong_in(*blocks):
    return lambda out, block: out + (block in blocks)


def pinned(result):
    return [each for each in result.trials if pins.is_pin(each)]


def replay_line(output):
    return re.search(r"Replay: attncheck (.*)", output)[1]


@pytest.mark.slow
@interpreted
def test_a_sound_kernel_passes_in_all_that_the_autotuner_could_choose():
    always = [FORWARD(64), "autotune:forward:BLOCK=32:num_warps=8:num_stages=3", FORWARD(16)]
    for keys, more in ((40, []), (20, [FORWARD(128)])):
        result = tried(autotuned.sound, CASE.replace("40", str(keys)), "autotune")
        assert (result.status, result.message) == ("pass", "")
        assert pinned(result) == [*always, *more, BACKWARD(64), BACKWARD(32)]


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("fault", "kind", "trial"),
    [
        ("winner", "wrong", FORWARD(64)),
        ("unwritten", "nan", FORWARD(64)),
        ("error", "error", FORWARD(16)),
        ("always", "wrong", None),
    ],
)
def test_a_configuration_is_blamed_only_if_another_passes(fault, kind, trial):
    failure = tried(autotuned.twin(fault), f"{CASE} grad=false", "autotune")
    assert (failure.status, failure.trial) == ("fail", trial)
    assert failure.kind in (kind, "wrong" if kind == "nan" else kind)  # garbage may be finite
    assert ("the Triton kernel forward in the configuration" in failure.message) == bool(trial)


@pytest.mark.slow
@interpreted
def test_a_buffer_that_only_tuning_clears_is_no_configurations_fault():
    autotuned.backward.fn.cache.clear()
    failure = tried(autotuned.twin("dirty"), CASE, "autotune")
    assert (failure.status, failure.tensor) == ("fail", "dq")
    assert failure.trial in ("freed", "repeat")


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("name", "pin"),
    [("loses_the_decay", FORWARD(16)), ("overwrites_dq", BACKWARD(32)), ("crashes", FORWARD(16))],
)
def test_a_run_finds_a_loser_and_its_replay_fails_again(name, pin, command, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE.format(cases=6, seconds=2))
    code, output, _ = command(f"run suite.toml --kernel {FILE}:{name} --fail-fast")
    assert (code, output.count("FAIL "), "flaky" in output) == (1, 1, False)
    assert pins.described(pin) in output
    line = replay_line(output)
    assert shlex.split(line)[-2:] == ["--property", pin]
    code, output, _ = command(f"{line} --script bug.py")
    assert (code, pins.described(pin) in output) == (1, True)
    assert "Run without attncheck, it fails too." in output
    assert command(line.replace(name, "sound"))[0] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "pin"), [("loses_the_decay", FORWARD(16)), ("overwrites_dq", BACKWARD(32))]
)
def test_on_a_gpu_the_broken_configuration_is_named_whichever_wins(name, pin, command, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE.format(cases=6, seconds=2))
    code, output, _ = command(f"run suite.toml --kernel {FILE}:{name} --fail-fast --in-process")
    line = replay_line(output)
    assert (code, shlex.split(line)[-2:]) == (1, ["--property", pin])
    assert command(f"{line} --in-process")[0] == 1
    assert command(f"run suite.toml --kernel {FILE}:sound --in-process")[0] == 0


@pytest.mark.slow
@interpreted
def test_a_script_of_a_fault_in_every_configuration_runs_in_the_interpreter(command):
    line = f"replay '{CASE}' --kernel {FILE}:always_wrong --in-process --script bug.py"
    code, output, _ = command(line)
    assert (code, "configuration" in output, "it fails too." in output) == (1, False, True)


@pytest.mark.slow
@interpreted
def test_a_hang_names_its_configuration(command):
    line = f"replay '{CASE}' --kernel {FILE}:hangs --property autotune --timeout 2"
    code, output, _ = command(line)
    assert (code, "hung" in output, pins.described(FORWARD(16)) in output) == (1, True, True)


@pytest.mark.slow
def test_a_crash_while_the_autotuner_times_is_named():
    def spoil(out, block):
        return out if block != 2 else os.abort()

    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(lazily(spoil), cases=1, timeout=30, device="cpu", fail_fast=True)
    text = caught.value.report.text
    assert "crashed" in text
    assert pins.described(TILE(2)) in text


def lazily(spoil):
    """Return a stand-in that builds its autotuner where it runs."""
    made = []

    @attncheck.kernel(gqa=False, gradients=[], head_dims=[16])
    def attention(q, k, v):
        made[:] = made or stand_in(spoil)
        return made[0](q, k, v)

    return attention


def test_the_autotuner_is_left_as_it_was():
    kernel, tuner = stand_in(times=iter([3, 1, 2]))
    run, finders = Autotuner.run, sys.meta_path[:]
    assert tried(kernel, CASE, "values").status == "pass"
    before, cache = dict(vars(tuner)), dict(tuner.cache)
    assert pinned(tried(kernel, CASE, "autotune")) == [*map(TILE, (1, 2, 3))]
    assert pinned(tried(kernel, CASE, TILE(3))) == [TILE(3)]
    assert (vars(tuner), tuner.cache, tuner.best_config.kwargs) == (before, cache, {"BLOCK": 2})
    assert (Autotuner.run, sys.meta_path, "run" in vars(tuner.fn)) == (run, finders, False)


def test_a_kernel_that_reads_the_choice_sees_the_pinned_one():
    inner, tuner = stand_in(lambda out, block: out * 2**block)

    def function(q, k, v):
        return inner(q, k, v) / 2 ** tuner.best_config.kwargs["BLOCK"]

    result = tried(dataclasses.replace(inner, function=function), CASE, "autotune")
    assert (result.status, len(pinned(result))) == ("pass", 3)


def test_a_dropout_mask_may_follow_the_configuration():
    inner, tuner = stand_in()

    @attncheck.kernel(gqa=False, gradients=[], head_dims=[16])
    def attention(q, k, v, *, dropout_p, seed):
        inner(q, k, v)
        weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1)
        draws = torch.Generator().manual_seed(seed % 999 + tuner.best_config.kwargs["BLOCK"])
        keep = torch.rand(weights.shape, generator=draws) >= dropout_p
        return (weights * keep / (1 - dropout_p) @ v.float()).to(q.dtype)

    result = tried(attention, f"{CASE} dropout_p=0.5", "autotune")
    assert (result.status, len(pinned(result))) == ("pass", 3)


def test_what_the_card_cannot_run_is_skipped_and_a_replay_says_so():
    def spoil(out, block):
        if block == 2:
            raise triton.OutOfResources(2, 1, "shared memory")
        return out

    kernel, _ = stand_in(spoil)
    result = tried(kernel, CASE, "autotune")
    assert (result.status, pinned(result)) == ("pass", [TILE(1), TILE(3)])
    for block, why in ((2, "would skip it here, for OutOfResources"), (9, "no autotuner of the")):
        report = attncheck.check_case(kernel, CASE, properties=TILE(block), device="cpu")
        assert (report.passed, why in report.text.partition("NOT TESTED")[2]) == (False, True)


def test_a_pin_holds_whichever_wins():
    kernel, _ = stand_in(wrong_in(1))
    assert tried(kernel, CASE).trial == TILE(1)
    assert tried(kernel, CASE, TILE(2)).status == "pass"
    elsewhere, _ = stand_in(wrong_in(1), times=iter([2, 1, 2]))
    assert tried(elsewhere, CASE, TILE(1)).trial == TILE(1)


def test_the_winner_of_another_trials_case_is_named():
    times = iter([1, 2, 2, 2, 1, 2])  # 2 wins for one query
    kernel, _ = stand_in(wrong_in(2), times=times, key=["rows"])
    assert tried(kernel, CASE, "decode", "autotune").trial == TILE(2)


@pytest.mark.slow
def test_shrinking_keeps_the_configuration(tmp_path):
    def spoil(out, block):
        return out + (block == 3 or (block == 2 and out.shape[2] < 3))

    kernel, tuner = stand_in(spoil, times=itertools.cycle([2, 1, 2]), key=["rows"])
    tuner.early_config_prune = lambda configs, given, **_: configs[: 2 + (given["rows"] > 2)]
    (suite := tmp_path / "suite.toml").write_text(SUITE.format(cases=1, seconds=60))
    with pytest.raises(attncheck.CheckFailed) as caught:
        attncheck.check(kernel, suite, device="cpu")
    report = caught.value.report
    assert [case.seq_q for case in report.failures] == [3]
    assert f"properties={TILE(3)!r})" in report.text


@pytest.mark.slow
def test_drawn_cases_share_out_many_configurations_and_keep_their_other_trials():
    kernel, _ = stand_in(blocks=range(24))
    exempt, cases = dataclasses.replace(kernel, exempt=("autotune",)), Counter()
    for seed in range(30):
        case = Case.parse(f"{CASE} seed={seed}")
        ours, plain = (
            check_case(Setup(each, CPU), case, TrialSelection(most=2)) for each in (kernel, exempt)
        )
        assert [each for each in ours.trials if not pins.is_pin(each)] == [*plain.trials]
        cases.update(pinned(ours))
    assert (len(cases), cases.total()) == (24, 30 * 6)
    assert min(cases.values()) >= 3


@pytest.mark.slow
def test_a_candidate_has_its_new_configurations_tried(fresh, tmp_path):
    source = "from test_autotune import *\nattention = stand_in(wrong_in(4), {})[0]\n".format
    (tmp_path / "mine.py").write_text(source((1, 2, 3)))
    (tmp_path / "suite.toml").write_text(SUITE.format(cases=4, seconds=0))
    assert fresh("run suite.toml --kernel mine.py:attention --out v1")[0] == 0
    (kernel,) = json.loads(fresh("report v1 --format json")[1])["kernels"]
    assert [*kernel["coverage"]["configurations"]["tile"].values()] == [4, 4, 4]
    (tmp_path / "mine.py").write_text(source((1, 2, 3, 4)))
    code, output, _ = fresh("run --like v1 --out v2")
    assert (code, TILE(4) in output) == (1, True)


@pytest.mark.slow
@interpreted
def test_triton_is_not_imported_for_others_and_is_seen_if_a_call_imports_it():
    code = f"""
import sys, attncheck
assert attncheck.check_case("tiled", {CASE!r}).passed and "triton" not in sys.modules
sys.path.insert(0, {str(FILE.parent)!r})

@attncheck.kernel(dtypes=["fp16"], head_dims=[16])
def attention(q, k, v):
    import autotuned
    return autotuned.sound(q, k, v)

print(attncheck.check_case(attention, {CASE!r}, properties="autotune").text)
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "2 configurations of backward, 3 configurations of forward" in ran.stdout, ran.stderr


@pytest.mark.parametrize("value", [(1, 2), "a b;$(c)", print, object(), "é" * 999])
def test_any_configuration_has_a_pin_that_reads_back(value):
    pin = pins.pin_of("_Fwd", {"A_b": value, "num_ctas": 1})
    assert read_names(f"mask,{pin}") == ("mask", pin)
    assert not re.search(r"0x|\$|num_ctas", pin)


def test_bad_pins_are_refused():
    with pytest.raises(InputError, match="expected autotune:KERNEL:NAME=VALUE"):
        read_names("autotune:forward")
    with pytest.raises(InputError, match="takes autotune as a whole"):
        attncheck.check_case(stand_in(exempt=[TILE(1)])[0], CASE)
