"""Each planted fault is caught on its witness, where a sound kernel passes."""

import contextlib
import tomllib
from pathlib import Path

import pytest
from judging import CPU, tiled_like

from attncheck.kernels import registry
from attncheck.kernels.faults import PLANTED
from attncheck.properties.selection import selection_of
from attncheck.reference.family import parse_case
from attncheck.suites.workers import timeouts
from attncheck.suites.workers.runners import InProcess, Worker

WITNESSES = tomllib.loads((Path(__file__).parents[1] / "witnesses.toml").read_text())


def test_every_planted_fault_has_a_witness():
    assert WITNESSES.keys() == PLANTED.keys()


@pytest.mark.parametrize("name", WITNESSES)
def test_a_planted_fault_is_caught(name, monkeypatch):
    witness, kernel = WITNESSES[name], PLANTED[name].kernel
    case, selection = parse_case(witness["case"]), selection_of(witness.get("trial"))
    monkeypatch.setattr(timeouts, "_LEAST_GRACE", 1.0)
    timeout = 0.25 if witness["kind"] == "hang" else 60
    with contextlib.closing(Worker(kernel, CPU, timeouts.TimeoutPolicy(timeout), 1)) as worker:
        result = [worker.check(case, selection) for _ in range(witness.get("calls", 1))][-1]
    assert (result.status, result.kind) == ("fail", witness["kind"]), result.message
    assert result.trial == witness.get("trial")

    sound = tiled_like(kernel) if kernel.op == "attention" else registry.resolve(kernel.op, CPU)
    result = InProcess(sound, CPU).check(result.case, selection)
    assert result.status == "pass", result.message
    assert selection.names <= {*result.trials}
