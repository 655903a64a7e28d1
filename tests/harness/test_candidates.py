"""What a run with `--like` tests is this candidate, with all that it claims and declares."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import project
import pytest
import torch
from project import CAUSAL, SOFTCAP, write
from stored import DEFECT, adiffs_file
from unruly import stored

import attncheck
from attncheck.kernels import registry, sources
from attncheck.kernels.architecture import architecture

pytestmark = pytest.mark.slow
BROAD = (
    DEFECT.replace('"k"', '"*"').replace("when", "#").replace('["dq"]', '["out", "dq", "dk", "dv"]')
)
FIRST = "run suite.toml --kernel mine.py:attention --out v1"


def as_version_1(folder):
    """Leave only what release a4f0471 recorded."""
    header = json.loads(Path(folder, "run.json").read_text())
    kept = ("address", "source_digest", "arithmetic", "versions", "exempt", "features", "like")
    header["kernels"] = {x: {key: y[key] for key in kept} for x, y in header["kernels"].items()}
    del header["id"], header["folder"]
    Path(folder, "run.json").write_text(json.dumps(header))
    lines = map(json.loads, Path(folder, "results.jsonl").read_text().splitlines())
    lines = [{key: each for key, each in x.items() if key != "run"} for x in lines]
    Path(folder, "results.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))


def under_pytest(test, *options):
    Path("test_it.py").write_text(f"import attncheck, pytest\nfrom mine import attention\n{test}")
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--attncheck-in-process",
        "--attncheck-device=cpu",
    ]
    done = subprocess.run([*line, *options], capture_output=True, text=True)
    return done.returncode, done.stdout


def test_an_unchanged_kernel_gets_the_same_cases_and_ships(fresh):
    write(deterministic=True, keywords="causal", body=CAUSAL)
    assert fresh(FIRST)[0] == fresh("run --like v1 --out v2")[0] == 0
    assert [(x["case"], {*x["trials"]}) for x in stored("v1")] == [
        (x["case"], {*x["trials"]}) for x in stored("v2")
    ]
    assert fresh("gate v2 --baseline v1")[0] == 0


@pytest.mark.parametrize("is_old", [False, True], ids=["recorded", "version 1"])
@pytest.mark.parametrize(
    ("before", "claims", "sound", "broken"),
    [
        ({}, {"keywords": "causal, softcap"}, f"{SOFTCAP}; {CAUSAL}", CAUSAL),
        ({}, {"head_dims": [16, 32, 640]}, "pass", "v = v * (1 + (q.shape[3] > 32))"),
        ({"dtypes": ["bf16"]}, {}, "pass", "v = v * (1 + (q.dtype == torch.half))"),
        ({}, {"strides": "free"}, "pass", "v = v * (2 - v.is_contiguous())"),
    ],
    ids=["features", "head dim", "dtype", "strides"],
)
def test_new_claims_get_cases(before, claims, sound, broken, is_old, fresh):
    write(**before)
    fresh(FIRST)
    if is_old:
        as_version_1("v1")
    for name, body, code in (("sound", sound, 0), ("broken", broken, 1)):
        write(body=body, **claims)
        assert fresh(f"run --like v1 --property values --out {name}")[0] == code
    write(body=sound, **claims)
    assert "adding cases for" in fresh("run --like v1 --out v2")[1]
    assert fresh("gate v2 --baseline v1")[0] == 0


def test_a_wider_range_and_a_new_promise_are_tested(fresh):
    write(accepts={"seq_k": range(1, 20)})
    fresh(FIRST)
    write(accepts={"seq_k": range(1, 500)}, body="v = v * (1 + (k.shape[2] > 400))")
    assert fresh("run --like v1 --out wider")[0] == 1
    write(accepts={"seq_k": range(1, 20)}, deterministic=True)
    fresh("run --like v1 --out promised")
    assert all(
        "repeat" in each["trials"] for each in stored("promised") if each["status"] == "pass"
    )


def test_a_new_claim_that_no_case_tested_blocks(fresh):
    write()
    fresh(FIRST)
    write(keywords="softcap", body=SOFTCAP)
    fresh("run --like v1 --cases 12 --out cut")
    write(keywords="softcap", body="if softcap: raise attncheck.Unsupported('not yet')")
    fresh("run --like v1 --out declined")
    for name in ("cut", "declined"):
        code, out, _ = fresh(f"gate {name} --baseline v1")
        assert (code, "BLOCKS untested claim" in out, "softcap" in out) == (1, True, True)


@pytest.mark.parametrize("is_old", [False, True], ids=["recorded", "version 1"])
@pytest.mark.parametrize("way", ["absolute", "pytest"])
def test_the_next_checkout_is_tested_and_not_the_last(way, is_old, fresh, tmp_path):
    write("old"), write("new", factor=2), write("good")
    os.chdir("old")
    if way == "pytest":
        test = "test_it = attncheck.as_tests(attention, 'suite.toml')"
        assert under_pytest(test, "--attncheck-out=../v1")[0] == 0
    else:
        fresh(f"run suite.toml --kernel {tmp_path}/old/mine.py:attention --out ../v1")
    if is_old:
        as_version_1("../v1")
    for checkout, code in (("new", 1), ("good", 0)):
        os.chdir(tmp_path / checkout)
        assert fresh("run --like ../v1 --out v2")[0] == fresh("gate v2 --baseline ../v1")[0] == code
    Path("mine.py").rename("renamed.py")
    code, _, error = fresh("run --like ../v1")
    assert (code, "has no such file; name the candidate with --kernel" in error) == (2, True)


@pytest.mark.parametrize("is_old", [False, True], ids=["recorded", "version 1"])
@pytest.mark.parametrize("kernel", ["mine:attention", "adapter.py:attention"])
def test_a_module_that_python_finds_in_the_last_checkout_is_refused(
    kernel, is_old, fresh, tmp_path, monkeypatch
):
    for checkout, factor in (("old", 1), ("same", 1), ("new", 2)):
        write(f"{checkout}/src", factor=factor)
        Path(checkout, "adapter.py").write_text("from mine import attention")
    monkeypatch.syspath_prepend(tmp_path / "old/src")
    os.chdir("old")
    fresh(f"run src/suite.toml --kernel {kernel} --out ../v1")
    if is_old:
        as_version_1("../v1")
    os.chdir("../same")
    assert fresh("run --like ../v1")[0] == 0
    os.chdir("../new")
    for option in ("", f"--kernel {kernel}"):
        assert "Python imports helper from" in fresh(f"run --like ../v1 {option}")[2]


def test_a_last_checkout_inside_this_one_is_not_taken_for_it(fresh, tmp_path):
    write("last"), write(body="v = 2 * v")
    os.chdir("last")
    fresh(f"run suite.toml --kernel {tmp_path}/last/mine.py:attention --out ../v1")
    os.chdir("..")
    assert fresh("run --like v1 --property values")[0] == 1
    as_version_1("v1")
    assert "there is also mine.py" in fresh("run --like v1")[2]


def test_kernels_of_one_name_from_two_folders_stay_apart(fresh):
    for release, name in itertools.product(("v1", "v2"), "ab"):
        write(f"{release}/{name}", body=f"pass  # {name}")
        with contextlib.chdir(f"{release}/{name}"):
            fresh(f"run suite.toml --kernel mine.py:attention --out ../../runs/{release}/{name}")
    assert fresh("gate runs/v2 --baseline runs/v1")[0] == 0
    code, out, _ = fresh("gate runs/v2/a --baseline runs/v1")
    assert (code, out.count("BLOCKS"), "v1/b/mine.py" in out) == (1, 1, True)


def test_shards_from_two_checkouts_merge_and_a_later_edit_is_said(fresh, tmp_path):
    for number in (0, 1, 2):
        write(str(number))
        line = f"run suite.toml --kernel {tmp_path}/{number}/mine.py:attention"
        with contextlib.chdir(str(number)):
            fresh(
                f"{line} --shard {number}/2 --out ../v2/{number}"
                if number
                else f"{line} --out ../v1"
            )
    code, out, _ = fresh("gate v2 --baseline v1")
    assert (code, "has changed since" in out) == (0, False)
    write("1", body="v = 2 * v")
    assert "its file has changed since the run" in fresh("gate v2")[1].splitlines()[-1]


@pytest.mark.parametrize("folder", ["lib/site-packages", "src"])
def test_the_sources_of_a_partial_and_of_an_installed_kernel_are_recorded(
    folder, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path / folder)
    write(tmp_path / folder)
    with project.as_a_new_process():
        partial = functools.partial(__import__("mine").attention)
        assert "mine" in sources.files_of(registry.resolve(partial, torch.device("cpu")))


def test_a_new_claim_that_is_always_wrong_under_an_old_entry_blocks(fresh):
    write(dtypes=["bf16"])
    adiffs_file(Path("adiffs"), BROAD, f"{architecture(torch.device('cpu'))}.toml")
    fresh(FIRST)
    write(body="v = v * (1 + (q.dtype == torch.half))")
    assert fresh("run --like v1 --out v2")[0] == 0
    assert "BLOCKS untested claim" in fresh("gate v2 --baseline v1")[1]


def test_what_a_baseline_of_version_1_shows_can_be_given_up_and_the_rest_is_said(fresh):
    write(deterministic=True)
    fresh(FIRST), as_version_1("v1")
    write(gradients=[])
    fresh("run --like v1 --out v2")
    assert "gradients=none" in fresh("gate v2 --baseline v1")[1]
    fresh("adiffs record v2 --baseline v1 --reason 'Serving only'")
    code, out, _ = fresh("gate v2 --baseline v1")
    assert (code, "did not record its claims or determinism" in out.splitlines()[-1]) == (0, True)


def test_pytest_repeats_with_new_claims_and_keeps_two_declarations_apart(fresh):
    test = """
train = attncheck.kernel(attention, dtypes=["bf16"], deterministic={})
serve = attncheck.kernel(attention, dtypes=["fp16"], gradients=[])
test_train, test_serve = (attncheck.as_tests(x, "suite.toml", cases=8) for x in (train, serve))
"""
    write()
    assert under_pytest(test.format(True), "--attncheck-out=v1")[0] == 0
    write(keywords="causal", body=CAUSAL)
    assert under_pytest(test.format(False), "--attncheck-like=v1", "--attncheck-out=v2")[0] == 0
    blocking = [x for x in fresh("gate v2 --baseline v1")[1].splitlines() if x.startswith("BLOCKS")]
    assert [x.rpartition("declares ")[2] for x in blocking] == ["deterministic=none (was both)"]


def test_a_dropped_kernel_is_missed_though_another_has_its_files_name(fresh):
    write("cuda"), write("rocm")
    fresh("run --cases 9 --kernel cuda/mine.py:attention --kernel rocm/mine.py:attention --out v1")
    fresh("run --like v1 --out both")
    fresh("run --like v1 --kernel cuda/mine.py:attention --out one")
    assert fresh("gate both --baseline v1")[0] == 0
    assert "BLOCKS lost coverage, rocm/mine.py" in fresh("gate one --baseline v1")[1]


STRONG = {
    "deterministic": True,
    "rejects_bad_metadata": True,
    "cuda_graphs": True,
    "empty_lse": 0.0,
    "arithmetic": {"weights": "fp32"},
}


@pytest.mark.parametrize(
    ("weaker", "declares"),
    [
        ({"arithmetic": {"scores": "input"}}, "arithmetic.scores=input"),
        ({"deterministic": "forward"}, "deterministic=forward"),
        ({"rejects_bad_metadata": False}, "rejects_bad_metadata=false"),
        ({"cuda_graphs": False}, "cuda_graphs=false"),
        ({"empty_lse": None}, "empty_lse=none"),
        ({"empty_rows": False}, "empty_rows=false"),
        ({"exempt": ["memory"]}, "exempt=memory"),
        ({"gradients": []}, "gradients=none"),
        ({"dtypes": ["bf16"]}, "accepts.dtype=[bf16]"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_weaker_declaration_blocks_until_it_is_accepted(weaker, declares, fresh):
    write(cases=20, **STRONG)
    assert fresh(FIRST)[0] == 0
    write(**STRONG | weaker)
    assert fresh("run --like v1 --out v2")[0] == 0
    code, out, _ = fresh("gate v2 --baseline v1")
    assert (code, "BLOCKS weakened declaration" in out, declares in out) == (1, True, True)
    assert fresh("adiffs record v2 --baseline v1 --reason 'For speed'")[0] == 0
    code, out, _ = fresh("gate v2 --baseline v1 --notes notes.md")
    assert (code, "For speed" in Path("notes.md").read_text()) == (0, True)
    write(**STRONG | weaker | {"arithmetic": {"accumulator": "input"}})
    fresh("run --like v1 --out weaker")
    assert "arithmetic.accumulator=input" in fresh("gate weaker --baseline v1")[1]
    write(**STRONG)
    fresh("run --like v2 --out stronger")
    assert fresh("gate stronger --baseline v2")[0] == 0


def test_less_batch_invariance_is_a_weaker_declaration(fresh):
    write(batch_invariant="tokens", exempt=["batch-invariance"])
    assert fresh(FIRST)[0] == 0
    write(batch_invariant=True, exempt=["batch-invariance"])
    assert fresh("run --like v1 --out v2")[0] == 0
    code, out, _ = fresh("gate v2 --baseline v1")
    assert (code, "batch_invariant=sequences (was tokens)" in out) == (1, True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda _: write(factor=2), "the source of mine.py:attention changed (helper)"),
        (lambda patch: patch.setenv("FACTOR", "2"), "has changed, or is flaky"),
        (
            lambda patch: patch.setattr("torch.__version__", "9.1"),
            "toolchain changed: torch from 2.",
        ),
    ],
    ids=["an import", "a setting", "torch"],
)
def test_a_finished_run_is_not_passed_again_after_a_change(change, said, fresh, monkeypatch):
    write()
    fresh(FIRST)
    before = {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in Path("v1").iterdir()}
    assert fresh("run --resume --out v1")[0] == 0
    change(monkeypatch)
    code, out, error = fresh("run --resume --out v1")
    assert (code, "PASSED" in out, said in error) == (2, False, True)
    assert before == {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in Path("v1").iterdir()}


@pytest.mark.parametrize("number", [28, 30], ids=["full", "read-only"])
@pytest.mark.parametrize("step", ["io.FileIO", "write_whole"])
def test_resuming_where_nothing_can_be_written_loses_nothing(number, step, fresh, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    write()
    fresh(FIRST)
    before = shutil.copytree("v1", "before")
    with monkeypatch.context() as patch:
        patch.setattr(f"attncheck.suites.runs.run_folder.{step}", refuse)
        code, _, error = fresh("run --resume --cases 20 --out v1")
    assert (code, os.strerror(number) in error, "are kept" in error) == (125, True, True)
    assert all(x.read_bytes() == Path("v1", x.name).read_bytes() for x in Path(before).iterdir())
    assert fresh("run --resume --cases 20 --out v1")[0] == fresh("gate v1")[0] == 0
    assert len(stored("v1")) == 20


@pytest.mark.parametrize("named", ["mine.py:attention", "mine:attention", "public.py:again", None])
def test_an_entry_matches_its_kernel_under_the_command_check_and_pytest(named, fresh):
    write(body="v = v * (1 + (q.shape[3] == 16))", cases=30)
    Path("public.py").write_text("from mine import attention as again")
    test = "import public\ntest_it = attncheck.as_tests(attention, 'suite.toml')"
    if named:
        assert fresh(f"run suite.toml --kernel {named} --out r")[0] == 1
    else:
        assert under_pytest(test, "--attncheck-out=r")[0] == 1
    sys.modules.pop("public", None)
    assert fresh("adiffs record r --accept-defects --reason 'It doubles'")[0] == 0
    code, out = under_pytest(test)
    assert (code, "xfailed" in out) == (0, True)
    with project.as_a_new_process():
        sys.path.insert(0, os.getcwd())
        with pytest.warns(UserWarning, match="It doubles"):
            attncheck.check(__import__("public").again, "suite.toml", device="cpu")
    del sys.modules["public"]
    if not named:
        assert fresh("run suite.toml --kernel mine.py:attention")[0] == 0


TWO_TESTS = """
test_first = attncheck.as_tests(attention, "suite.toml")
test_second = {mark}(attncheck.as_tests({kernel}, "{suite}"))
"""


@pytest.mark.parametrize(
    ("second", "options", "codes", "said"),
    [
        ({}, [], (0, 0), "only"),
        ({"suite": "declined.toml"}, [], (1, 1), "test_second: nothing was tested"),
        ({}, ["-k", "first"], (0, 1), "test_second did not run"),
        ({"kernel": "'tiled'"}, ["test_it.py::test_first"], (0, 1), "test_second did not run"),
        ({"kernel": "'tiled'"}, ["-n", "2", "-k", "first"], (0, 1), "test_second did not run"),
        ({"mark": "pytest.mark.skip"}, [], (0, 0), "12 cases marked as skipped"),
    ],
    ids=["both", "declined", "deselected", "by its id", "xdist", "skipped"],
)
def test_one_pytest_test_does_not_stand_in_for_another(second, options, codes, said, fresh):
    write()
    Path("declined.toml").write_text('cases = 0\ninclude = ["causal=true", "softcap=1"]')
    test = TWO_TESTS.format(**{"mark": "", "kernel": "attention", "suite": "suite.toml"} | second)
    code, out = under_pytest(test, "--attncheck-out=r", *options)
    gate = fresh("gate r")
    assert ((code, gate[0]), said in out, said in gate[1]) == (codes, True, True)
