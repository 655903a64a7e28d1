"""`adiffs record` and `adiffs check`."""

import math
import random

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

from attncheck import Case
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.predicate import facts_of
from attncheck.adiffs.recording.condense import MOST_PREDICATES, condense

CASES = some_cases(600)


def condensed(fails):
    bad, good = ([facts_of(x, False) for x in CASES if fails(x) == side] for side in (True, False))
    predicates = [predicate for predicate, _ in condense(bad, good)]
    assert all(any(each.holds(facts) for each in predicates) for facts in bad)
    return predicates, sum(any(each.holds(facts) for each in predicates) for facts in good)


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda x: True, {"any case"}),
        (lambda x: x.causal and x.dtype == "fp16", {"dtype is fp16, causal is true"}),
        (lambda x: x.head_dim % 16 == 8, {"head_dim is 8 modulo 16"}),
        (lambda x: x.window_left is not None and x.gqa, None),
        (lambda x: x.max_k > 128 and x.dropout_p > 0, None),
        (
            lambda x: (x.causal and x.head_dim == 64) or (x.dropout_p == 0.5 and x.dtype == "fp16"),
            {"head_dim is 64, causal is true", "dtype is fp16, dropout_p is 0.5 or more"},
        ),
    ],
)
def test_condensing_finds_the_rule(fails, expected):
    predicates, let_in = condensed(fails)
    assert let_in == 0
    assert {*map(str, predicates)} == expected or (expected is None and len(predicates) == 1)
    for case in some_cases(300, seed=1):
        if case.max_k not in range(126, 131):
            assert any(each.holds(facts_of(case, False)) for each in predicates) == fails(case)


def test_chance_failures_do_not_become_a_list_of_cases():
    predicates, _ = condensed(lambda x: x.causal and random.Random(x.seed).random() < 0.4)
    (predicate,) = predicates
    assert "causal is true" in str(predicate)
    assert len(predicate.conditions) <= 2
    predicates, let_in = condensed(lambda x: x.seed == 7)
    assert len(predicates) <= MOST_PREDICATES
    assert let_in == 0


def mixed(case, worst=10):
    if case.head_dim == 56:
        return failing(case, "nan", out=measured(math.inf, got=math.nan))
    if case.dtype == "bf16" and case.causal:
        return failing(case, "imprecise", dq=measured(worst))
    return not_run(case, "oom") if case.seed % 50 == 0 else passing(case)


def test_a_defect_is_recorded_only_when_asked_and_with_a_reason(command, tmp_path):
    run, folder = store(tmp_path / "run", map(mixed, CASES)), tmp_path / "adiffs"
    assert command("adiffs record run --dry-run")[0] == 1
    assert not folder.exists()
    code, out, _ = command("adiffs record run")
    assert (code, "NOT RECORDED defect" in out) == (1, True)
    (gap,) = Adiffs(folder).of("sm89").entries
    assert (gap.kind, gap.tensors, gap.error["dq"]["worst"]) == ("gap", ("dq",), 10)
    assert gap.reason == "No reason was given. The errors match 16-bit scores."
    assert "Made-up GPU" in gap.source
    assert findings([run], folder=folder) == [("new failure", True)]

    assert command("adiffs record run --accept-defects")[0] == 2
    line = "adiffs record run --accept-defects --pin torch --link https://example.com/1"
    assert command(line + """ --reason 'a "b" \\ é\n\x1b'""")[0] == 0
    _, defect = Adiffs(folder).of("sm89").entries
    assert (defect.reason, str(defect.versions)) == ('a "b" \\ é\n\x1b', "torch 2.11.0")
    assert (str(defect.when), defect.symptoms) == ("head_dim is 56", ("nan",))
    assert findings([run], folder=folder) == []
    assert "nothing to record" in command("adiffs record run")[1]
    assert "0 remarks" in command("adiffs check run --strict")[1]


def test_a_faint_wrong_answer_is_not_recorded_as_a_gap(command, tmp_path):
    def result(case):
        kind = "imprecise" if case.seed % 5 == 0 else "wrong"
        return failing(case, kind) if case.causal else passing(case)

    store(tmp_path / "run", map(result, CASES))
    assert command("adiffs record run")[0] == 1
    assert not (tmp_path / "adiffs").exists()


def test_edits_keep_comments_order_and_line_ends(command, tmp_path):
    text = f"\ufeff# Ours\nTier = 'supported'  # for now\n{GAP}# between\n{DEFECT}# the end\n"
    text = text.replace("[[entry]]", "[[Entry]]").replace("rms = 2 }", "RMS = 2 }  # by eye")
    text = text.replace("accepted = true", "accepted = false").replace('["dq"]', '["dk"]')
    file = adiffs_file(tmp_path / "adiffs", text.replace("\n", "\r\n")) / "sm89.toml"
    file.chmod(0o640)
    extra = failing(Case(causal=True), dk=measured(99))
    run = store(tmp_path / "run", [*(mixed(case, 30) for case in CASES), extra])
    before = file.read_bytes()
    assert command("adiffs record run")[0] == 1
    assert file.read_bytes() == before
    assert command("adiffs record run --accept-defects --reason 'for 1.2'")[0] == 0

    after = file.read_bytes().decode()
    assert after.count("\n") == after.count("\r\n")
    marks = [
        "\ufeff# Ours",
        "# for now",
        "loose-dq",
        "# by eye",
        "# between",
        "bad-dq",
        "# the end",
    ]
    assert sorted(marks, key=after.index) == marks
    gap, defect, _ = Adiffs(file.parent).of("sm89").entries
    assert (gap.error["dq"]["worst"], gap.reason) == (30, "dQ is summed in bf16. Raised: for 1.2")
    assert defect.accepted
    assert file.stat().st_mode & 0o777 == 0o640
    assert findings([run], folder=file.parent) == []


def test_a_failed_write_leaves_the_file_as_it_was(command, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    folder = adiffs_file(tmp_path / "adiffs", DEFECT)
    store(tmp_path / "run", map(mixed, CASES))
    monkeypatch.setattr("os.fsync", full)
    code, _, error = command("adiffs record run --accept-defects --reason r")
    assert (code, "No space left" in error) == (2, True)
    assert [each.read_text() for each in folder.iterdir()] == [DEFECT]


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        (GAP, None),
        (GAP + DEFECT.replace("causal = true", "dtype = 'fp16'"), "FIXED bad-dq"),
        (GAP + DEFECT.replace("causal = true", "alibi = true"), "UNMATCHED bad-dq"),
        (GAP + DEFECT.replace('"k"', '"old"'), "no run has the kernel old"),
        (GAP + DEFECT + "versions.torch = '2.9'", "no run has torch 2.9"),
        (GAP.replace("10", "50"), "LOOSE loose-dq (sm89): dq's worst is 50, and the runs reach 10"),
        (GAP + "error.out.worst = 9", "out never fails"),
        (GAP + GAP.replace("loose-dq", "again") + "when.causal = true", "OVERLAPPING loose-dq"),
    ],
)
def test_check(text, remark, command, tmp_path):
    store(tmp_path / "run", (mixed(case) for case in CASES if case.head_dim != 56))
    adiffs_file(tmp_path / "adiffs", text)
    code, out, _ = command("adiffs check run --strict")
    assert (code, (remark or "0 remarks") in out) == (int(bool(remark)), True)
    assert command("adiffs check")[0] == 0


def test_an_entry_leaves_the_release_notes_only_when_its_example_passes(command, tmp_path):
    store(tmp_path / "run", map(passing, CASES))
    seen = next(case for case in CASES if case.causal)
    for example, stays in ((seen.replace(seed=9999), True), (seen, False)):
        adiffs_file(tmp_path / "adiffs", f"{DEFECT}examples = '{example}'")
        assert ("seems stale" in command("gate run --notes notes.md")[1]) == stays
        assert ("nobody trains" in (tmp_path / "notes.md").read_text()) == stays
