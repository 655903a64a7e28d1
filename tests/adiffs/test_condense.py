"""What `adiffs record` names in an entry, and that it leaves no failure out."""

import dataclasses
import math
import random

import pytest
from stored import DEFECT, GAP, adiffs_file, failing, measured, passing, some_cases, store

from attncheck import Case
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.predicate import Predicate, facts_of
from attncheck.adiffs.recording.condense import condense, is_a_list
from attncheck.adiffs.recording.editing import Draft
from attncheck.adiffs.recording.record import Recording
from attncheck.adiffs.results import read_results
from attncheck.suites.runs.discovery import open_runs
from attncheck.suites.runs.run_folder import RunFolder, record_of

CASES = some_cases(40)
SMALLEST = Case(seq_q=1, seq_k=2, head_dim=32, grad=False)


def varied(count, seed):
    """Return cases with many fields that might be blamed by accident."""
    pick, layouts = random.Random(seed).choice, [*["contiguous"] * 4, "transposed", "sliced"]
    options = dict.fromkeys(("layout_q", "layout_k", "layout_v"), layouts)
    options |= {"softcap": [None, None, 30.0], "alibi": [False, False, True]}
    return [
        case.replace(**{name: pick(each) for name, each in options.items()})
        for case in some_cases(count, seed)
    ]


def predicates(cases, bad, shrunk=()):
    """Return the predicates for these failures, which must read back as they were written."""
    good = [facts_of(x, False) for x in cases if x not in bad]
    failures = [facts_of(x, False) for x in (*shrunk, *bad)]
    found = condense(failures, good, range(len(shrunk)))
    assert {number for _, members in found for number in members} == {*range(len(failures))}
    for when, members in found:
        assert all(Predicate.read(when.written()).holds(failures[n]) for n in members)
    return [when for when, _ in found]


@pytest.mark.parametrize("seed", range(8))
def test_a_fault_that_comes_and_goes_gets_no_further_field(seed):
    cases, generator = varied(150, seed), random.Random(-seed - 99)
    bad = [x for x in cases if x.causal and generator.random() < 0.5]
    assert [*map(str, predicates(cases, bad))] == ["causal is true"]


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_that_needs_a_layout_gets_it(seed):
    cases = varied(60, seed)
    bad = [x for x in cases if x.layout_k != "contiguous" and x.causal]
    (when,) = predicates(cases, bad, [SMALLEST.replace(causal=True, layout_k="sliced")])
    assert {*when.conditions} == {"causal", "layout_k"}


def test_one_failure_is_described_by_its_shrunk_case_and_else_only_listed():
    cases = [x for x in varied(60, 0) if not (x.softcap and x.causal)]
    bad = Case(causal=True, softcap=30, alibi=True, layout_k="sliced", seq_q=77, seed=5)
    shrunk = SMALLEST.replace(causal=True, softcap=30)
    (when,) = predicates(cases, [bad], [shrunk])
    assert str(when) == "causal is true, softcap is not none"
    for unfinished in ([], [bad.replace(seq_q=64)]):
        (when,) = predicates(cases, [bad], unfinished)
        assert is_a_list(when)
        assert not any(when.holds(facts_of(x, False)) for x in cases)


def test_a_tiny_run_gives_no_entry_for_any_case(command, tmp_path):
    store(tmp_path / "run", [passing(CASES[0]), failing(CASES[1])])
    code, out, _ = command("adiffs record run --accept-defects --reason r")
    assert (code, "only lists them" in out, "0 passing cases" in out) == (0, True, True)


def test_an_error_is_not_blamed_on_the_lack_of_empty_rows(tmp_path):
    """A call that raises is never compared, so nothing notes its empty rows."""
    cases = varied(80, 0)
    results = [failing(x, "error") for x in cases[:40]]
    results += [dataclasses.replace(passing(x), empty_rows=True) for x in cases[40:]]
    assert left_after_recording([store(tmp_path / "run", results)], tmp_path / "adiffs") == []
    (entry,) = Adiffs(tmp_path / "adiffs").of("sm89").entries
    assert "empty_rows" not in entry.when.conditions


def test_a_gap_of_two_kernels_is_raised_for_both(tmp_path):
    folder = adiffs_file(tmp_path / "adiffs", GAP.replace('"k"', '"*"'))
    results = [
        dataclasses.replace(failing(Case(), "imprecise", dq=measured(worst)), kernel=kernel)
        for kernel, worst in (("k", 90), ("j", 30))
    ]
    assert left_after_recording([store_all(tmp_path / "run", results)], folder) == []
    (gap,) = Adiffs(folder).of("sm89").entries
    assert (gap.error["dq"]["worst"], gap.reason.count("Raised")) == (90, 1)


def test_what_a_new_defect_leaves_of_a_trial_may_be_a_gap(tmp_path):
    gross = measured(30, error=1)
    both = failing(Case(), "imprecise", out=gross, dq=measured(10))
    results = [failing(Case(), out=gross), dataclasses.replace(both, trial="freed")]
    assert left_after_recording([store(tmp_path / "run", results)], tmp_path / "adiffs") == []
    assert [x.kind for x in Adiffs(tmp_path / "adiffs").of("sm89").entries] == ["defect", "gap"]


@pytest.mark.parametrize(("lost", "option"), [("put", ""), ("put", "--dry-run"), ("save", "")])
def test_record_fails_if_the_file_leaves_a_failure(lost, option, command, tmp_path, monkeypatch):
    store(tmp_path / "run", [failing(x) if x.causal else passing(x) for x in CASES])
    line = f"adiffs record run --accept-defects --reason r {option}"
    assert command(f"{line} --adiffs sound")[0] == 0
    monkeypatch.setattr(Draft, lost, lambda *_: None)
    code, out, _ = command(line)
    assert (code, f"NOT RECORDED {sum(x.causal for x in CASES)} failures" in out) == (1, True)


def store_all(path, results, shrunk=(), torch="2.11.0"):
    """Store results of several kernels, and shrunk ones."""
    kernels = {each.kernel: {} for each in results}
    header = {"architecture": "sm89", "device": "cuda:0", "versions": {"torch": torch}}
    folder = RunFolder(path, header | {"kernels": kernels})
    for result in (*results, *shrunk):
        folder.append(record_of(result, shrunk=any(result is each for each in shrunk)))
    folder.finish({})
    return path


def left_after_recording(runs, folder, **options):
    """Return the failures that would still fail a run."""
    recording = Recording(reason="r", accept_defects=True, **options)
    recording.run(runs, folder, dry_run=False)
    assert not recording.refused, recording.said
    tables = read_results(open_runs(runs), Adiffs(folder))
    return [x.result for table in tables for x in table.failures if x.ruling.outcome != "known"]


def any_failure(pick, case):
    kind = pick(["wrong", "wrong", "imprecise", "imprecise", "imprecise", "other"])
    if kind == "other":
        kind = pick(["error", "crash", "hang", "overwrite", "nondeterministic", "shape", "wrong"])
        text = pick(["", "\nlate", " Bad 'x' at 12", "Bad 'y' at 3", "ΟΔΟΣ " * 30, 'é "\\" \x1b'])
        tensor = {"shape": pick(["out", "lse"]), "wrong": "dropout"}.get(kind)
        failure = dataclasses.replace(failing(case, "error", text), kind=kind, tensor=tensor)
        failure = dataclasses.replace(failure, measurements={})
    else:
        sizes = [measured(x) for x in (5.5, 12, 30, 400)] + [measured(30, error=1)]
        sizes.append(dataclasses.replace(measured(), mean=-2))
        if kind == "wrong":
            sizes += [measured(math.inf), measured(math.inf, got=math.nan)]
        names = {pick(["out", "lse", "dq", "dq", "dk", "dbias"]): pick(sizes) for _ in range(3)}
        failure = failing(case, kind, **dict([*names.items()][: pick([1, 1, 2, 3])]))
    trial = pick([None, None, None, "freed", "stale:layout-k", "stale:scale", "mask:dq"])
    variant = pick([None, pick(CASES)]) if trial else None
    changes = {"trial": trial, "trials": (trial,) if trial else (), "variant": variant}
    return dataclasses.replace(failure, empty_rows=pick([False, False, True]), **changes)


def any_entries(pick):
    texts = ["version = 1\n"]
    for number in range(pick(range(5))):
        text = pick([GAP, GAP, DEFECT]).replace('name = "', f'name = "{number}')
        text = text.replace('"k"', pick(['"k"', '"*"', '["k", "j"]']))
        text = text.replace("= true\nreason", f"= {pick(['true', 'false'])}\nreason")
        text = text.replace("dq", pick(["dq", "dq", "out", "dk"]))
        text = text.replace("worst = 10, rms = 2", pick(["worst = 10, rms = 2", "absolute = 0.02"]))
        texts.append(text + pick(["", "", "properties = 'stale'\n", "versions.torch = '2.11'\n"]))
    return "".join(texts)


def any_recording(seed, folder):
    pick, runs = random.Random(seed).choice, []
    for torch in pick([["2.11.0"], ["2.11.0", "2.12.0a0+git1"]]):
        results, shrunk, share = [], [], pick([0.05, 0.2, 0.5])
        for kernel in pick([["k"], ["k", "j"]]):
            for case in CASES[: pick([3, 12, 40])]:
                is_bad = pick(range(100)) < 100 * share
                result = any_failure(pick, case) if is_bad else passing(case)
                results.append(dataclasses.replace(result, kernel=kernel))
                if is_bad and pick([False, False, True]):
                    small = case.replace(seq_q=1, seq_k=2, seed=0, causal=pick([False, True]))
                    shrunk.append(dataclasses.replace(any_failure(pick, small), kernel=kernel))
        runs.append(store_all(folder / torch, results, shrunk, torch))
    adiffs = adiffs_file(folder / "adiffs", any_entries(pick))
    return left_after_recording(runs, adiffs, pin=pick([[], ["torch"]]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_no_mix_of_failures_and_entries_leaves_a_failure_out(seed, tmp_path):
    assert any_recording(seed, tmp_path) == []
