import json
import os
import pty
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

BROKEN = """
import attncheck
from attncheck.kernels import tiled

def attention(q, k, v, *, causal):
    return tiled.attention(q, k, v, causal=causal)[0] * (1 + causal)

def interrupted(q, k, v):
    if q.shape[2] > 1:
        raise KeyboardInterrupt
    return tiled.attention(q, k, v)[0]

def noisy(q, k, v):
    raise ValueError("[bold]x[/y] \\x1b[2J")

assert attncheck.check(attention).passed
"""


@pytest.fixture(autouse=True)
def _kernel_files(tmp_path):
    (tmp_path / "it's mine.py").write_text(BROKEN)
    (tmp_path / "bad.py").write_text("import no_such_library")


def fresh(*words, **options):
    line = [sys.executable, "-m", "attncheck", *words]
    return subprocess.run(line, text=True, **{"capture_output": True} | options)


@pytest.mark.slow
def test_the_default_run_passes_and_prints_no_progress_into_a_pipe(tmp_path):
    done = fresh("run", "--cases", "12", "--device", "cpu", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "PASSED" in done.stdout
    assert not {"\x1b", "\r"} & set(done.stdout)
    assert [x.name for x in tmp_path.iterdir() if x.suffix != ".py"] == ["attncheck-runs"]
    (results,) = tmp_path.glob("attncheck-runs/*/results.jsonl")
    kernels = [json.loads(line)["kernel"] for line in results.read_text().splitlines()]
    assert kernels == ["tiled"] * 12 + ["sdpa-math"] * 12


@pytest.mark.slow
def test_a_terminal_sees_progress_before_torch_loads(tmp_path):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "attncheck", "run", "--cases", "30", "--kernel", "tiled"]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(line, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment)
    os.close(theirs)
    seen = b""
    while b"Results" not in seen:
        seen += os.read(ours, 65536)
    assert process.wait() == 0
    os.close(ours)
    assert seen.index(b"Loading torch") < seen.index(b"tested, 0 failed") < seen.index(b"PASSED")


@pytest.mark.slow
def test_numbers_in_the_kernels_file_do_not_change_the_cases(tmp_path):
    drawn = []
    for number, table in enumerate(([], list(range(100, 1000, 7)))):
        source = (
            f"from attncheck import Unsupported\nT = {table}\ndef f(q, k, v): raise Unsupported"
        )
        (tmp_path / f"k{number}.py").write_text(source)
        options = ["--kernel", f"k{number}.py:f", "--cases", "100", "--out", str(number)]
        fresh("run", *options, "--device", "cpu", cwd=tmp_path)
        lines = (tmp_path / str(number) / "results.jsonl").read_text().splitlines()
        drawn.append([json.loads(line)["case"] for line in lines])
    assert len(drawn[0]) == 100
    assert drawn[0] == drawn[1]


def test_importing_the_command_does_not_import_torch():
    code = "import sys, attncheck, attncheck.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_version_is_printed_without_torch():
    code = "import sys; sys.modules['torch'] = None; from attncheck.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"attncheck {metadata.version('attncheck')}\n"


def test_no_arguments_print_the_help(command):
    _, out, err = command("")
    assert (out + err).strip() == command("--help")[1].strip()


@pytest.mark.slow
def test_the_printed_replay_works_in_a_fresh_process_elsewhere(command):
    code, out, _ = command("""run --cases 30 --kernel "it's mine.py:attention" """)
    assert code == 1
    (line,) = (each for each in out.splitlines() if "Replay: " in each)
    (finding,) = (each for each in out.splitlines() if "allowed ±" in each)
    done = fresh(*shlex.split(line)[2:], cwd="/")
    assert done.returncode == 1
    assert finding in done.stdout


def test_replay_explains_each_tensor(command):
    code, out, _ = command("replay seq_q=9 causal=true --kernel tiled")
    assert code == 0
    assert [line.split()[0] for line in out.splitlines()[-5:]] == ["out", "lse", "dq", "dk", "dv"]


def test_a_kernels_words_are_printed_as_text(command):
    code, out, _ = command("""replay seq_q=1 --kernel "it's mine.py:noisy" """)
    assert code == 1
    assert "ValueError: [bold]x[/y] \\x1b[2J" in out
    assert "it's mine.py:14" in out


def test_an_interrupted_run_keeps_its_results_and_does_not_pass(command):
    code, out, _ = command("""run --in-process --out r --kernel "it's mine.py:interrupted" """)
    assert code == 130
    assert "UNFINISHED" in out
    assert json.loads(Path("r/run.json").read_text())["finished"] is None
    assert Path("r/results.jsonl").read_text()


@pytest.mark.slow
def test_a_run_is_never_overwritten(command):
    assert command("run --cases 2 --out r")[0] == 0
    before = Path("r/results.jsonl").read_text()
    code, _, err = command("run --cases 3 --out r")
    assert (code, Path("r/results.jsonl").read_text()) == (2, before)
    assert "already holds a run" in err


def test_list_says_why_a_kernel_is_unavailable(command):
    code, out, _ = command("list --device cpu")
    assert code == 0
    assert "needs a GPU" in next(line for line in out.splitlines() if "sdpa-cudnn" in line)
    assert {"tiled", "smoke", "stress", "cpu"} <= set(out.split())


@pytest.mark.slow
def test_without_triton_the_rest_works(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    assert "pip install triton" in fresh("list", **options).stdout
    assert fresh("run", "--kernel", "triton", **options).returncode == 125
    assert fresh("run", "--cases", "3", **options).returncode == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --cases 0", "NOT TESTED"),
        ("run --kernel sdpa-cudnn --device cpu", "needs a GPU"),
        ("run --kernel tiled --kernel sdpa-cudnn --device cpu --cases 2", "NOT TESTED: sdpa-cudnn"),
        (f"run --device cuda:{torch.cuda.device_count()}", "there is no device"),
        ("replay softcap=3 --kernel sdpa-math", "DECLINED"),
    ],
)
def test_testing_nothing_exits_125(command, line, message):
    code, out, err = command(line)
    assert code == 125
    assert message in out + err
    assert "PASS" not in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run smok", "did you mean smoke"),
        ("run missing.toml", "cannot read the suite missing.toml"),
        ("run --kernel sdpa-mat", "did you mean sdpa-math"),
        ("run --kernel missing.py:f", "there is no file missing.py"),
        ("run --kernel bad.py", "name the function too"),
        ("run --kernel bad.py:f", "No module named 'no_such_library'"),
        ("run --kernel no_such_module:f", "cannot import no_such_module"),
        ("""run --kernel "it's mine.py:attentoin" """, "did you mean attention"),
        ("run --device tpu", "unknown device"),
        ("run --time 0", "time: expected a number of seconds"),
        ("run --cases -1", "cases: expected a whole number"),
        ("run --out bad.py", "is a file"),
        ("replay seq_qq=1 --kernel tiled", "did you mean seq_q"),
        ("replay 'heads_q=3 heads_kv=2' --kernel tiled", "not a multiple"),
        ("replay 'batch=4096 heads_q=64 seq_q=1000000' --kernel tiled", "too large for memory"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(command, line, message):
    code, out, err = command(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not Path("attncheck-runs").exists()
