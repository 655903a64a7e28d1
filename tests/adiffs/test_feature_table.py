"""The report's table marks a failure under the features that it needs."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from stored import DEFECT, adiffs_file, failing, passing, some_cases, store

from attncheck import Case

CASES = some_cases(120)


def with_shrunk(folder, results, *pairs):
    """Store a run. Each pair is a result's place, and the failure that it was shrunk to."""
    file = store(folder / "run", results) / "results.jsonl"
    lines = file.read_text().splitlines()
    shrunk = store(folder / "shrunk", [each for _, each in pairs]) / "results.jsonl"
    for (place, _), line in zip(pairs, shrunk.read_text().splitlines(), strict=True):
        run = json.loads(lines[0].partition("\n")[0])["run"]
        lines[place] += "\n" + json.dumps(json.loads(line) | {"shrunk": True, "run": run})
    file.write_text("\n".join(lines) + "\n")


def failing_if(test):
    """Return the results, and the place of the first failure."""
    results = [failing(case) if test(case) else passing(case) for case in CASES]
    return results, [each.failed for each in results].index(True)


@pytest.fixture
def table(command, tmp_path):
    def read(run="run"):
        """Return the JSON report's cells, and the page's rows by their class."""
        for form in ("json", "html"):
            assert command(f"report {run} --out r.{form}")[0] == 0
        (kernel,) = json.loads((tmp_path / "r.json").read_text())["kernels"]
        page = (tmp_path / "r.html").read_text().partition('class="matrix"')[2]
        rows = {}
        pattern = r'<tr><th>(\w+)</th>\s*<td class="(\w+)"'
        for name, kind in re.findall(pattern, page.partition("</table>")[0]):
            rows.setdefault(kind, set()).add(name)
        return kernel["features"], rows

    return read


def test_only_what_the_shrunk_case_keeps_is_marked(table, tmp_path):
    results, first = failing_if(lambda case: case.causal)
    with_shrunk(tmp_path, results, (first, failing(Case(causal=True))))
    cells, rows = table()
    assert rows["bad"] == {"all", "causal"}
    assert rows["good"] == {"bf16", "fp16", "dropout_p", "gqa", "window_left"}
    assert cells["causal"]["needed_by"]["failed"] == sum(case.causal for case in CASES)
    assert cells["gqa"]["failed"] == sum(case.causal and case.gqa for case in CASES) > 0
    assert cells["gqa"]["needed_by"] == cells["gqa"]["unsure"] == {"failed": 0, "known": 0}


def test_a_fault_that_needs_no_feature_hides_no_other(table, tmp_path):
    results, first = failing_if(lambda case: case.head_dim == 56)
    raises = [n for n, case in enumerate(CASES) if case.dropout_p and n != first]
    for place in raises:
        results[place] = failing(CASES[place], "error")
    shrunk = (first, failing(Case(head_dim=56))), (raises[0], failing(Case(dropout_p=0.5), "error"))
    with_shrunk(tmp_path, results, *shrunk)
    cells, rows = table()
    assert rows["bad"] == {"all", "dropout_p"}
    assert cells["dropout_p"]["needed_by"]["failed"] == len(raises)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_dtype_is_marked_if_the_failures_need_it(dtype, table, tmp_path):
    results, first = failing_if(lambda case: case.dtype == dtype)
    with_shrunk(tmp_path, results, (first, failing(Case(dtype=dtype))))
    assert table()[1]["bad"] == {"all", dtype}


def test_a_window_that_was_shrunk_to_a_causal_mask_is_marked(table, tmp_path):
    results = [failing(Case(window_right=2, alibi=True)), passing(Case(causal=True))]
    with_shrunk(tmp_path, results, (0, failing(Case(causal=True))))
    _, rows = table()
    assert (rows["bad"], rows["good"]) == ({"all", "window_right"}, {"bf16", "causal"})
    assert rows["none"] == {"alibi"}  # nothing passed with it, so it is not green either


def test_a_failure_with_no_evidence_clears_no_feature(table, tmp_path):
    flaky = dataclasses.replace(failing(Case(causal=True, alibi=True)), repeats="flaky")
    results = [failing(Case(causal=True)), flaky, failing(Case(softcap=5))]
    with_shrunk(tmp_path, results, (0, failing(Case(causal=True, seq_q=2))))
    cells, rows = table()
    assert (rows["bad"], rows["unsure"]) == ({"all", "causal"}, {"bf16", "alibi", "softcap"})
    assert cells["alibi"]["unsure"]["failed"] == 1


def test_a_known_failure_needs_what_its_entry_requires(table, tmp_path):
    store(tmp_path / "run", failing_if(lambda case: case.causal)[0])
    adiffs_file(tmp_path / "adiffs", DEFECT)
    cells, rows = table()
    assert rows["known"] == {"all", "causal"}
    assert cells["gqa"]["known"] > cells["gqa"]["needed_by"]["known"] == 0


def test_the_first_releases_run(table):
    cells, _ = table(Path(__file__).parents[1] / "version_1/run")
    needed = {name for name, cell in cells.items() if any(cell["needed_by"].values())}
    assert needed == {"all", "causal", "scale"}


@pytest.mark.slow
def test_a_real_run(command, table):
    kernel = "attncheck.kernels.faults:future_sink_tokens"
    assert command(f"run --kernel {kernel} --device cpu --in-process --cases 60 --out run")[0] == 1
    cells, rows = table()
    needed = {"all", "sink_tokens", "window_left"}
    assert needed < rows["bad"] <= needed | {"causal", "window_right"}
    assert sum(bool(cell["failed"]) for cell in cells.values()) > 8
