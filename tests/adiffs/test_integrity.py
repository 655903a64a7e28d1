"""The gate finds every run, counts each once, and knows when folders do not belong together."""

import json
import shutil

import pytest
from stored import failing, findings, passing, some_cases, store

from attncheck import Case, InputError
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.adiffs.reports.formats import WRITERS

SOUND = [*map(passing, some_cases(120))]
BROKEN = [*SOUND[1:], failing(Case())]


def kinds(runs, baselines=()):
    return [kind for kind, blocks in findings(runs, baselines) if blocks]


@pytest.mark.parametrize("place", ["runs/a/b/c", "runs/good/inner", "elsewhere/x"])
def test_a_run_is_found_however_deep_and_behind_a_link(place, tmp_path):
    store(tmp_path / "runs/good", SOUND)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "runs/link").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../runs")
    (tmp_path / "runs/up").symlink_to("..")
    store(tmp_path / "beside", BROKEN)
    assert kinds([tmp_path / "runs"]) == []
    store(tmp_path / place, BROKEN)
    assert kinds([tmp_path / "runs"]) == ["new failure"]


def test_a_link_that_leads_nowhere_may_be_a_lost_run(tmp_path):
    store(tmp_path / "good", SOUND)
    (tmp_path / "sm90").symlink_to("unmounted")
    with pytest.raises(InputError, match="sm90 leads nowhere"):
        kinds([tmp_path])


def test_a_run_that_is_given_twice_counts_once(tmp_path):
    run = store(tmp_path / "run", SOUND)
    gate = Gate([run, shutil.copytree(run, tmp_path / "copy"), tmp_path], [], Adiffs())
    assert (gate.passed, int(gate.results[0].tested.sum())) == (True, 120)
    assert "is a copy of" in str(gate)


def test_the_baseline_is_no_candidate(tmp_path):
    base = store(tmp_path / "base", SOUND)
    assert kinds([store(tmp_path / "again", SOUND)], [base]) == []
    assert kinds([base], [base]) == ["no candidate"]
    assert kinds([shutil.copytree(base, tmp_path / "copy")], [base]) == ["no candidate"]


def test_results_belong_to_their_header(tmp_path):
    run, other = store(tmp_path / "run", BROKEN), store(tmp_path / "other", SOUND)
    text = (run / "results.jsonl").read_text()
    first = text.splitlines(keepends=True)[0]
    (run / "results.jsonl").write_text(text.rsplit("\n", 2)[0] + "\n" + first)
    assert kinds([run]) == ["unfinished run"]
    shutil.copy(other / "results.jsonl", run)
    with pytest.raises(InputError, match="line 1 is from another run"):
        kinds([run])


def shards(folder, first=(), second=(), cut=60):
    for number, (results, options) in enumerate(((SOUND[:cut], first), (SOUND[cut:], second)), 1):
        about = {"sources": {"mine": "1", "fast (compiled)": "1"}, "source_digest": "1"}
        options = {"about": about, **dict(options)}
        keys = {"shard": [number, 2], **options.pop("keys", {})}
        store(folder / str(number), results, keys=keys, **options)
    return Gate([folder], [], Adiffs())


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({}, None),
        ({"driver": "600.1"}, None),
        ({"about": {"sources": {"mine": "1", "fast (compiled)": "2"}}}, None),
        ({"torch": "2.12.0"}, "torch from 2.11.0+cu130 to 2.12.0"),
        ({"about": {"sources": {"mine": "2"}}}, "the source of k changed (mine)"),
        ({"about": {"source_digest": "2"}}, "the source of k changed"),
        ({"keys": {"seed": 1}}, "the seed changed"),
        ({"keys": {"properties": ["values"]}}, "the properties changed"),
    ],
)
def test_shards_are_merged_only_if_they_tested_the_same_thing(second, said, tmp_path):
    gate = shards(tmp_path, second=second)
    assert gate.passed == (said is None)
    assert (said or "Nothing blocks") in str(gate)


@pytest.mark.parametrize(("cut", "passes"), [(70, True), (118, False)])
def test_a_shard_whose_time_ran_out_early_blocks(cut, passes, tmp_path):
    gate = shards(tmp_path, second={"summary": {"timed_out": True}}, cut=cut)
    assert (gate.passed, "time ran out" in str(gate)) == (passes, True)


@pytest.mark.parametrize("architecture", ["sm89", "sm90"])
@pytest.mark.parametrize(("digest", "expected"), [("1", []), ("2", ["mixed runs"])])
def test_a_stale_run_beside_a_fresh_one_blocks(architecture, digest, expected, tmp_path):
    store(tmp_path / "a", SOUND, about={"sources": {"mine": "1"}})
    store(tmp_path / "b", SOUND, about={"sources": {"mine": digest}}, architecture=architecture)
    assert kinds([tmp_path]) == expected


def test_another_card_is_said_in_the_verdicts_line(tmp_path):
    base = store(tmp_path / "base", SOUND)
    same = Gate([store(tmp_path / "same", SOUND)], [base], Adiffs())
    other = Gate([store(tmp_path / "other", SOUND, keys={"device_name": "L4"})], [base], Adiffs())
    assert "GPU" not in same.conclusion()
    assert (other.passed, "run on L4, and the baseline on Made-up GPU" in other.conclusion()) == (
        True,
        True,
    )


def places(value, path=()):
    yield path
    for key, each in value.items() if isinstance(value, dict) else ():
        yield from places(each, (*path, key))


@pytest.mark.slow
def test_a_wrong_type_anywhere_in_a_header_is_named_or_harmless(command, tmp_path):
    command("run --kernel sdpa-math --device cpu --cases 3 --in-process --out base")
    command("run --like base --device cpu --in-process --out run")
    file, adiffs = tmp_path / "run/run.json", Adiffs()
    text, refused = file.read_text(), 0
    for *parents, key in filter(None, places(json.loads(text))):
        for wrong in ([["x"]], "x", 1.5, {"x": []}, None):
            header = table = json.loads(text)
            for parent in parents:
                table = table[parent]
            table[key] = wrong
            file.write_text(json.dumps(header))
            try:
                gate = Gate([file], [tmp_path / "base"], adiffs)
                assert WRITERS["json"](gate) + str(gate)
            except InputError as error:
                refused += "run" in str(error)
    assert refused > 300
    file.write_text(json.dumps(json.loads(text) | {"shard": "1/2"}))
    for line in ("gate run", "run --resume --out run", "run --like run", "adiffs record run"):
        code, _, error = command(line)
        assert (code, "run.json is damaged: shard: expected a list" in error) == (2, True)
