"""A run that did less than it was asked to blocks, and one that is only thin says so."""

import dataclasses

import pytest
from stored import (
    DEFECT,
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
from attncheck.adiffs.gate.verdict import Gate

CASES = some_cases(120)
SOUND = [*map(passing, CASES)]


def declining(tested, total):
    return [*SOUND[:tested], *(not_run(x, "declined") for x in CASES[tested:total])]


@pytest.mark.parametrize(
    ("results", "options", "said"),
    [
        (SOUND[:12], {}, "only 12 cases"),
        (declining(100, 120), {}, "20 of 120 declined"),
        (
            [dataclasses.replace(x, measurements={"out": measured()}) for x in SOUND],
            {},
            "no gradient",
        ),
        (SOUND, {"summary": {"left_out": 480}}, "480 fixed cases left out"),
        (SOUND, {"summary": {"timed_out": True}}, "time ran out"),
        (SOUND, {"about": {"exempt": ["mask"]}}, "exempt from mask"),
        (SOUND, {"about": {"features": ["causal", "softcap"]}}, "no case with softcap"),
        (SOUND, {"keys": {"properties": ["values"]}}, "no property but values"),
    ],
)
def test_a_thin_run_passes_with_a_warning_in_the_verdicts_line(results, options, said, tmp_path):
    assert Gate([store(tmp_path / "full", SOUND)], [], Adiffs()).conclusion() == (
        "PASSED: Nothing blocks on sm89."
    )
    gate = Gate([store(tmp_path / "thin", results, **options)], [], Adiffs())
    assert (gate.passed, said in str(gate).splitlines()[-1]) == (True, True)


def test_a_least_number_of_tested_cases(command, tmp_path):
    store(tmp_path / "few", declining(3, 40))
    code, out, _ = command("gate few")
    assert (code, "only 3 of 40 cases could be tested: it would not" in out) == (1, True)
    assert command("gate few --least-tested 3")[0] == 0
    for name in ("twice/a", "twice/b"):
        store(tmp_path / name, SOUND)
    assert [command(f"gate twice --least-tested {n}")[0] for n in (120, 121, 0)] == [0, 1, 2]
    assert "BLOCKED" in command("report twice --least-tested 121 --format md")[1]


@pytest.mark.slow
def test_a_suite_may_set_the_least_and_the_gate_adds_shards_up(command, tmp_path):
    (tmp_path / "s.toml").write_text("cases = 12\nleast_tested = 10\nmax_elements = 5000")
    line = "run s.toml --kernel tiled --device cpu --in-process"
    assert command(f"{line} --out whole")[0] == command("gate whole")[0] == 0
    code, out, _ = command(f"{line} --cases 6 --out short")
    assert (code, "NOT TESTED: tiled (it needs 10 tested cases" in out) == (125, True)
    assert command("run --like whole --cases 6 --in-process")[0] == 125
    for name, cases, expected in (("a", 12, 0), ("b", 6, 1)):
        for n in (1, 2):
            assert command(f"{line} --cases {cases} --shard {n}/2 --out {name}/{n}")[0] == 0
        assert command(f"gate {name}")[0] == expected


@pytest.mark.slow
def test_the_runs_own_line_says_what_it_left_out(command):
    line = "--kernel tiled --device cpu --in-process"
    for said in (command(f"run release {line} --cases 1 --out r"), command("gate r")):
        (verdict,) = (each for each in said[1].splitlines() if each.startswith("PASSED"))
        assert all(x in verdict for x in ("only 1 case", "599 fixed cases left out", "no gradient"))
    assert command(f"run {line} --cases 40 --shard 1/2 --time 1e-9 --out s")[0] == 125
    assert "time ran out before this shard" in command("gate s")[1]
    assert command("run --resume --in-process --time 600 --out s")[0] == 0
    assert "time ran out with cases left" in command(f"run {line} --cases 40 --time 1e-9")[1]


@pytest.mark.parametrize("results", [[], declining(0, 40)])
def test_an_empty_baseline_blocks(results, tmp_path):
    run, base = store(tmp_path / "run", SOUND), store(tmp_path / "base", results)
    assert findings([run], [base]) == [("empty baseline", True)]


def test_an_experimental_architecture_cannot_carry_a_release(tmp_path):
    folder = adiffs_file(tmp_path / "adiffs", 'tier = "experimental"')
    sound, broken = store(tmp_path / "sound", SOUND), store(tmp_path / "broken", [failing(Case())])
    empty, supported = (
        store(tmp_path / "empty", []),
        store(tmp_path / "sm90", SOUND, architecture="sm90"),
    )
    assert "No supported architecture" in Gate([sound], [], Adiffs(folder), ["sm89"]).conclusion()
    assert findings([broken], folder=folder, required=["sm89"]) == [("new failure", True)]
    assert findings([empty], folder=folder) == [("lost coverage", True)]
    both = {"folder": folder, "required": ["sm89", "sm90"]}
    assert findings([broken, supported], **both) == [("new failure", False)]
    assert findings([empty, supported], **both) == [("lost coverage", True)]


def test_the_verdict_says_what_ships_broken(tmp_path):
    run = store(tmp_path / "run", (failing(x) if x.causal else passing(x) for x in CASES))
    text = str(Gate([run], [], Adiffs(adiffs_file(tmp_path / "adiffs", DEFECT))))
    assert f"wrong result in {sum(x.causal for x in CASES)} cases (bad-dq)" in text.splitlines()[-1]
    assert "nobody trains with it" in text
