"""The files, and what their entries cover."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from stored import DEFECT, GAP, adiffs_file, failing, measured

from attncheck import Case, InputError
from attncheck.adiffs.folders import Adiffs, architecture_name, parse
from attncheck.adiffs.predicate import Predicate, facts_of
from attncheck.adiffs.recording.editing import Draft
from attncheck.adiffs.ruling import rule
from attncheck.adiffs.versions import Versions
from attncheck.kernels.naming import Identity

CAUSAL, FP16 = Case(causal=True), Case(dtype="fp16")
HUGE_GAP = GAP.replace("worst = 10, rms = 2", "absolute = 271")
NAN = measured(math.inf, got=math.nan)


@pytest.mark.parametrize(
    ("text", "failure", "outcome"),
    [
        (GAP, failing(CAUSAL, "imprecise"), "known"),
        (GAP, failing(CAUSAL, "imprecise", dq=measured(12)), "known"),
        (GAP, failing(CAUSAL, "imprecise", dq=measured(13)), "grown"),
        (GAP.replace(", rms = 2", ""), failing(CAUSAL, "imprecise"), "grown"),
        (GAP, failing(FP16, "imprecise"), "new"),
        (GAP, failing(CAUSAL, "imprecise", dq=measured(9), out=measured(6)), "new"),
        (GAP, failing(CAUSAL, "nan", dq=NAN), "new"),
        (GAP.replace("10, rms = 2", "1e9, rms = 1e9"), failing(CAUSAL, "wrong"), "grown"),
        (
            GAP.replace("worst = 10, rms = 2", "absolute = 0.03"),
            failing(CAUSAL, "imprecise"),
            "known",
        ),
        (
            GAP.replace("worst = 10, rms = 2", "absolute = 0.02"),
            failing(CAUSAL, "imprecise"),
            "grown",
        ),
        (HUGE_GAP, failing(CAUSAL, "imprecise", dq=measured(100)), "known"),
        (HUGE_GAP, failing(CAUSAL, "imprecise", dq=measured(1000)), "grown"),
        (HUGE_GAP, failing(CAUSAL, "imprecise", dq=replace(measured(100), mean=19)), "grown"),
        (
            HUGE_GAP + DEFECT.replace("dq", "dv"),
            failing(CAUSAL, dq=measured(1000), dv=measured(99)),
            "grown",
        ),
        (DEFECT, failing(CAUSAL, dq=measured(1e6)), "known"),
        (DEFECT, failing(CAUSAL, "imprecise"), "known"),
        (DEFECT, failing(Case()), "new"),
        (DEFECT, failing(CAUSAL, "nan", dq=NAN), "new"),
        (DEFECT, failing(CAUSAL, "error"), "new"),
        (DEFECT, failing(CAUSAL, dq=measured(99), out=measured(99)), "new"),
        (DEFECT.replace("accepted = true", ""), failing(CAUSAL), "unaccepted"),
        (
            DEFECT + GAP.replace("error.dq", "error.out"),
            failing(CAUSAL, dq=measured(99), out=measured(9)),
            "known",
        ),
        (
            DEFECT.replace("wrong", "error") + 'message = "No Launch"',
            failing(CAUSAL, "error", "x: no launch"),
            "known",
        ),
        (
            DEFECT.replace("wrong", "error") + 'message = "No Launch"',
            failing(CAUSAL, "error", "other"),
            "new",
        ),
    ],
)
def test_an_entry_covers_what_it_says_and_no_more(text, failure, outcome):
    assert rule(failure, parse(text, "sm89").entries).outcome == outcome


@pytest.mark.parametrize(
    ("when", "inside", "outside"),
    [
        ({"dtype": ["torch.bfloat16", "FP32"]}, "dtype=bf16", "dtype=fp16"),
        ({"seq_k": {"min": 65}}, "seq_q=1 seq_k=3,65 varlen=packed", "seq_k=64"),
        ({"scale": {"max": 0}}, "scale=0", "scale=none"),
        ({"head_dim": {"modulo": 16, "remainder": 8}}, "head_dim=56", "head_dim=64"),
        ({"seq_q": {"min": 9, "not": {"modulo": 64}}}, "seq_q=65", "seq_q=128"),
        ({"window_left": {"not": "none"}}, "window_left=0", "seed=0"),
        ({"group": {"min": 4}, "gqa": True}, "heads_q=8 heads_kv=2", "heads_q=8 heads_kv=4"),
    ],
)
def test_predicates(when, inside, outside):
    predicate = Predicate.read(when)
    assert predicate.holds(facts_of(Case.parse(inside), False))
    assert not predicate.holds(facts_of(Case.parse(outside), False))
    assert Predicate.read(predicate.written()) == predicate


@pytest.mark.parametrize(
    ("wanted", "inside", "outside"),
    [
        ("2.1", "2.1.3+cu130", "2.11.0"),
        ("0.11b", "0.11B", "0.12b"),
        (">=2.9,<2.12", "2.11.0a0+git12ab", "2.12.0.dev20260101"),
        (["6.2", "6.4"], "6.4.43482-0f2d60242", "6.3.1"),
    ],
)
def test_versions(wanted, inside, outside):
    versions = Versions.read({"torch": wanted})
    assert versions.hold({"torch": inside})
    assert not versions.hold({"torch": outside})
    assert not versions.hold({})


def test_a_kernel_is_named_whatever_folder_it_is_in():
    (entry,) = parse(GAP.replace('"k"', '["mine.py:f", "SDPA-*"]'), "sm89").entries
    assert all(entry.names(Identity(x)) for x in ["mine.py:f", "/ci/7/mine.py:f", "sdpa-flash"])
    assert not any(entry.names(Identity(x)) for x in ["mine.py:g", "yours.py:f", "tiled"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('bf16"\ne', 'torch.BFloat16"\ne').encode(),
        lambda text: text.replace("[[entry]]", "[[Entry]]", 1).replace("kind", "KIND").encode(),
        lambda text: text.replace('"gap"', '"Gap"').replace("error.dq", "Error.dQ").encode(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(saved, tmp_path):
    (tmp_path / "SM_89.TOML").write_bytes(saved(GAP + DEFECT))
    assert Adiffs(tmp_path).of("sm89").entries == parse(GAP + DEFECT, "sm89").entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GAP.replace("reason", "reson"),
            r"entry 1 \(loose-dq\): unknown key 'reson'; did you mean reason",
        ),
        (GAP.replace("when.dtype", "when.dtpye"), "did you mean dtype"),
        (GAP.replace("when.dtype", "dtype"), "write it as when.dtype"),
        (GAP.replace("error.dq", "error.dqq"), "did you mean dq"),
        (GAP.replace("worst", "wurst"), "did you mean worst"),
        (GAP.replace("10", "inf"), "a number of 0 or more"),
        (GAP.replace("error.dq", "#"), "measured error"),
        (GAP.replace("reason", "#"), "needs a reason"),
        (GAP + 'symptoms = ["nan"]', "is for defects"),
        (GAP + "versions.torch = 2.10", "in quotes"),
        (GAP + 'versions.torch = ">=>2"', "expected a range"),
        (GAP + 'link = "javascript:alert(1)"', "http or https"),
        (GAP + "when.seq_q = { min = 9, max = 2 }", "no case can match"),
        (GAP + "when.mask = { min = 1 }", "only numbers have ranges"),
        (GAP + GAP, "an earlier entry has that name"),
        (DEFECT.replace("tensors", "#"), "needs its tensors"),
        ("version = 2", "version 2 is not known"),
        ('teir = "supported"', "did you mean tier"),
        ('tier = "beta"', "choose from supported, experimental"),
        ("[[entry]\n", "line 1"),
        ("", "empty"),
        pytest.param("#" * 2**23, "at most 4 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, message, tmp_path):
    with pytest.raises(InputError, match=f"sm89.toml.*{message}"):
        Adiffs(adiffs_file(tmp_path, text))


def test_architectures(tmp_path):
    given = ["gfx90a:sramecc+:xnack-", "SM_90a", "cpu_avx2"]
    assert [*map(architecture_name, given)] == ["gfx90a", "sm90", "cpu-avx2"]
    assert Adiffs(tmp_path).of("gfx9999").entries == ()
    with pytest.raises(InputError, match="names no architecture"):
        Adiffs(adiffs_file(tmp_path, GAP, "h100.toml"))


def test_a_users_file_lies_over_the_shipped_one(tmp_path):
    shipped = Adiffs(tmp_path).of("gfx1100")
    assert shipped.is_experimental({"aotriton": "0.11b"})
    assert not shipped.is_experimental({"aotriton": "0.12b"})
    text = GAP + DEFECT.replace("bad-dq", shipped.entries[0].name)
    layered = Adiffs(adiffs_file(tmp_path, text, "gfx1100.toml")).of("gfx1100")
    assert layered.entries[2:] == shipped.entries[1:]
    assert layered.is_experimental({"aotriton": "0.11b"})
    text = f'tier = "supported"\nuse_shipped = false{GAP}'
    alone = Adiffs(adiffs_file(tmp_path, text, "gfx1100.toml")).of("gfx1100")
    assert (len(alone.entries), alone.is_experimental({"aotriton": "0.11b"})) == (1, False)


def test_shipped_entries_are_scoped_and_say_whose_figures_they_are(tmp_path):
    shipped = Adiffs(tmp_path).shipped
    assert {"sm90", "cpu-avx2", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"} <= {*shipped}
    for name, known in shipped.items():
        for entry in known.entries:
            assert entry.versions.wanted
            assert ("not measured here" in entry.source) == name.startswith("gfx")
            for case in map(Case.parse, entry.examples):
                assert any(entry.when.holds(facts_of(case, empty)) for empty in (False, True))


def test_the_reproducers_that_shipped_entries_name_exist(tmp_path):
    sources = [x.source for known in Adiffs(tmp_path).shipped.values() for x in known.entries]
    named = re.findall(r"See (\w+) in (\S+\.py)", " ".join(sources))
    assert len(named) > 60
    for function, script in named:
        assert f"\ndef {function}(" in (Path(__file__).parents[2] / script).read_text()


def test_extra_queries_compares_the_longest_sequences():
    when = Predicate.read({"extra_queries": {"min": 2}})
    lengths = ("seq_q=4 seq_k=2", "seq_q=3 seq_k=2", "seq_q=2 seq_k=9", "seq_q=9,1 seq_k=1,9")
    cases = (Case.parse(f"{each} varlen=packed") for each in lengths)
    assert [when.holds(facts_of(case, False)) for case in cases] == [True, False, False, False]


ACCEPTED = """
[[accepted]]
kernel = "k"
declares = ["Arithmetic.scores = 'input'"]
drift.out = { mean = 1.1, largest = 2 }
reason = "It is faster"
"""


def test_an_acceptance_reads_between_entries_and_however_it_is_spelled():
    known = parse(GAP + ACCEPTED + DEFECT, "sm89")
    assert (len(known.entries), known.accepted[0].drift) == (2, {"out": (1.1, 2)})
    assert known.accepted[0].has("arithmetic.scores=input")
    assert not known.accepted[0].has("arithmetic.scores=bf16")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reason", "#", "it needs a reason"),
        ("declares", "declare", "did you mean declares"),
        ("drift.out", "drift.o", "unknown tensor"),
        ("mean = 1.1, ", "", "give both factors"),
        ("1.1", "-1", "expected a factor above 0"),
    ],
)
def test_a_bad_acceptance_is_named_with_its_cause(old, new, message):
    with pytest.raises(InputError, match=f"accepted 1: .*{message}"):
        parse(ACCEPTED.replace(old, new), "sm89")


def test_an_entry_is_edited_on_either_side_of_an_acceptance(tmp_path):
    folder = adiffs_file(tmp_path, GAP + ACCEPTED + DEFECT)
    draft = Draft(Adiffs(folder), "sm89")
    for entry in draft.known.entries:
        draft.put(replace(entry, reason="Reworded"))
    assert [x.reason for x in (*draft.known.entries, *draft.known.accepted)] == [
        *["Reworded"] * 2,
        "It is faster",
    ]
