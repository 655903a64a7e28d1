"""Releases, played through with real kernels and the commands that a user types."""

import json
import sys
from pathlib import Path

import pytest

import attncheck

KERNEL = """
import attncheck, torch

@attncheck.kernel(gqa=False, unequal_lengths=False, versions={{"mylib": "{version}"}})
def attention(q, k, v, *, causal):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu({diagonal})
        scores = scores.to({scores}).float()
    return (scores.softmax(-1) @ v.float()).to(q.dtype)
"""
SUITE = """
cases = 60
time = 600
[draw]
seq_q = { min = 2, max = 40 }
seq_k = { min = 2, max = 40 }
values = ["normal", "peaked"]
"""


@pytest.fixture
def release(command, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)

    def run(version, diagonal=1, scores="torch.float32"):
        text = KERNEL.format(version=version, diagonal=diagonal, scores=scores)
        (tmp_path / "mine.py").write_text(text + "#" * int(version))  # a new size: no stale .pyc
        for name, module in list(sys.modules.items()):
            if getattr(module, "__file__", None) == str(tmp_path / "mine.py"):
                del sys.modules[name]
        cases = "suite.toml --kernel mine.py:attention" if version == "1" else "--like v1"
        return command(f"run {cases} --device cpu --out v{version}")

    assert run("1")[0] == 0
    assert command("gate v1")[0] == 0
    return run


@pytest.mark.slow
def test_a_defect_from_regression_to_stale_entry(release, command, tmp_path):
    assert release("2", diagonal=2)[0] == 1
    code, out, _ = command("gate v2 --baseline v1")
    assert (code, "BLOCKS new failure" in out, "mylib 1 to 2" in out) == (1, True, True)

    assert command("adiffs record v2 --accept-defects --reason 'Sees one token ahead'")[0] == 0
    assert "when.causal = true" in next((tmp_path / "adiffs").iterdir()).read_text()
    assert command("gate v2 --baseline v1 --notes notes.md")[0] == 0
    assert "Sees one token ahead" in (tmp_path / "notes.md").read_text()
    code, out, _ = release("3", diagonal=2)
    assert (code, "KNOWN" in out, "FAIL" in out) == (0, True, False)
    stored = [*map(json.loads, (tmp_path / "v3/results.jsonl").read_text().splitlines())]
    known = next(each for each in stored if each["status"] == "known")
    code, out, _ = command(f"replay {known['case']} --kernel mine.py:attention --device cpu")
    assert (code, "Known as defect" in out) == (1, True)
    with pytest.warns(UserWarning, match="Sees one token ahead"):
        assert attncheck.check("mine.py:attention", "suite.toml", device="cpu").counts["known"]
    file = next((tmp_path / "adiffs").iterdir())
    accepted = file.read_text()
    file.write_text(accepted.replace("accepted = true", ""))
    assert "FAILED: 1 known defect not accepted" in release("4", diagonal=2)[1]
    file.write_text(accepted)

    assert release("5")[0] == 0
    code, out, _ = command("gate v5 --baseline v1 --notes notes.md")
    assert (code, "FIXED" in out) == (0, True)
    assert "stale" in command("adiffs check v5")[1]
    assert "Sees one token ahead" not in (tmp_path / "notes.md").read_text()


@pytest.mark.slow
def test_a_gap_is_known_until_it_becomes_a_wrong_answer(release, command):
    assert release("2", scores="q.dtype")[0] == 1
    code, out, _ = command("adiffs record v2 --reason 'Scores are 16-bit, for speed'")
    assert (code, "RECORDED accuracy gap" in out) == (0, True)
    assert command("gate v2 --baseline v1")[0] == 0
    assert release("3", scores="q.dtype")[0] == 0
    assert release("4", scores="torch.float8_e4m3fn")[0] == 1
    assert "BLOCKS gap grew" in command("gate v4 --baseline v3")[1]


@pytest.mark.slow
def test_drift_inside_the_budget_blocks_and_reordering_does_not(command, tmp_path):
    kernels = Path(__file__).parents[2] / "benchmarks" / "drifting_kernels.py"
    (tmp_path / "suite.toml").write_text(SUITE.replace("60", "200", 1))
    assert command(f"run suite.toml --kernel {kernels}:plain --out base")[0] == 0
    for name, expected in (("reordered", 0), ("noisier", 1)):
        assert command(f"run --like base --kernel {kernels}:{name} --out {name}")[0] == 0
        code, out, _ = command(f"gate {name} --baseline base")
        assert (code, "out: RMS error +2" in out) == (expected, bool(expected))


@pytest.mark.slow
def test_time_that_cuts_fixed_cases_short_leaves_the_run_unfinished(release, command):
    assert "fixed cases left" in command("run --like v1 --device cpu --time 1e-9 --out short")[1]
    assert "BLOCKS unfinished run" in command("gate short")[1]
