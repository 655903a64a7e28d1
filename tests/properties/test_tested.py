"""Runs, pytest and the gate agree on whether a kernel was tested."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from judging import CPU

from attncheck.kernels.architecture import architecture
from attncheck.properties.verdict.tested import why_untested

KERNEL = """
import attncheck

@attncheck.kernel(gqa=False, gradients=[])
def attention(q, k, v):
    return (q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v

test_attention = attncheck.as_tests(attention, "suite.toml")
"""
ENTRY = """
[[entry]]
name = "scores"
kernel = "*"
reason = "Scores have 16 bits"
"""
GAP = ENTRY + 'kind = "gap"\nerror.out = { worst = 1000, rms = 100, mean = 100 }'
DEFECT = ENTRY + 'kind = "defect"\nsymptoms = ["wrong"]\ntensors = ["out"]\naccepted = true'


@pytest.mark.parametrize(
    ("counts", "accurate", "words"),
    [
        ({"declined": 9, "uninformative": 1}, 0, "nothing was tested"),
        ({"pass": 2, "oom": 2}, 2, "2 cases did not fit in memory"),
        ({"known": 5}, 0, "every case hit a known defect"),
        ({"known": 5}, 1, None),
        ({"pass": 3, "oom": 2}, 3, None),
        ({"fail": 1}, 0, None),
    ],
)
def test_the_rule(counts, accurate, words):
    why = why_untested(Counter(counts), accurate)
    assert why is None if words is None else words in why


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "codes"), [(GAP, (0, 0, 0)), (DEFECT, (125, 1, 1))], ids=["gap", "defect"]
)
def test_imprecise_results_show_that_it_works_under_a_gap_and_not_a_defect(entry, codes, command):
    Path("test_mine.py").write_text(KERNEL)
    Path("suite.toml").write_text('cases = 0\ninclude = ["values=peaked grad=false"]')
    Path("adiffs").mkdir()
    Path(f"adiffs/{architecture(CPU)}.toml").write_text(entry)
    run = command(
        "run suite.toml --kernel test_mine.py:attention --device cpu --in-process --out r"
    )
    line = [sys.executable, "-m", "pytest", "--attncheck-in-process", "--attncheck-device", "cpu"]
    under_pytest = subprocess.run(line, capture_output=True, text=True)
    assert "1 xfailed" in under_pytest.stdout
    assert (run[0], under_pytest.returncode, command("gate r")[0]) == codes
