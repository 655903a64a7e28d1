"""A kernel that leaks, forks, skips or moves, and a worker that is killed, mislead no run."""

import re
import signal
from pathlib import Path

import pytest
import unruly
from unruly import assert_blamed, is_bad, small_suite, stored

pytestmark = pytest.mark.slow


@pytest.fixture
def run(command, tmp_path):
    def run(kernel, options="", cases=24):
        small_suite(tmp_path, cases, shrink_time=5)
        kernel = f"{unruly.__file__}:{kernel}"
        code, out, _ = command(f"run small.toml --kernel {kernel} --device cpu --out r {options}")
        return code, out, stored("r")

    return run


@pytest.mark.parametrize(
    ("kernel", "evidence"), [("leaks_until_full", "runs out after"), ("leaks_slowly", "keeps")]
)
def test_a_leak_fails_as_a_leak_and_the_other_cases_are_tested(kernel, evidence, run, command):
    # The second raises only once, which must not be in a call that is made for a signature.
    options = "--property values" + " --no-steer" * (kernel == "leaks_slowly")
    code, out, records = run(kernel, options, cases=100)
    assert (code, "the kernel leaks memory" in out, evidence in out) == (1, True, True)
    assert [x.get("kind") for x in records if x["status"] != "pass"] == ["leak"]
    assert "leaks memory" in command("gate r")[1]


def test_a_leak_in_this_process_is_not_a_pass(run):
    code, out, _ = run("leaks_until_full", "--in-process --property values", cases=60)
    unruly._KEPT.clear()
    assert (code, "probably has a leak" in out) == (125, True)


def test_a_full_cache_is_no_leak_and_its_case_is_tested_afresh(run):
    code, out, records = run("caches_plans", "--property values")
    assert (code, {x["status"] for x in records}) == (0, {"pass"})
    assert "again in a fresh process, since it ran out of memory" in out


def test_the_child_of_a_kernel_that_forks_answers_no_case(run):
    assert_blamed(run("forks", "--property values")[2], "wrong")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_worker_that_is_killed_from_outside_is_not_the_kernels_fault(number, run, monkeypatch):
    monkeypatch.setenv("SIGNAL", str(int(number)))
    code, out, records = run("is_killed_once")
    assert (code, {x["status"] for x in records}) == (0, {"pass"})
    assert "ran 1 case again in a fresh process, since its worker was killed" in out


def test_a_case_that_always_kills_its_worker_is_the_kernels_fault(run):
    assert_blamed(run("is_always_killed", cases=5)[2], "crash", 5)


def test_workers_that_keep_being_killed_are_no_accident(run):
    code, out, _ = run("is_killed_as_it_grows", "--property values", cases=18)
    assert (code, "killed by SIGKILL" in out) == (1, True)


def test_errors_whose_words_vary_make_few_causes_and_one_entry(run, command):
    code, out, records = run("raises_anything", "--in-process", cases=200)
    assert (code, sum(x["status"] == "fail" for x in records) > 20) == (1, True)
    assert out.count("FAIL ") <= 8
    assert command("gate r")[1].count("BLOCKS") == 1
    assert command("adiffs record r --accept-defects --reason r")[1].count("RECORDED") == 1
    assert command("gate r")[0] == 0


@pytest.mark.parametrize("options", ["", "--in-process"])
def test_a_kernel_that_changes_the_folder_loses_nothing(options, run, tmp_path):
    code, _, records = run("changes_folder", options)
    assert (code, len(records), Path.cwd()) == (0, 24, tmp_path)


@pytest.mark.parametrize("options", ["", "--in-process"])
def test_a_skip_is_a_decline_and_pytests_failure_an_error(options, run, tmp_path):
    code, _, records = run("skips", options)
    assert (code, [x["status"] == "declined" for x in records]) == (
        0,
        [is_bad(x["case"]) for x in records],
    )
    (tmp_path / "r").rename("skipped")
    assert_blamed(run("fails_a_test", options)[2], "error")


@pytest.mark.parametrize(
    ("first", "code", "said"),
    [
        ("import pytest; pytest.skip('no GPU', allow_module_level=True)", 125, "no GPU"),
        ("import os; os.chdir('/')", 0, "PASSED"),
    ],
)
def test_a_file_that_skips_or_moves_as_it_is_imported(first, code, said, command, tmp_path):
    (tmp_path / "mine.py").write_text(f"{first}\nfrom unruly import plain\n")
    done = command("run --kernel mine.py:plain --device cpu --cases 3 --out r")
    assert (done[0], said in done[1] + done[2]) == (code, True)
    assert Path("r/run.json").exists() == (not code)


def test_a_reason_gives_no_command_to_a_ci_system(run, command):
    kernel = f"--kernel {unruly.__file__}:declines_at_length --device cpu"
    said = [run("declines_at_length")[1], command("gate r")[1]]
    for out in (*said, command(f"replay seq_q=4 {kernel}")[1]):
        assert "all is lost" in out
        assert not re.search(r"(?m)^\s*::|##\[", out)
