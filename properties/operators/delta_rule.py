"""The properties of the gated delta rule: carrying the state, and what a token may affect."""

import dataclasses

import torch
from torch import Tensor

from attncheck.properties.checked_case import require
from attncheck.properties.operators.trials import Checked, Trial
from attncheck.properties.verdict.result import Result
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.noise import Noise
from attncheck.reference.operators.delta_rule.case import CONTRACT
from attncheck.reference.operators.delta_rule.inputs import past_the_end
from attncheck.reference.operators.simulation import Problem

_DECODED = 3  # tokens
# Other values of v are so much larger, and neither overflow nor show float32's errors.
_LARGER = {"bf16": 2**11, "fp16": 2**4, "fp32": 1}


def _piece(checked: Checked, start: int, end: int, state: Tensor | None) -> Problem:
    """Return those tokens of each sequence as a problem of their own, from that state."""
    problem, case = checked.problem, checked.problem.case
    lengths = tuple(max(0, min(each, end) - start) for each in case.lengths)
    has_state = state is not None and case.pool == "none"
    part = case.replace(seq=lengths, initial_state=has_state, grad=False)
    require(not checked.kernel.choices.without(["grad"]).refusal(part))
    require(not checked.kernel.choices.predicates or not checked.kernel.choices.refusal(part))
    inputs = {x: y[:, :, start:end] for x, y in problem.inputs.items() if x != "initial_state"}
    return Problem(
        problem.operator, part, inputs | ({} if state is None else {"initial_state": state}), {}
    )


def _in_pieces(checked: Checked, cuts: list[int]) -> Result | None:
    """Each piece starts from the state that the kernel gave, and is judged from there."""
    case, state = checked.problem.case, checked.problem.inputs.get("initial_state")
    require("final_state" in checked.got and not case.padded_slots)
    for start, end in zip([0, *cuts], [*cuts, case.longest], strict=True):
        piece = _piece(checked, start, end, state)
        got = checked.call(piece).run()
        when = f"with only tokens {start} to {end - 1}"
        if failure := checked.right_for(piece, got, when + ", after a carried state" * bool(start)):
            return failure
        state = got["final_state"]
        require(bool(state.isfinite().all()))
    return None


def _carry(checked: Checked) -> Result | None:
    case = checked.problem.case
    require(case.longest > 1)
    edges = [x for x in range(case.chunk_size - 1, case.chunk_size + 2) if x < case.longest]
    anywhere = [checked.random.randrange(1, case.longest)]
    return _in_pieces(checked, [checked.random.choice(edges + anywhere * 3)])


def _decode(checked: Checked) -> Result | None:
    require((longest := checked.problem.case.longest) > 1)
    return _in_pieces(checked, [*range(max(1, longest - _DECODED), longest)])


def _with_others(checked: Checked, is_other: Tensor, names: tuple[str, ...]) -> Problem:
    """Return the problem with other values where the mask says, and a far larger v."""
    problem, case = checked.problem, checked.problem.case
    other = case.replace(seed=case.seed ^ 2, values="normal", beta="usual")
    fresh = problem.operator.inputs(other, Noise(other.seed, problem.device))
    fresh["v"] *= _LARGER[case.dtype]
    changed = {x: fresh[x].where(is_other, problem.inputs[x]) for x in names if x in fresh}
    return dataclasses.replace(problem, inputs=problem.inputs | changed)


def _only_where(expectation: Expectation, is_kept: Tensor) -> Expectation:
    expectation.confirm()
    tensors = {
        name: Expected(each.value, each.sigma.masked_fill(~is_kept, torch.inf))
        for name, each in expectation.tensors.items()
        if each.value.shape[2] == is_kept.shape[2] or is_kept.shape[2] == 1
    }
    return dataclasses.replace(expectation, tensors=tensors)


def _causality(checked: Checked) -> Result | None:
    case, device = checked.problem.case, checked.problem.device
    require(case.longest > 1)
    cut = checked.random.randrange(1, case.longest)
    is_later = (torch.arange(case.longest, device=device) >= cut).view(1, 1, -1, 1)
    changed = _with_others(checked, is_later & ~past_the_end(case, device), CONTRACT.operands)
    got = {"out": checked.call(changed).run(())["out"]}
    when = f"with other values from token {cut} on, which should not affect an earlier one"
    return checked.unchanged(got, when, _only_where(checked.expectation, ~is_later))


def _other_sequences(checked: Checked) -> Result | None:
    case, device = checked.problem.case, checked.problem.device
    require(case.batch > 1)
    real = [n for n, length in enumerate(case.lengths) if length and not case.padded[n]]
    kept = checked.random.choice(real)
    is_kept = (torch.arange(case.batch, device=device) == kept).view(-1, 1, 1, 1)
    changed = _with_others(checked, ~is_kept, (*CONTRACT.operands, "initial_state"))
    when = f"with other values in every sequence but {kept}, which should not affect it"
    got = checked.call(changed).run()
    return checked.unchanged(got, when, _only_where(checked.expectation, is_kept))


TRIALS: dict[str, Trial] = {
    "carry": _carry,
    "decode": _decode,
    "causality": _causality,
    "other-sequences:batch": _other_sequences,
}
