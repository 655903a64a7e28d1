"""RoPE: the kernel turns Q at its diagonal, and each new key at its own position."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.reference import fields, rotation
from attncheck.reference.base_case import Changes
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Keywords, Limits, Slip, Tensors
from attncheck.reference.features.serving import Serving, with_keys_enough
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem, diagonals
from attncheck.reference.tensors import ROW_STATISTICS

_BASES = (10_000.0, 500_000.0, 1_000_000.0)
_TABLES = ("rotary_cos", "rotary_sin")


class Rotary(Serving):
    field, percent, screened, shortcut = "rotary", 4, False, "rotation"
    favoured = when_on = fields.PAIRINGS[1:]
    toggled = ("interleaved", "half", "none")

    def keywords(self) -> Keywords:
        return {
            "rotary_cos": [("rotary_sin",)],
            "rotary_sin": [("rotary_cos",)],
            "rotary_interleaved": [("rotary_cos",)],
        }

    def claimed(self, named: frozenset[str]) -> Limits:
        pairings = fields.PAIRINGS if "rotary_interleaved" in named else ("none", "half")
        return {"rotary": pairings, "rotary_dtype": "fp32"} if "rotary_cos" in named else {}

    def is_wanted(self, pick: Picker, case: Case, percent: int) -> bool:
        is_usual = case.append or not pick.may_be_on("append")
        return super().is_wanted(pick, case, 55 if percent and is_usual else percent)

    def drawn(self, pick: Picker, case: Case) -> Changes:
        dim = case.head_dim
        parts = (max(2, each // 2 * 2) for each in (dim // 2, dim // 4, dim - 16, dim - 2, 16))
        turned = pick.field("rotary_dim", (None, None, None, *parts), lambda x: (x or 0) <= dim)
        dtype = pick.field("rotary_dtype", ("fp32", "input"))
        return super().drawn(pick, case) | {"rotary_dim": turned, "rotary_dtype": dtype}

    def rooms(self, case: Case) -> Iterator[Changes]:
        yield {}
        yield from with_keys_enough(case)

    def tensors(self, case: Case, noise: Noise, so_far: Callable[[], Problem]) -> Tensors:
        """The tables reach as far as any row of a padded batch could stand."""
        base = _BASES[noise.pick("rotary base", len(_BASES))]
        stored = FORMATS[case.dtype if case.rotary_dtype == "input" else "fp32"]
        exact = rotation.tables(case.max_k + case.max_q, case.turned_dim, base)
        rounded = (stored.rounded(each).to(noise.device)[None, None] for each in exact)
        return dict(zip(_TABLES, rounded, strict=True))

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        tables = {x: problem[x][0, 0] if self.is_on(problem.case) else None for x in _TABLES}
        return tables | {"rotary_interleaved": problem.case.rotary == "interleaved"}

    def cuts(self, case: Case) -> str:
        return "bqK"

    def elements(self, case: Case) -> int:
        return 3 * (case.max_k + case.max_q) * case.turned_dim

    def slips(self, case: Case) -> Iterator[Slip]:
        if case.append or case.unequal_lengths:
            fit, remedy = "a Q that is turned by its row's number", "It turns at its diagonal."
            yield Slip(fit, remedy, partial(_with_q_turned_at, lambda x: x - x[:, :1]))
        yield Slip("a Q that is not turned", "", partial(_with_q_turned_at, torch.zeros_like))

    def operand_errors(self, problem: Problem, roundings: Roundings) -> Tensors:
        return {"q": turning_variance(problem, roundings, "q")}

    def finish(
        self, problem: Problem, roundings: Roundings, values: Tensors, variances: Tensors
    ) -> None:
        """A query in a padded slot has no angle, so its results may be anything."""
        is_padding = diagonals(problem.case, problem.q.device)[:, None, :, None] < 0
        for name in variances.keys() & {"out", *ROW_STATISTICS}:
            variances[name] = variances[name].masked_fill(is_padding, torch.inf)


def _with_q_turned_at(moved: Callable[[Tensor], Tensor], problem: Problem) -> Problem:
    places = moved(diagonals(problem.case, problem.q.device))
    cos, sin = (problem[each][0, 0, places].double()[:, None] for each in _TABLES)
    q = rotation.turned(problem.case.rotary, problem.unturned("q"), cos, sin)
    return dataclasses.replace(problem, q=q)


def turning_variance(problem: Problem, roundings: Roundings, operand: str) -> Tensor:
    """Return the variance of Q or the new keys, from the products and the rounding of their sum."""
    rows, (cos, sin) = problem.unturned(operand).double(), problem.angles(operand)
    first, second = rotation.pairs(problem.case.rotary, cos.shape[3])
    x, y, squares = rows[..., first], rows[..., second], torch.zeros_like(rows)
    squares[..., first] = (x * cos).square() + (y * sin).square()
    squares[..., second] = (y * cos).square() + (x * sin).square()
    unit, result = roundings.to(roundings.arithmetic.rotation).unit, roundings.result
    rounded = (result.unit * problem.turned(operand, rows)).square() + 3 * result.tiny**2
    return (2 * unit**2 * squares + rounded) * (
        torch.arange(rows.shape[3]).to(rows) < 2 * x.shape[3]
    )
