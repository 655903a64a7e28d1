import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import unruly
from unruly import assert_blamed, eventually, is_bad, small_suite, stored

from attncheck.kernels.architecture import architecture

TESTS = """
import attncheck

test_attention = attncheck.as_tests({kernel!r}, {suite!r})
"""


@pytest.fixture
def project(command, tmp_path):
    def write(kernel, cases=24):
        suite = str(small_suite(tmp_path, cases))
        text = TESTS.format(kernel=f"{unruly.__file__}:{kernel}", suite=suite)
        (tmp_path / "test_mine.py").write_text(text)

    return write


def line(*words):
    return [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--attncheck-device=cpu",
        "--attncheck-out=r",
        *words,
    ]


def run_pytest(*words):
    done = subprocess.run(line(*words), capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout


@pytest.mark.slow
def test_items_are_the_commands_units_and_survive_a_crash(project, command):
    project("segfaults")
    code, out = run_pytest("-n", "2")
    assert_blamed(stored("r"), "crash")
    failed = sum(is_bad(each["case"]) for each in stored("r"))
    assert (code, f"{failed} failed, {24 - failed} passed" in out) == (1, True)
    assert "Replay: attncheck replay" in out
    command(f"run small.toml --kernel {unruly.__file__}:segfaults --device cpu --out same")
    ours, theirs = (
        {x["unit"]: (x["case"], x["status"]) for x in stored(each)} for each in ("r", "same")
    )
    assert ours == theirs
    assert [
        each.partition(",")[0] for each in command("gate r")[1].splitlines() if "BLOCKS" in each
    ] == ["BLOCKS new failure"]
    assert "already holds a run" in subprocess.run(line(), capture_output=True, text=True).stderr


@pytest.mark.slow
def test_known_problems_are_xfails(project, command):
    project("raises")
    command(f"run small.toml --kernel {unruly.__file__}:raises --device cpu --out first")
    command("adiffs record first --accept-defects --reason 'It divides by 0'")
    assert Path(f"adiffs/{architecture(torch.device('cpu'))}.toml").exists()
    code, out = run_pytest("-rx")
    assert (code, "xfailed" in out, "It divides by 0" in out) == (0, True, True)
    assert command("gate r --baseline first")[0] == 0


@pytest.mark.slow
def test_a_kernel_in_the_test_file_and_a_partial_run(command, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import attncheck\nfrom attncheck.kernels import tiled\n"
        "def mine(q, k, v, *, causal): return tiled.attention(q, k, v, causal=causal)\n"
        "test_mine = attncheck.as_tests(mine, cases=12)\n"
    )
    code, out = run_pytest("-k", "causal")
    assert (code, "deselected" in out) == (0, True)
    assert "of its cases have no result" in command("gate r")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "said"), [("tells_where", "NOT TESTED"), ("nothing", "tested nothing")]
)
def test_testing_nothing_is_not_green(kernel, said, project):
    project(kernel, cases=6)
    code, out = run_pytest()
    assert (code, said in out) == (1, True)


AWKWARD = """
import attncheck
from attncheck.kernels import tiled

def mine(q, k, v):
    return tiled.attention(q, k, v)

def made():
    return lambda q, k, v: mine(q, k, v)

test_one, test_two = (attncheck.as_tests(made(), cases=2) for _ in "12")
test_missing = attncheck.as_tests("sdpa-cudnn")

class TestInside:
    test_mine = attncheck.as_tests(mine, cases=2)
"""


@pytest.mark.slow
def test_awkward_layouts_load_and_a_kernel_that_cannot_run_blocks(command, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/test_mine.py").write_text(AWKWARD)
    words = [each for each in line("--import-mode=importlib") if each not in ("-m", "pytest")]
    words[1:1] = ["-P", "-m", "pytest"]  # the test's module cannot be imported by its name
    out = subprocess.run(words, capture_output=True, text=True).stdout
    assert "1 failed, 6 passed" in out
    assert len({each["kernel"] for each in stored("r")}) == 3
    assert "needs a GPU" in command("gate r")[1]


def test_other_projects_get_no_torch_and_no_folder(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('attncheck')\n"
        "    assert not {'torch', 'numpy', 'scipy'} & {*sys.modules}\n"
    )
    words = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True).returncode == 0
    assert not (tmp_path / "attncheck-runs").exists()


SERVER = """
import execnet.script.socketserver as server, socket, sys
from execnet.gateway_base import get_execmodel
server.execmodel = get_execmodel("thread")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
sys.stdout = open("server.log", "w")
server.startserver(listener, loop=False)
"""


@pytest.mark.slow
def test_losing_one_of_two_machines_loses_no_finished_result(project, command, tmp_path):
    project("plain", cases=600)
    servers = []
    try:
        gateways = []
        for name in ("one", "two"):  # each has a checkout of its own
            (checkout := tmp_path / name).mkdir()
            shutil.copy("test_mine.py", checkout)
            words = [sys.executable, "-c", SERVER]
            servers.append(subprocess.Popen(words, cwd=checkout, stdout=subprocess.PIPE))
            port = int(servers[-1].stdout.readline())
            gateways += ["--tx", f"socket=127.0.0.1:{port}//chdir={checkout}"]
        process = subprocess.Popen(line("-d", *gateways), stdout=subprocess.PIPE, text=True)
        results = Path("r/results.jsonl")
        eventually(
            lambda: (
                process.poll() is not None
                or (results.exists() and results.read_text().count("\n") > 60)
            )
        )
        assert process.poll() is None, process.communicate()[0]
        before = results.read_text().rpartition("\n")[0]
        servers[0].send_signal(signal.SIGKILL)
        out = process.communicate(timeout=600)[0]
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    assert (process.returncode, "node down" in out) == (0, True), out
    assert results.read_text().startswith(before)
    assert sorted(each["unit"] for each in stored("r")) == list(range(600))
    assert command("gate r")[0] == 0
    assert not [*tmp_path.glob("*/r"), *tmp_path.glob("*/attncheck-runs")]


@pytest.mark.slow
def test_items_are_chosen_by_their_fields_and_by_their_ids(command):
    cases = [
        "head_dim=12",
        "head_dim=128 causal=true",
        "head_dim=128 seq_q=3,5 varlen=packed scale=-1",
    ]
    Path("s.toml").write_text(f"cases = 0\ninclude = {cases}")
    Path("test_mine.py").write_text(TESTS.format(kernel="tiled", suite="s.toml"))

    def chosen(*words):
        printed = run_pytest("--collect-only", *words)[1]
        return [each for each in printed.splitlines() if each.startswith("test_mine.py::")]

    first, second, third = chosen()
    assert "-head_dim=12-" in first
    assert chosen("-k", "head_dim=12 or (seq_q=3,5 and scale=-1.0 and seed=0)") == [first, third]
    assert chosen("-k", "head_dim=128 and not causal=true") == [third]
    assert chosen("-k", "causal=false and head_dim=128 and grad=true") == [third]
    assert chosen("-k", second.partition("::")[2]) == chosen(second) == [second]
