"""An entry that is older than a regression does not excuse it."""

import dataclasses
from pathlib import Path

import pytest
from stored import DEFECT, GAP, adiffs_file, failing, measured, passing, some_cases, store

from attncheck.adiffs.folders import parse

CASES = some_cases(120)
BROAD = DEFECT.replace('"k"', '"*"').replace("when", "#")


def was_bad(case):
    return case.head_dim == 56


def is_bad(case):
    return was_bad(case) or case.causal


def run(name, fails, knew=None, failure=failing):
    """`knew` is the text of the adiffs file that the run had. None is a run of an old release."""
    entries = {x.name: x.extent for x in parse(knew, "sm89").entries} if knew else {}
    status = {"status": "known"} if knew else {}
    results = (dataclasses.replace(failure(x), **status) if fails(x) else passing(x) for x in CASES)
    return store(Path(name), results, about={} if knew is None else {"entries": entries})


@pytest.mark.parametrize("knew", [BROAD, ""], ids=["known to it", "made for its failures"])
def test_an_old_entry_absorbs_no_regression_until_it_has_its_own(knew, command):
    adiffs_file(Path("adiffs"), BROAD.replace("nobody", "Reworded: nobody"))
    run("old", was_bad, knew), run("same", was_bad, BROAD), run("new", is_bad, BROAD)
    assert command("gate same --baseline old")[0] == 0
    code, out, _ = command("gate new --baseline old")
    regressed = sum(is_bad(x) and not was_bad(x) for x in CASES)
    assert (code, f"{regressed} cases that passed in the baseline failed under bad-dq" in out) == (
        1,
        True,
    )
    assert command("adiffs record new --baseline old")[0] == 1
    code, out, _ = command("adiffs record new --baseline old --accept-defects --reason 'New'")
    assert (code, "When causal is true" in out) == (0, True)
    assert command("gate new --baseline old")[0] == 0
    run("worse", lambda case: is_bad(case) or case.dropout_p, BROAD)
    assert "BLOCKS regression" in command("gate worse --baseline old")[1]


def test_an_entry_that_was_written_or_widened_since_is_made_for_it(command):
    narrow = BROAD + "when.head_dim = 56"
    run("old", was_bad, narrow), run("new", is_bad, narrow)
    for text in (BROAD, narrow + DEFECT.replace("bad-dq", "second")):
        adiffs_file(Path("adiffs"), text)
        assert command("gate new --baseline old")[0] == 0


@pytest.mark.parametrize(
    "edited",
    [
        BROAD.replace('["dq"]', '["dq", "lse"]'),
        BROAD + "when.batch = { min = 1 }",
        BROAD.replace("bad-dq", "renamed"),
        BROAD.replace('["wrong"]', '["wrong", "nondeterministic"]'),
    ],
)
def test_an_edit_that_is_not_for_a_regression_does_not_excuse_it(edited, command):
    run("old", was_bad, BROAD), run("new", is_bad, BROAD)
    adiffs_file(Path("adiffs"), edited)
    assert "BLOCKS regression" in command("gate new --baseline old")[1]


def test_a_regression_as_broad_as_the_old_entry_can_be_recorded_and_gets_the_credit(command):
    adiffs_file(Path("adiffs"), BROAD)
    (
        run("old", was_bad, BROAD),
        run("new", lambda case: case.seed % 5, BROAD),
        run("part", is_bad, BROAD),
    )
    assert command("adiffs record part --baseline old --accept-defects --reason Causal")[0] == 0
    out = command("gate part --baseline old --notes notes.md")[1]
    assert ("FIXED" in out, "Not seen" in Path("notes.md").read_text()) == (False, False)
    assert command("adiffs record new --baseline old --accept-defects --reason All")[0] == 0
    assert command("gate new --baseline old")[0] == 0


def test_with_a_baseline_that_recorded_no_entries_it_warns(command):
    adiffs_file(Path("adiffs"), BROAD)
    run("old", was_bad), run("new", is_bad)
    code, out, _ = command("gate new --baseline old")
    assert (code, "passed in the baseline failed under bad-dq" in out.splitlines()[-1]) == (0, True)


@pytest.mark.parametrize(
    ("text", "failure", "code"),
    [
        (BROAD + "flaky = true", failing, 0),
        (BROAD, lambda case: dataclasses.replace(failing(case), trial="stale:scale"), 0),
        (
            GAP.replace("when", "#"),
            lambda x: failing(x, "imprecise", dq=measured(5.5, error=2e-4)),
            0,
        ),
        (GAP.replace("when", "#"), lambda x: failing(x, "imprecise", dq=measured(9)), 1),
    ],
    ids=["flaky", "a trial that the baseline did not make", "only the budget changed", "grew"],
)
def test_what_is_no_regression(text, failure, code, command):
    adiffs_file(Path("adiffs"), text)
    run("old", lambda _: False, text), run("new", CASES[:3].__contains__, text, failure)
    assert command("gate new --baseline old")[0] == code
