"""A made-up second family goes through the search, shrinking, adiffs, the gate and the reports."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import pytest
import torch

import attncheck
from attncheck import InputError
from attncheck.kernels import tiled
from attncheck.properties.family import CHECKS, Checks
from attncheck.properties.verdict.measure import measure_all
from attncheck.properties.verdict.result import Result
from attncheck.reference import fields
from attncheck.reference.base_case import BaseCase, Schema, Switch, features_of
from attncheck.reference.choices import Choices
from attncheck.reference.expected import Expected
from attncheck.reference.family import FAMILIES, Family, parse_case, stored_case
from attncheck.reference.noise import Noise
from attncheck.reference.tensors import TensorSpec


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SumCase(BaseCase):
    """A running sum along `length` rows."""

    dtype: Annotated[str, fields.read_dtype] = "fp32"
    length: Annotated[int, fields.integer(1, 99)] = 8
    backwards: Annotated[bool, fields.flag, Switch()] = False
    doubled: Annotated[bool, fields.flag, Switch()] = False
    values: Annotated[str, fields.choice("normal")] = "normal"
    seed: Annotated[int, fields.integer(0, 999)] = 0

    @property
    def size(self):
        return self.length


SumCase.schema = Schema(SumCase, "running_sum", frozenset({"dtype", "length", "seed"}))


def sound(x, backwards, doubled):
    return (x.flip(0).cumsum(0).flip(0) if backwards else x.cumsum(0)) * (1 + doubled)


def broken(x, backwards, doubled):
    return sound(x, backwards and len(x) < 5, doubled)


def check_case(setup, case, selection):
    x = Noise(case.seed, setup.device).normal("x", (case.length, 16)).float()
    value, mass = (sound(each.double(), case.backwards, case.doubled) for each in (x, x.abs()))
    got = setup.kernel(x, case.backwards, case.doubled)
    found = measure_all({"out": (got, Expected(value, mass * torch.finfo().eps))}, case)
    verdict = {"status": "pass"}
    if not found["out"].passed:
        verdict = {"status": "fail", "kind": "wrong", "tensor": "out"}
    return Result(kernel=setup.kernel.name, case=case, measurements=found, **verdict)


def draw(pick):
    switches = {name: pick.wants(name, 50) for name in ("backwards", "doubled")}
    return SumCase(length=1 + pick.below(99), seed=pick.below(100), **switches)


def removals(case):
    return {name: {name: False} for name in sorted(features_of(case))}


def simpler(kernel, case):
    yield from removals(case).values()
    yield from ({"length": each} for each in range(1, case.length))
    yield {"seed": 0}


@pytest.fixture
def check(monkeypatch, command):
    results = {"out": TensorSpec(("row", "dim"))}
    family = Family(SumCase, results, ("normal",), lambda case, name, rows, columns: columns)
    monkeypatch.setitem(FAMILIES, "running_sum", family)
    checks = Checks(check_case, draw, [simpler], removals, lambda case, generator: [])
    monkeypatch.setitem(CHECKS, "running_sum", checks)
    Path("suite.toml").write_text("cases = 30")

    def run(function, out):
        choices = Choices(schema=SumCase.schema)
        kernel = dataclasses.replace(tiled.attention, function=function, name="k", choices=choices)
        return attncheck.check(kernel, "suite.toml", device="cpu", out=out)

    return run


def test_its_cases_say_which_family_they_are_of(check):
    case = SumCase(length=3, backwards=True)
    assert str(case) == "op=running_sum dtype=fp32 length=3 backwards=true seed=0"
    assert stored_case(str(case)) == parse_case("Backwards=yes, OP = running-sum length=3") == case
    assert parse_case("op=attention seq_q=3") == parse_case("seq_q=3") == attncheck.Case(seq_q=3)
    with pytest.raises(InputError, match="unknown op 'runing_sum'; did you mean running_sum"):
        stored_case("op=runing_sum length=3")
    with pytest.raises(InputError, match="unknown op 'running_sum'"):
        attncheck.Case.parse("op=running_sum seed=3")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*watched for its paths")
def test_a_fault_is_shrunk_explained_gated_and_recorded(check, command):
    assert "tested with backwards, doubled" in check(sound, "old").text
    assert command("gate old")[0] == 0
    with pytest.raises(attncheck.CheckFailed, match="It needs backwards") as caught:
        check(broken, "new")
    assert caught.value.report.failures == [SumCase(length=5, backwards=True)]

    code, out, _ = command("gate new --baseline old")
    assert (code, "op=running_sum dtype=fp32 length=5 backwards=true" in out) == (1, True)
    assert json.loads(command("report new --baseline old --format json")[1])["passed"] is False
    assert command("report new --baseline old")[0] == 0
    assert command("adiffs record new --accept-defects --reason 'It is known'")[0] == 0
    assert command("gate new")[0] == 0
