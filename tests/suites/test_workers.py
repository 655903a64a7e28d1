"""A kernel that crashes, hangs or fails by chance is blamed on the right case."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import unruly
from judging import CPU
from unruly import assert_blamed, eventually, is_bad, small_suite, stored

import attncheck
from attncheck import Case
from attncheck.kernels import registry
from attncheck.suites.workers import build_locks, devices, exit_reports, runners, timeouts

UNRULY = unruly.__file__


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "_LEAST_GRACE", 3.0)
    small_suite(tmp_path)

    def run(kernel, options="", device="cpu"):
        line = f"run small.toml --kernel {UNRULY}:{kernel} --device {device} --out r {options}"
        code, out, _ = command(line)
        assert not multiprocessing.active_children()
        return code, out, stored("r")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "kind", "said"),
    [
        ("exits", "crash", ["exited with status 3", "last words"]),
        ("segfaults", "crash", ["killed by SIGSEGV", "last words", "unruly.py"]),
        ("raises", "error", ["ZeroDivisionError"]),
        ("spoils_its_library", "error", ["the context is lost"]),
    ],
)
@pytest.mark.parametrize("workers", [1, 3])
def test_the_case_is_blamed_and_shrunk_and_the_rest_complete(
    kernel, kind, said, workers, run, command
):
    code, out, records = run(kernel, f"--workers {workers}")
    assert_blamed(records, kind)
    assert (code, out.count("FAIL "), all(each in out for each in said)) == (1, 1, True)
    assert "confirmed" in {each.get("repeats") for each in records}
    assert "seq_q=1 seq_k=9 head_dim=64" in out.partition("Smallest case:")[2]
    replay = out.partition("Replay: attncheck ")[2].partition("\n")[0]
    code, again, _ = command(replay)
    assert (code, said[0] in again) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["sleeps", "is_slow"])
def test_a_hang_is_blamed_and_shrunk(kernel, run, tmp_path):
    small_suite(tmp_path, cases=12, shrink_time=2)
    code, out, records = run(kernel, "--timeout 0.7")
    assert_blamed(records, "hang", 12)
    assert (code, "did not return in 0.7 s" in out, 'unruly.py", line' in out) == (1, True, True)
    (shrunk,) = stored("r", shrunk=True)
    assert (is_bad(shrunk["case"]), shrunk["kind"]) == (True, "hang")


@pytest.mark.slow
def test_compiling_that_cannot_be_seen_is_no_hang(run):
    assert run("compiles_unseen", "--timeout 1")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["runs_a_compiler", "is_in_a_compiler"])
def test_a_compiler_at_work_needs_no_grace(kernel, run, monkeypatch):
    monkeypatch.setattr(timeouts.TimeoutPolicy, "limit", lambda self, **_: self.timeout)
    assert run(kernel, "--timeout 1.5")[0] == 0


@pytest.mark.slow
def test_a_random_failure_is_called_flaky(run):
    code, out, records = run("fails_at_random", "--cases 96 --no-steer")
    failed = [each for each in records if each["status"] == "fail"]
    assert (code, len(records), "It is flaky" in out, "Before it: " in out) == (1, 100, True, True)
    assert all(is_bad(each["case"]) for each in failed)
    assert {each["repeats"] for each in failed} == {"flaky"}


@pytest.mark.slow
def test_a_failure_that_needs_an_earlier_call_names_it(run, command):
    code, out, records = run("keeps_a_stale_plan")
    first = next(each for each in records if each["status"] == "fail")
    assert (code, first["repeats"], first["case"].head_dim) == (1, "order", 32)
    assert [Case.parse(each).head_dim for each in first["before"]] == [128]
    replay = out.partition("Replay: attncheck ")[2].partition("\n")[0]
    assert command(replay)[0] == 1
    assert command(replay.partition("--after")[0])[0] == 0


def test_running_out_of_memory_says_who_did(run, command, tmp_path, monkeypatch):
    _, out, records = run("runs_out")
    assert {x.get("ran_out") for x in records if is_bad(x["case"])} == {"kernel"}
    assert "the kernel ran out of memory in" in out
    (tmp_path / "big.toml").write_text(
        'cases = 0\ninclude = ["seq_q=2", "seq_q=9000000 batch=999"]'
    )
    command("run big.toml --kernel tiled --device cpu --out big")
    assert [each.get("ran_out") for each in stored("big")] == [None, "harness"]


@pytest.mark.slow
@pytest.mark.parametrize(("by_the_system", "status"), [(True, "oom"), (False, "fail")])
def test_a_killed_worker_ran_out_only_if_the_system_says_so(
    by_the_system, status, monkeypatch, tmp_path
):
    kills = itertools.count(step=by_the_system)
    monkeypatch.setattr(exit_reports, "kills_for_memory", lambda: next(kills))
    closure = unruly.doing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with contextlib.suppress(attncheck.CheckFailed), warnings.catch_warnings(action="ignore"):
        attncheck.check(
            closure, small_suite(tmp_path, shrink_time=0), workers=1, out=tmp_path / "r"
        )
    assert {x["status"] for x in stored(tmp_path / "r") if is_bad(x["case"])} == {status}


def test_a_kernel_that_kills_its_worker_on_import_is_not_tested(command, tmp_path):
    source = "import multiprocessing as m, os\nif m.parent_process(): print('why'); os._exit(9)\n"
    (tmp_path / "k.py").write_text(source + "def f(q, k, v): return q")
    code, out, _ = command("run --kernel k.py:f")
    assert (code, "exited with status 9 while it loaded" in out, "why" in out) == (125, True, True)


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "import attncheck, attncheck.kernels.tiled as t\nprint('ran')\n"
        "def f(q, k, v): return t.attention(q, k, v)\nattncheck.check(f, cases=3, workers=1)"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")


@pytest.mark.slow
def test_workers_are_long_lived_and_in_process_has_none(run, tmp_path):
    pids = {each["message"].split()[0] for each in run("tells_where", "--workers 2")[2]}
    assert len(pids) <= 2
    assert str(os.getpid()) not in pids
    shutil.rmtree("r")
    assert {x["message"].split()[0] for x in run("tells_where", "--in-process")[2]} == {
        str(os.getpid())
    }


@pytest.mark.gpu
def test_a_device_side_assert_on_cuda_leaves_the_following_cases_passing(run, tmp_path):
    small_suite(tmp_path, shrink_time=8)
    code, out, records = run("asserts_on_the_device", device="all")
    assert_blamed(records, "crash")
    assert (code, "device-side assert" in out) == (1, True)


@pytest.mark.parametrize(
    ("hip", "environment", "expected"),
    [
        (None, {}, {"CUDA": "1"}),
        (None, {"CUDA_VISIBLE_DEVICES": "GPU-aa, GPU-bb"}, {"CUDA": "GPU-bb"}),
        ("6.4", {"ROCR_VISIBLE_DEVICES": "4,5"}, {"HIP": "1", "CUDA": "1"}),
        (
            "6.4",
            {"HIP_VISIBLE_DEVICES": "3,2", "CUDA_VISIBLE_DEVICES": "0,1"},
            {"HIP": "2", "CUDA": "2"},
        ),
    ],
)
def test_pinning_keeps_within_the_visible_devices(hip, environment, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    pinned = devices.pinning([torch.device("cuda:1")], environment)
    assert pinned == {f"{name}_VISIBLE_DEVICES": value for name, value in expected.items()}


@pytest.mark.slow
def test_devices_of_one_architecture_share_a_suite_and_each_gets_all(run, command, monkeypatch):
    """Three GPUs are pretended. Their workers are pinned as usual, and compute on the CPU."""
    names = {0: "sm80", 1: "sm89", 2: "sm80"}
    monkeypatch.setattr(devices, "available", lambda: [torch.device("cuda", n) for n in names])
    monkeypatch.setattr(devices, "name", str)
    monkeypatch.setattr(devices, "versions", lambda device: {})
    for module in ("suites.workers.devices", "running.plan", "running.run", "running.known"):
        monkeypatch.setattr(f"attncheck.{module}.architecture", lambda device: names[device.index])
    job = runners.worker.Job
    monkeypatch.setattr(runners, "worker", SimpleNamespace(**vars(runners.worker)))
    runners.worker.Job = lambda **given: job(**given | {"device": "cpu"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,8,9")
    first, second = run("tells_where", "--cases 196", device="all")[2], stored("r/also-sm89")
    assert {x["case"] for x in first} == {x["case"] for x in second}
    assert len(first) == len(second) == 200
    where = [{(x["device"], x["message"].split()[1]) for x in each} for each in (first, second)]
    assert where == [{("cuda:0", "7"), ("cuda:2", "9")}, {("cuda:1", "8")}]
    assert "on sm80, sm89" in command("gate r")[1]
    assert command("run --resume --out r")[1].count("NOT TESTED") == 2
    assert len(stored("r/also-sm89")) == 200


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, 1), (signal.SIGINT, 2), (signal.SIGKILL, 2)]
)
def test_a_stopped_run_leaves_no_process_and_resumes(number, workers, command, tmp_path):
    small_suite(tmp_path)
    line = f"run small.toml --kernel {UNRULY}:waits --device cpu --workers {workers} --out r"
    process = subprocess.Popen(
        [sys.executable, "-m", "attncheck", *shlex.split(line)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    eventually(lambda: Path("worker.pid").exists() and Path("worker.pid").read_text())
    eventually(lambda: stored("r"))
    family = psutil.Process(process.pid).children(recursive=True)
    assert "another run is writing" in command("run --resume --out r")[2]
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    out, error = process.communicate(timeout=120)
    eventually(lambda: all(map(is_gone, family)))
    if number == signal.SIGINT:
        assert (process.returncode, b"--resume" in out, error) == (130, True, b"")

    before = stored("r")
    code, out, _ = command("gate r")
    assert (code, "unfinished run" in out, "it last launched" in out) == (1, True, True)
    Path("go").touch()
    with Path("r/results.jsonl").open("a") as file:
        file.write('{"kernel": "cut off')
    assert "the seed changed" in command("run --resume --out r --seed 5")[2]
    assert (
        "PASSED: 24 cases"
        in command("run --resume --out r" if workers == 1 else f"{line} --resume")[1]
    )
    assert stored("r")[: len(before)] == before
    assert sorted(each["unit"] for each in stored("r")) == list(range(24))
    assert command("gate r")[0] == 0


@pytest.mark.slow
def test_a_full_disk_keeps_whole_results_and_resumes(command, tmp_path):
    small_suite(tmp_path)
    line = [sys.executable, "-m", "attncheck", "run", "small.toml", "--kernel", f"{UNRULY}:raises"]

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    done = subprocess.run(
        [*line, "--device", "cpu", "--out", "r"], capture_output=True, preexec_fn=fill
    )
    assert (done.returncode, b"--resume goes on" in done.stderr) == (125, True)
    assert 0 < len(stored("r")) < 24
    assert "unfinished run" in command("gate r")[1]
    for _ in range(2):  # the second time there is nothing left to do
        code, out, _ = command("run --resume --out r")
        assert (code, out.count("FAIL "), "from 1 cause" in out) == (1, 1, True)
        assert_blamed(stored("r"), "error")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_failure_outlives_a_run_that_dies_while_confirming_it(number, command, tmp_path):
    small_suite(tmp_path)
    line = f"run small.toml --kernel {UNRULY}:aborts_once --device cpu --out r"
    process = subprocess.Popen([sys.executable, "-m", "attncheck", *shlex.split(line)])
    eventually(Path("worker.pid").exists)
    process.send_signal(number)
    process.wait(120)
    assert "SIGABRT" in command("gate r")[1]
    Path("go").touch()
    assert "FAILED: 1 of 24 cases" in command("run --resume --out r")[1]
    assert [each["unit"] for each in stored("r")] == list(range(24))
    assert sorted(each.name for each in Path("r").iterdir()) == ["results.jsonl", "run.json"]


@pytest.mark.slow
def test_resuming_keeps_the_arguments_and_refuses_an_edited_kernel(command, tmp_path):
    small_suite(tmp_path)
    shutil.copy(UNRULY, "copied.py")
    line = "run small.toml --kernel copied.py:raises --device cpu"
    command(f"{line} --out first")
    command("adiffs record first --adiffs mine --accept-defects --reason r")
    assert command(f"{line} --adiffs mine --resume --out r")[0] == 0
    assert command("run --resume --out r")[0] == 0
    Path("copied.py").write_text(Path(UNRULY).read_text() + "# edited")
    assert "the source of copied.py:raises changed" in command("run --resume --out r")[2]


@pytest.mark.slow
def test_a_worker_that_stalls_outside_the_call_has_hung(run, tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "_LONGEST_IDLE", 3.0)
    small_suite(tmp_path, cases=4, shrink_time=0)
    _, out, records = run("stalls_the_harness")
    assert_blamed(records, "hang", 4)
    assert "stalled outside the call" in out


def test_an_interrupted_wait_does_not_shift_the_answers(monkeypatch):
    worker = runners.Worker(
        registry.resolve(f"{UNRULY}:is_slow", CPU), CPU, timeouts.TimeoutPolicy(60), 1
    )
    with contextlib.closing(worker):
        worker.start()
        monkeypatch.setattr(timeouts.Deadline, "has_passed", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            worker.check(Case(seq_q=9))
        monkeypatch.undo()
        assert worker.check(Case(seq_q=2)).case == Case(seq_q=2)


BUILDER = """
import time
from pathlib import Path

def attention(q, k, v):
    held = [open(x, "x") for x in ("build/lock_mha", "build/mha/build/lock")]
    time.sleep(60)
"""


@pytest.mark.slow
def test_a_killed_builder_leaves_none_of_its_locks(command):
    Path("builder.py").write_text(BUILDER)
    Path("build/mha/build").mkdir(parents=True)
    Path("build/lock_of_another").touch()
    code, out, _ = command(
        "replay seq_q=1 --kernel builder.py:attention --device cpu --timeout 0.5"
    )
    assert (code, "did not return" in out) == (1, True)
    assert [each.name for each in Path("build").rglob("lock*")] == ["lock_of_another"]


WAITER = """
from pathlib import Path
from attncheck.kernels import tiled

def attention(q, k, v):
    if not Path("built").exists():
        Path("built").touch()
        raise ImportError("the module was not built")
    return tiled.attention(q, k, v)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("removed", "code"), [(1, 0), (0, 1)])
def test_a_case_that_waited_for_a_killed_build_is_run_again(command, monkeypatch, removed, code):
    Path("waiter.py").write_text(WAITER)
    monkeypatch.setattr(build_locks, "removals", lambda: removed * Path("built").exists())
    assert command("replay seq_q=4 --kernel waiter.py:attention --device cpu")[0] == code
