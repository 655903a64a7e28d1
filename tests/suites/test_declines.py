"""Spending few cases on what a kernel does not take: predicates, and learning from declines."""

import dataclasses
import itertools
import random
from pathlib import Path

import hypothesis
import project
import pytest
import unruly

import attncheck
from attncheck import Case, CheckFailed, strategies
from attncheck.kernels import tiled
from attncheck.properties.verdict.result import Result
from attncheck.reference.errors import InputError
from attncheck.suites import suite
from attncheck.suites.drawing import stream
from attncheck.suites.fitting import fitted
from attncheck.suites.steering.declines import Declines
from attncheck.suites.units import Shard, units


def causal(q, k, v, *, causal, softcap):
    return tiled.attention(q, k, v, causal=causal, softcap=softcap)


def is_square(case):
    return not (case.causal and case.unequal_lengths)


def drawn(kernel, count, **changes):
    settings = dataclasses.replace(suite.load("smoke"), cases=count, **changes)
    return [x.case for x in units(settings, kernel, [], 0, Shard())]


@pytest.fixture(scope="module")
def cases():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "_HYPOTHESIS_PAGES", 0)
        return drawn(attncheck.kernel(causal, head_dims=range(1, 257)), 900)


def offered(cases, takes):
    declines, found = Declines(attncheck.kernel(causal).choices), []
    for case in (each for each in cases if not declines.leaves_out(each)):
        found.append(case)
        declines.add(Result(kernel="k", case=case, status="pass" if takes(case) else "declined"))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "takes",
    [
        is_square,
        lambda x: x.head_dim <= 128 or not x.grad,
        lambda x: x.max_k % 16 == 0,
        lambda x: is_square(x) and not (x.softcap and x.dtype == "fp16"),
    ],
)
def test_declines_are_learnt_and_still_probed(cases, takes):
    found = offered(cases, takes)
    declined = [each for each in found if not takes(each)]
    assert len(declined) < 0.3 * sum(not takes(each) for each in cases)
    assert any(not takes(each) for each in found[len(found) // 2 :])
    assert len(found) - len(declined) >= 0.98 * sum(map(takes, cases))


@pytest.mark.slow
def test_a_rule_falls_when_a_case_under_it_runs(cases):
    early = {*cases[:150]}
    found = offered(cases, lambda x: is_square(x) or x not in early)
    assert {*cases[300:]} <= {*found}


@pytest.mark.slow
def test_declines_by_chance_leave_out_few_cases(cases):
    assert len(offered(cases, lambda x: random.Random(str(x)).random() > 0.35)) > 0.9 * len(cases)


@pytest.mark.slow
def test_a_run_replaces_likely_declines_and_a_shard_keeps_its_list(command):
    Path("mine.py").write_text(
        "import attncheck, torch\n"
        "@attncheck.kernel(gqa=False, gradients=[])\n"
        "def f(q, k, v, *, causal):\n"
        "    if causal and q.shape[2] != k.shape[2]:\n"
        "        raise attncheck.Unsupported('not square')\n"
        "    operands = (x.float() for x in (q, k, v))\n"
        "    attend = torch.nn.functional.scaled_dot_product_attention\n"
        "    return attend(*operands, is_causal=causal).to(q.dtype)\n"
    )
    Path("s.toml").write_text(project.SUITE.format(cases=300))
    line = "run s.toml --kernel mine.py:f --device cpu --in-process --property values"

    def listed(name):
        return [x for x in unruly.stored(name) if "unit" in x]

    assert "declined: causal is true and unequal_lengths is true" in command(f"{line} --out a")[1]
    assert (len(listed("a")), sum(x["status"] == "declined" for x in listed("a")) < 30) == (
        300,
        True,
    )
    command(f"{line} --shard 1/2 --out b")
    assert [x["unit"] for x in listed("b")] == [*range(0, 300, 2)]
    command(f"{line} --shard 2/2 --out c")
    assert command("gate b c --baseline a")[0] == 0


@pytest.mark.slow
def test_a_predicate_keeps_cases_from_being_drawn_or_run():
    kernel = attncheck.kernel(causal, accepts=[{"softcap": [None, 5]}, is_square])
    found = drawn(kernel, 90)
    assert (len(found), all(map(is_square, found))) == (90, True)
    assert {(x.causal, x.softcap) for x in found} == {*itertools.product((True, False), (None, 5))}
    oblong = Case(seq_q=3, seq_k=5, causal=True)
    assert "predicate in accepts" in attncheck.check_case(kernel, oblong, device="cpu").text
    assert is_square(fitted(kernel, oblong))
    assert attncheck.check(kernel, cases=10, device="cpu", workers=1).counts["declined"] == 0


@hypothesis.given(strategies.cases(claimed_by=attncheck.kernel(causal, accepts=is_square)))
def test_strategies_obey_a_predicate(case):
    assert is_square(case)


@pytest.mark.parametrize(
    ("predicate", "words"),
    [(lambda x: x.rows, "raised AttributeError"), (lambda x: None, "returned None")],
)
def test_a_faulty_predicate_is_a_usage_error(predicate, words):
    kernel = attncheck.kernel(causal, accepts=predicate)
    with pytest.raises(InputError, match=words):
        attncheck.check(kernel, device="cpu")
    with pytest.raises(InputError, match=words):
        attncheck.check_case(kernel, "seq_q=1", device="cpu")


@pytest.mark.slow
def test_a_predicate_that_is_never_true_tests_nothing(monkeypatch):
    monkeypatch.setattr(stream, "_TRIES", 20)
    with pytest.raises(CheckFailed, match="predicate in accepts is false of"):
        attncheck.check(attncheck.kernel(causal, accepts=lambda x: False), device="cpu")


@pytest.mark.slow
def test_what_a_wider_predicate_lets_in_is_tested_against_a_baseline(fresh):
    def write(predicate):
        project.write(keywords="causal")
        source = Path("mine.py").read_text()
        Path("mine.py").write_text(source.replace("kernel(", f"kernel(accepts={predicate}, "))

    write("lambda x: not x.causal")
    assert fresh("run suite.toml --kernel mine.py:attention --out old")[0] == 0
    write("lambda x: True")
    code, out, _ = fresh("run --like old --property values --out new")
    assert (code, "what its predicate refused" in out) == (1, True)

    write("lambda x: not x.causal and x.head_dim == 16")
    assert fresh("run --like old --out narrower")[0] == 0
    code, out, _ = fresh("gate narrower --baseline old")
    assert (code, "weakened declaration" in out, "accepts=predicate" in out) == (1, True, True)
    assert fresh("adiffs record narrower --baseline old --reason 'Dim 32 is gone'")[0] == 0
    assert fresh("gate narrower --baseline old")[0] == 0


@pytest.mark.slow
def test_a_predicate_that_few_cases_meet_still_gets_all_that_were_asked_for(monkeypatch):
    monkeypatch.setattr(stream, "_HYPOTHESIS_PAGES", 0)

    def is_rare(case):
        return case.max_q % 64 == case.max_k % 64 == 0 and case.group == 4 and case.head_dim == 64

    found = drawn(attncheck.kernel(causal, accepts=is_rare), 60)
    assert (len({*found}), all(map(is_rare, found))) == (60, True)
    assert len({each.shape for each in found}) > 5


@pytest.mark.slow
def test_a_suite_may_name_a_property_that_does_not_apply(fresh):
    project.write()
    rest = Path("suite.toml").read_text()
    line = "run suite.toml --kernel mine.py:attention"
    Path("suite.toml").write_text(f'properties = ["padding", "repeat"]\n{rest}')
    code, out, _ = fresh(f"{line} --out r")
    assert (code, "padding applied to no case" in out.splitlines()[-2]) == (0, True)
    code, out, _ = fresh("gate r")
    assert (code, "padding applied to no case" in out.splitlines()[-1]) == (0, True)
    assert fresh("run --resume --cases 14 --out r")[0] == 0
    assert fresh(f"{line} --property padding --property repeat")[0] == 125
    Path("suite.toml").write_text(f'properties = ["padding"]\n{rest}')
    assert fresh(line)[0] == 125


@pytest.mark.slow
def test_the_first_configurations_cover_the_most_pairs(monkeypatch):
    monkeypatch.setattr(stream, "_HYPOTHESIS_PAGES", 0)

    @attncheck.kernel(
        compiles_for=["dtype", "head_dim", "causal", "alibi"],
        compiles_with=["softcap", "bias"],
        cases_per_configuration=30,
    )
    def kernel(q, k, v, *, causal, softcap, bias, alibi_slopes):
        return q

    firsts = drawn(kernel, 180, long_sums=0)[::30]
    assert {x.head_dim for x in firsts[:3]} == {32, 64, 128}
    switches = [(x.causal, x.alibi, bool(x.softcap), x.bias != "none") for x in firsts]
    assert all(switches[0])
    for pair in itertools.combinations(zip(*switches, strict=True), 2):
        assert len({*zip(*pair, strict=True)}) >= 3
