"""The recurrence against numbers worked by hand, and the chunked form against the recurrence."""

import dataclasses
import math

import pytest
import torch

from attncheck import Arithmetic
from attncheck.reference.operators.delta_rule.case import DeltaCase
from attncheck.reference.operators.delta_rule.operator import DeltaRule
from attncheck.reference.operators.delta_rule.recurrence import recurrence
from attncheck.reference.operators.rounder import Rounder
from attncheck.reference.operators.simulation import Problem, expect

CPU = torch.device("cpu")


def expectation(fields, device=CPU, **arithmetic):
    problem = Problem.of(DeltaRule(), DeltaCase.parse(fields), device)
    return expect(problem, Arithmetic(**arithmetic))


def test_two_tokens_by_hand():
    def rows(*values):
        return torch.tensor(values, dtype=torch.float64)

    q, k, v = rows([1, 0], [0, 2]), rows([1, 0], [0.6, 0.8]), rows([4], [3])
    g, beta = rows([math.log(0.5)], [math.log(0.25)]), rows([0.5], [2])
    out, state = recurrence(q, k, v, g, beta, rows([2], [8]))
    # The state halves to (1, 4), and gains 0.5 * (4 - 1) along the first key: (2.5, 4).
    # It falls to (0.625, 1), which recalls 1.175, and gains 2 * (3 - 1.175) along the second.
    assert state[:, 0].tolist() == pytest.approx([0.625 + 0.6 * 3.65, 1 + 0.8 * 3.65])
    assert out[:, 0].tolist() == pytest.approx([2.5, 2 * 3.92])


@pytest.mark.parametrize(
    "fields",
    [
        "seq=1",
        "seq=49 chunk=16 initial_state=true final_grad=true heads_k=2 heads_v=4 value_dim=5",
        "seq=130 gate=channel decay=resets beta=mixed initial_state=true final_grad=true",
        "seq=33,0,16 chunk=16 varlen=packed normalise=true decay=total initial_state=true",
        "seq=70 values=one_key beta=two decay=none scale=-0.5",
        "seq=40 chunk=8 gate=channel decay=strong values=repeated beta=one",
    ],
)
def test_the_chunked_form_is_the_recurrence(fields, device):
    found = expectation(f"dtype=fp32 head_dim=8 {fields}", device)
    chunked = dict(found.tensors)
    assert found.refine()
    assert {"out", "final_state", "dq", "dk", "dv", "dg", "dbeta"} <= chunked.keys()
    for name, each in found.tensors.items():
        torch.testing.assert_close(chunked[name].value, each.value, rtol=1e-9, atol=1e-10)


def test_the_budget_is_seeded_and_follows_the_arithmetic():
    def sigma(fields="", **arithmetic):
        return (
            expectation(f"seq=70 head_dim=16 {fields}", **arithmetic).tensors["final_state"].sigma
        )

    assert torch.equal(sigma(), sigma())
    assert 6 < (sigma() / sigma("dtype=fp16")).median() < 10
    assert (sigma() / sigma(weights="fp32")).median() > 200
    assert (sigma("dtype=fp32", matmul="tf32") / sigma("dtype=fp32")).median() > 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sample_errs_as_much_as_the_format_and_equal_numbers_err_alike(dtype):
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    x = torch.randn(4000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    errors = Rounder(Arithmetic(), name, range(12)).operand(x.repeat(12, 2)) - x.repeat(2)
    assert torch.equal(errors[:, :4000], errors[:, 4000:])
    assert (errors[:, :4000] / x).std() / (x.to(dtype) / x - 1).std() == pytest.approx(1, abs=0.1)


def test_opposite_gradients_in_a_group_may_be_a_whole_step_off():
    case = DeltaCase.parse("dtype=fp16 heads_k=1 heads_v=2 seq=8 head_dim=32 decay=total beta=one")
    problem = Problem.of(DeltaRule(), case, CPU)
    v, dout = problem.inputs["v"][:, :1], problem.upstream["out"][:, :1]
    opposite = dataclasses.replace(
        problem,
        inputs=problem.inputs | {"v": torch.cat([v, -v], 1)},
        upstream={"out": torch.cat([dout, dout], 1)},
    )
    alone = dataclasses.replace(opposite, upstream={"out": torch.cat([dout, 0 * dout], 1)})
    term = expect(alone, Arithmetic()).tensors["dk"].value
    both = expect(opposite, Arithmetic()).tensors["dk"]
    assert both.value.abs().max() < 1e-12
    assert (5 * both.sigma > term.abs() * 2**-10).float().mean() > 0.99
