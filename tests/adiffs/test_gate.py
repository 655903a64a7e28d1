import dataclasses
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from stored import (
    DEFECT,
    GAP,
    adiffs_file,
    failing,
    findings,
    measured,
    not_run,
    passing,
    some_cases,
    store,
)

from attncheck import Case, InputError
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.suites.runs.run_folder import record_of

CASES = some_cases(200)
SOUND = [*map(passing, CASES)]
CAUSAL = Case(causal=True)


@pytest.fixture
def base(tmp_path):
    return store(tmp_path / "base", SOUND)


@pytest.mark.parametrize(
    ("text", "failure", "expected"),
    [
        ("version = 1", failing(CAUSAL), [("new failure", True)]),
        ('tier = "experimental"', failing(CAUSAL), [("new failure", False)]),
        ('experimental_with = { torch = "2.11" }', failing(CAUSAL), [("new failure", False)]),
        ('experimental_with = { torch = "2.10" }', failing(CAUSAL), [("new failure", True)]),
        (GAP, failing(CAUSAL, "imprecise"), []),
        (GAP + 'versions.torch = "2.10"', failing(CAUSAL, "imprecise"), [("new failure", True)]),
        (GAP.replace('"k"', '"other"'), failing(CAUSAL, "imprecise"), [("new failure", True)]),
        (GAP, failing(CAUSAL, "imprecise", dq=measured(20)), [("gap grew", True)]),
        (DEFECT, failing(CAUSAL), []),
        (DEFECT.replace("accepted", "#"), failing(CAUSAL), [("unaccepted defect", True)]),
        ("version = 1", not_run(CAUSAL, "oom"), []),
    ],
)
def test_failures(text, failure, expected, tmp_path):
    run = store(tmp_path / "run", [*SOUND[:5], failure])
    assert findings([run], folder=adiffs_file(tmp_path / "adiffs", text)) == expected


def test_a_failure_that_was_known_during_the_run_is_judged_again(tmp_path):
    known = dataclasses.replace(failing(CAUSAL), status="known", known=("gone",))
    assert findings([store(tmp_path / "run", [*SOUND[:5], known])]) == [("new failure", True)]


@pytest.mark.parametrize(
    "results",
    [
        [],
        [not_run(CAUSAL, "declined")],
        [SOUND[0], not_run(CAUSAL, "oom"), not_run(CAUSAL, "oom")],
        [failing(CAUSAL)],
    ],
)
def test_a_run_that_showed_nothing_blocks(results, tmp_path):
    folder = adiffs_file(tmp_path / "adiffs", DEFECT)
    assert findings([store(tmp_path / "run", results)], folder=folder) == [("lost coverage", True)]


@pytest.mark.parametrize(
    ("results", "said"),
    [
        ([not_run(CASES[0], "declined"), *SOUND[1:]], "1 case no longer tested (1 declined)"),
        ([not_run(CASES[0], "oom"), *SOUND[1:]], "1 oom"),
        (
            [dataclasses.replace(x, measurements={"out": measured()}) for x in SOUND],
            "dq is no longer",
        ),
        (SOUND[:100], "only 100 of the baseline's 200"),
        ([*map(passing, some_cases(200, seed=1))], "--like"),
        ([each for each in SOUND if not each.case.causal], "no case has causal"),
    ],
)
def test_lost_coverage(results, said, base, tmp_path):
    gate = Gate([store(tmp_path / "run", results)], [base], Adiffs())
    assert [each.kind for each in gate.findings] == ["lost coverage"]
    assert said in str(gate)


def test_kernels_are_followed_across_checkouts_and_missed_when_gone(tmp_path):
    base = store(tmp_path / "base", SOUND, kernel="/old/mine.py:f")
    assert findings([store(tmp_path / "a", SOUND, kernel="new/mine.py:f")], [base]) == []
    other = store(tmp_path / "b", SOUND, kernel="mine.py:g")
    assert findings([other], [base]) == [("lost coverage", True)]


def test_missing_architectures(base, tmp_path):
    amd, missing = store(tmp_path / "amd", SOUND, architecture="gfx942"), "missing architecture"
    assert findings([store(tmp_path / "next", SOUND)], [base, amd]) == [(missing, True)]
    assert findings([base], required=["sm_89,GFX942"]) == [(missing, True)]
    assert findings([tmp_path], required=["sm89", "gfx942"]) == []
    folder = adiffs_file(tmp_path / "adiffs", "version = 1", "gfx942.toml")
    assert findings([base], folder=folder) == [(missing, True)]
    assert findings([base], folder=folder, required=["sm89"]) == []
    adiffs_file(folder, 'tier = "experimental"', "gfx942.toml")
    assert findings([base], folder=folder) == [(missing, False)]


def test_unfinished_runs(base, tmp_path):
    unfinished = [("unfinished run", True)]
    assert findings([store(tmp_path / "run", SOUND, finished=False)]) == unfinished
    file = base / "results.jsonl"
    file.write_bytes(file.read_bytes()[:-40])
    assert findings([base]) == unfinished


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("results.jsonl", lambda text: "{oops\n" + text, "line 1 is damaged"),
        ("results.jsonl", lambda text: text.replace('"pass"', '"fine"'), "unknown status"),
        ("results.jsonl", lambda text: text.replace('"worst"', '"w"'), "it has no 'worst'"),
        ("run.json", lambda text: text[:30], "run.json is damaged"),
        ("run.json", lambda text: json.dumps(json.loads(text) | {"version": 2}), "newer attncheck"),
    ],
)
def test_a_damaged_run_is_refused(file, change, message, base):
    (base / file).write_text(change((base / file).read_text()))
    with pytest.raises(InputError, match=message):
        findings([base])


def grown(path, factor, seed=0, cases=CASES, **versions):
    """Each case's error changes by `factor(case)`, and by 20% at random."""
    noise = random.Random(seed).lognormvariate
    results = [passing(x, dq=measured(error=1e-3 * factor(x) * noise(0, 0.2))) for x in cases]
    return store(path, results, **versions)


@pytest.mark.slow
def test_drift_says_what_grew_where_and_what_changed(base, tmp_path):
    run = grown(tmp_path / "run", lambda case: 1.5 if case.dropout_p else 1, torch="2.12.0")
    (finding,) = Gate([run], [base], Adiffs()).findings
    assert finding.kind == "drift"
    first, changed, _ = finding.details
    assert first.startswith(("dq: RMS error +4", "dq: RMS error +5"))
    assert "all cases with dropout_p" in first
    assert changed == "Changed: torch 2.11.0+cu130 to 2.12.0."


@pytest.mark.parametrize(
    ("factor", "blocks"), [(1.25, True), (1.08, False), (1, False), (0.5, False)]
)
def test_drift_needs_a_least_effect(factor, blocks, base, tmp_path):
    for seed in range(5):
        run = grown(tmp_path / str(seed), lambda case: factor, seed)
        assert findings([run], [base]) == [("drift", True)] * blocks


@pytest.mark.parametrize(("factor", "blocks"), [(1.4, False), (3, True)])
def test_float32_errors_may_move_with_the_order_of_sums(factor, blocks, tmp_path):
    cases = [case.replace(dtype="fp32") for case in CASES]
    base = store(tmp_path / "base", map(passing, cases))
    run = grown(tmp_path / "run", lambda case: factor, cases=cases)
    assert findings([run], [base]) == [("drift", True)] * blocks


def with_errors(path, factors, worst=1.0):
    """The first cases' errors in dq change by these factors."""
    errors = itertools.chain(factors, itertools.repeat(1))
    results = (
        passing(x, dq=measured(worst if x.seed < 18 else 1, error=1e-3 * y))
        for x, y in zip(CASES[:150], errors, strict=False)
    )
    return store(path, results)


@pytest.mark.parametrize(
    ("factors", "worst", "blocks"),
    [
        ([1.6 + 0.4 * n for n in range(18)], 1, True),
        ([1.6] * 12, 1, True),
        ([9] * 5, 1, True),
        ([9, 2, 1.6], 1, False),
        ([1.4] * 18, 1, False),
        ([2] * 12 + [0.5] * 9, 1, False),  # noise
        ([4] * 18, 0.1, False),  # still far less than its other errors
        ([40] * 18, 0.1, True),
    ],
)
def test_large_drift_in_a_few_cases(factors, worst, blocks, tmp_path):
    old, new = (
        with_errors(tmp_path / "old", [], worst),
        with_errors(tmp_path / "new", factors, worst),
    )
    assert findings([new], [old]) == [("drift", True)] * blocks


@pytest.mark.parametrize(("reference", "blocks"), [("screened", False), (None, True)])
def test_a_screens_higher_figures_make_no_small_error_count(reference, blocks, tmp_path):
    def run(name, worst, error, way):
        few = (passing(x, dq=measured(worst, error=error)) for x in CASES[:18])
        results = [*few, *map(passing, CASES[18:150])]
        return store(tmp_path / name, (dataclasses.replace(x, reference=way) for x in results))

    old, new = run("old", 0.1, 1e-3, None), run("new", 2.0, 4e-3, reference)
    assert findings([new], [old]) == [("drift", True)] * blocks


def test_drift_is_accepted_at_its_size_and_against_its_baseline(command):
    for name, factor in (("old", 1), ("same", 1), ("new", 3), ("worse", 5)):
        with_errors(Path(name), [factor] * 18)
    with_errors(Path("wider"), [3] * 40)
    code, out, _ = command("gate new --baseline old")
    assert (code, "in 18 of 150 cases, from 3.0 to 3.0 times" in out) == (1, True)
    assert command("adiffs record new --baseline old")[0] == 1
    assert not Path("adiffs").exists()
    assert command("adiffs record new --baseline old --reason 'It is <faster>'")[0] == 0
    code, out, _ = command("gate new --baseline old --notes notes.md")
    assert (code, "1 accepted change" in out.splitlines()[-1]) == (0, True)
    command("report new --baseline old")
    assert all("It is &lt;faster&gt;" in Path(x).read_text() for x in ("notes.md", "report.html"))
    assert "nothing to record" in command("adiffs record new --baseline old --reason r")[1]
    for line in ("worse --baseline old", "wider --baseline old", "new --baseline same"):
        assert "BLOCKS drift" in command(f"gate {line}")[1]


def test_a_recorded_regression_hides_no_other_drift(base, tmp_path):
    def run(name, elsewhere):
        errors = (1e-3 * (3 if case.causal else elsewhere) for case in CASES)
        results = [passing(x, dq=measured(error=e)) for x, e in zip(CASES, errors, strict=True)]
        bad = [x.case.causal and x.case.max_q > 99 for x in results]
        return store(
            tmp_path / name,
            (failing(x.case, "imprecise") if b else x for x, b in zip(results, bad, strict=True)),
        )

    text = GAP.replace('when.dtype = "bf16"', "when = { causal = true, seq_q.min = 100 }")
    folder = adiffs_file(tmp_path / "adiffs", text)
    assert findings([run("alone", 1)], [base], folder) == []
    assert findings([run("beside", 1.3)], [base], folder) == [("drift", True)]


def test_a_gap_that_the_baseline_had_can_drift(tmp_path):
    def run(name, error):
        results = (failing(x, "imprecise", dq=measured(10, error=error)) for x in CASES)
        return store(tmp_path / name, results)

    folder = adiffs_file(tmp_path / "adiffs", GAP.replace("when", "#"))
    assert findings([run("new", 1.2e-3)], [run("old", 1e-3)], folder) == [("drift", True)]


def test_a_new_defect_hides_no_drift_in_other_tensors(base, tmp_path):
    def result(case):
        return failing(case) if case.causal else passing(case, out=measured(error=2e-3))

    folder = adiffs_file(tmp_path / "adiffs", DEFECT.replace("when", "#"))
    assert findings([store(tmp_path / "run", map(result, CASES))], [base], folder) == [
        ("drift", True)
    ]


def test_every_run_of_a_case_counts_wherever_it_lies(base, tmp_path):
    runs = [store(tmp_path / "new/a", SOUND), grown(tmp_path / "new/b/c", lambda case: 1.5)]
    for given in (runs, runs[::-1], [tmp_path / "new"]):
        assert findings(given, [base]) == [("drift", True)]


def test_a_shrunk_case_needs_an_entry_too(tmp_path):
    run = store(tmp_path / "run", [*SOUND[:5], failing(CAUSAL, "imprecise")])
    with (run / "results.jsonl").open("a") as file:
        file.write(json.dumps(record_of(failing(Case(dtype="fp16")), shrunk=True)) + "\n")
    assert findings([run], folder=adiffs_file(tmp_path / "adiffs", GAP)) == [("new failure", True)]


@pytest.mark.slow
def test_the_gate_and_the_report_need_no_torch(base, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from attncheck.cli import main; main()"
    for words in (
        ["gate", store(tmp_path / "next", SOUND), "--baseline", base],
        ["report", base],
        ["adiffs", "check", base],
    ):
        done = subprocess.run(
            [sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True
        )
        assert (done.returncode, done.stderr) == (0, b"")
