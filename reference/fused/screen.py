"""The screen from fused kernels, in a few launches and no wait."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.budget import screen as plain
from attncheck.reference.budget import totals
from attncheck.reference.budget.roundings import FP32, Roundings
from attncheck.reference.budget.screen_gradients import least_tiny
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.fused import launch
from attncheck.reference.fused import screen_kernels as kernels
from attncheck.reference.fused.approximate import INTERPRETED
from attncheck.reference.fused.arguments import ByQuery, Job, Narrow, Results, Scales, ScreenCosts
from attncheck.reference.fused.job import Table, has_extras, job_of
from attncheck.reference.fused.shapes import TILE, screen_depth, screen_forms, whole
from attncheck.reference.problem import Problem

_NARROW = torch.float32 if INTERPRETED else torch.bfloat16


@torch.no_grad()
def screen(problem: Problem, arithmetic: Arithmetic, *, is_general: bool) -> Expectation:
    """Return the screen's values, and sigmas in float32. `is_general` suits a small problem."""
    case, device, roundings = problem.case, problem.q.device, Roundings(arithmetic, problem.case)
    widest = max(case.head_dim, case.value_dim)
    depth = screen_depth(widest, device, is_general=is_general)
    width, extras = whole(widest, depth), has_extras(problem)
    with torch.cuda.device_of(problem.q):
        operands, narrow = _operands(problem, width)
        no_sinks: Table = (-torch.inf,) * case.heads_q, torch.float64
        costs: Table = _costs(roundings), torch.float32
        job, (sinks, numbers) = job_of(problem, operands, depth, no_sinks, costs)
        sinks = sinks if problem.sink_logits is None else problem.sink_logits.double()
        by_query, by_key = (
            (case.batch, case.heads_q, whole(length, TILE)) for length in (case.max_q, case.max_k)
        )
        delta = _results(job.q, *by_query, 1)
        is_empty = job.q.new_empty((*by_query, 1), dtype=torch.bool)
        rows = ByQuery(sinks, _results(job.q, *by_query, 1), is_empty, *delta)
        shared = narrow, ScreenCosts(*numbers.unbind()), rows
        rough = job if is_general else _in_16_bits(job, problem, width)

        def sweep(kernel: object, name: str, *results: Results) -> None:
            for form in screen_forms(
                name, width, depth, device, extras=extras, is_general=is_general
            ):
                programs = results[0].value.numel() // (form.own * form.columns)
                chosen = kernel if form.exact or name != "out" else kernels.forward_sigmas
                launch.run(
                    chosen, programs, (job if form.exact else rough, *shared, *results), form
                )

        sweep(kernels.forward, "out", out := _results(job.q, *by_query, width))
        found = {"out": _cut(out, case.max_q, case.value_dim), "lse": _cut(rows.lse, case.max_q, 1)}
        if problem.dout is not None:
            sweep(kernels.along_keys, "dq", out, dq := _results(job.q, *by_query, width))
            both = _results(job.q, 2, *by_key, width)
            sweep(kernels.along_queries, "dkv", *map(Results, *both))
            dk, dv = map(Results, *_folded(both, roundings))
            found["dq"] = _cut(dq, case.max_q, case.head_dim)
            if case.shared_kv:  # dV is 0 beyond its own columns
                dk = Results(dk.value + dv.value, dk.sigma)
                dk.sigma[..., : case.value_dim].hypot_(dv.sigma[..., : case.value_dim])
            found["dk"] = _cut(dk, case.max_k, case.head_dim)
            if not case.shared_kv:
                found["dv"] = _cut(dv, case.max_k, case.value_dim)
            if problem.sink_logits is not None:
                found["dsink"] = _dsink(rows, roundings)
    return Expectation(found, is_empty[:, :, : case.max_q])


def _operands(problem: Problem, width: int) -> tuple[dict[str, Tensor], Narrow]:
    """Return the padded operands in float64, and in bf16 what the sigmas need of them."""
    wide: dict[str, Tensor] = {}
    squares: dict[str, Tensor] = {}
    for name in ("q", "k", "v", "dout"):
        if getattr(problem, name) is None:
            wide[name], squares[name] = wide["q"], squares["q"]
            continue
        source = problem.real(name) if name in problem.descales else problem[name]
        batch, heads, rows, dim = source.shape
        shape = batch, heads, whole(rows, TILE), width
        wide[name] = source.new_empty(shape, dtype=torch.float64)
        squares[name] = narrow = source.new_empty(shape, dtype=_NARROW)
        if name == "k":
            narrow_k = narrow = torch.empty_like(narrow)
        sizes = *source.stride(), heads, rows, dim, *shape[2:], int(name == "k")
        grid = batch * heads * shape[2] // 16, width // 64
        launch.run_simple(kernels.widen, grid, source, wide[name], squares[name], narrow, *sizes)
    return wide, Narrow._make([*squares.values(), narrow_k])


def _in_16_bits(job: Job, problem: Problem, width: int) -> Job:
    """Return the job with its operands as they are stored, and its other numbers in float32."""
    operands: dict[str, Any] = {}
    for name in (x for x in ("q", "k", "v", "dout") if getattr(problem, x) is not None):
        operand = problem[name].float() if INTERPRETED else problem[name]
        spare = (0, width - operand.shape[3], 0, -operand.shape[2] % TILE)
        operands[name] = (pad(operand, spare) if any(spare) else operand).contiguous()
    scales = Scales(*torch.stack(job.scales).float())
    return job._replace(**operands, slopes=job.slopes.float(), scales=scales)


def _results(like: Tensor, *shape: int) -> Results:
    return Results(like.new_empty(shape), like.new_empty(shape, dtype=torch.float32))


def _cut(padded: Results, rows: int, dim: int) -> Expected:
    return Expected(*(each[:, :, :rows, :dim] for each in padded))


def _folded(shares: Results, roundings: Roundings) -> Results:
    """Add up each group's query heads, whose axis is the third. The sum is rounded once more."""
    if not roundings.case.gqa:
        return shares
    value, sigma = (each.unflatten(2, (-1, roundings.case.group)) for each in shares)
    value, sigma = value.sum(3), torch.linalg.vector_norm(sigma, dim=3)
    return Results(value, sigma.hypot_(value.float().mul_(roundings.result.unit)))


def _dsink(rows: ByQuery, roundings: Roundings) -> Expected:
    weight = (rows.sink_logits[:, None, None] - rows.lse.value).exp() * rows.lse.sigma.isfinite()
    value = -(weight * rows.delta).sum((0, 2, 3))
    variance = (weight.square() * rows.delta_variance).sum((0, 2, 3))
    variance += totals.stored_sum(roundings, roundings.case.format_of("sink_logits"), value)
    return Expected(value, variance.sqrt().float().nan_to_num(0, 0))


def _costs(roundings: Roundings) -> ScreenCosts:
    unit = roundings.weight_unit
    return ScreenCosts(
        weight_unit=unit**2,
        value_unit=roundings.result.unit**2,
        dropout_unit=3 * unit**2 * roundings.case.has_dropout,
        result_floor=roundings.result.tiny**2,
        scaled_floor=totals.scaled_underflow(roundings) / roundings.case.group,
        weight_tiny=least_tiny(roundings) ** 2,
        ds_tiny=least_tiny(roundings, roundings.later_scale) ** 2,
        exp_unit=plain.least_exp_error(roundings),
        merge_unit=2 * FP32 * roundings.arithmetic.merged_splits,
        largest_top=plain.largest_top(roundings),
    )
