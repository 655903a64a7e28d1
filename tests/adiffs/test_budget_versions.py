"""Another version of the budget is said, and neither blocks nor passes a release by itself."""

import dataclasses
from pathlib import Path

import pytest
from stored import GAP, adiffs_file, failing, measured, passing, some_cases, store

CASES = [x.replace(dtype="bf16") for x in some_cases(40)]
NEW = {"budget": 2}


def imprecise(case, now, before):
    result = failing(case, "imprecise", dq=measured(now))
    return dataclasses.replace(result, earlier={1: {"dq": measured(before).sigmas}})


@pytest.mark.parametrize(("now", "before", "code"), [(40, 10, 0), (10, 40, 1)])
def test_a_gap_is_judged_in_its_own_sigmas(now, before, code, command):
    adiffs_file(Path("adiffs"), GAP)
    store(Path("new"), [imprecise(CASES[0], now, before), *map(passing, CASES[1:])], keys=NEW)
    found, out, _ = command("gate new")
    assert (found, "measured under budget version 1" in " ".join(out.split())) == (code, True)


@pytest.mark.parametrize(("before", "baseline", "code"), [(4, {}, 0), (9, {}, 1), (4, NEW, 1)])
def test_a_case_that_only_the_newer_budget_fails_does_not_block(before, baseline, code, command):
    store(Path("old"), map(passing, CASES), keys=baseline)
    store(Path("new"), [imprecise(CASES[0], 9, before), *map(passing, CASES[1:])], keys=NEW)
    found, out, _ = command("gate new --baseline old")
    assert (found, "the baseline's version 1" in " ".join(out.split())) == (code, not baseline)


def test_errors_that_grew_block_whatever_their_sigmas(command):
    store(Path("old"), map(passing, CASES))
    store(Path("new"), (passing(x, out=measured(0.5, error=3e-3)) for x in CASES), keys=NEW)
    code, out, _ = command("gate new --baseline old")
    assert (code, "drift" in out) == (1, True)
