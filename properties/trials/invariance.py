"""Invariance: changes that leave a result as it was, but for rounding.

Both results are held to the one expected value, so that each may round in its own way.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.calling.storage import Storage
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.readback.equal_scores import with_values
from attncheck.properties.trials.parts import ALL, part, put_back
from attncheck.properties.verdict.judge import Got, copied
from attncheck.properties.verdict.result import Result
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import Case
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.fields import EXTREME_VALUES, PAGINGS, VARLENS
from attncheck.reference.noise import Noise
from attncheck.reference.problem import INPUTS, Problem
from attncheck.reference.quantisation.record import records
from attncheck.reference.tensors import RESULTS

# What changed keys are multiplied by. The larger one outweighs a mask that only adds -10,000.
_LOUD, _DEAFENING = -16.0, -2048.0
_LOUD_VALUES = 64.0  # as in the recipe `large`, within which dP fits fp16
_LARGEST_KEY = 2.0**13
_BY_QUERY = [name for name, spec in RESULTS.items() if spec.side == "q"]


def _pick(checked: CheckedCase, label: str, count: int) -> int:
    return Noise(checked.case.seed, checked.device).pick(label, count)


def _run_with_loud(checked: CheckedCase, keys: Tensor, factor: float) -> Got:
    """Run with larger K and V at `keys`, which is broadcastable to (batch, heads_kv, keys)."""
    problem, case = checked.problem, checked.case
    if Roundings(checked.kernel.arithmetic, case).prescaled:
        factor = -1.0  # its 16-bit scores or scaled keys would overflow

    def replaced(stored: Tensor, loud: Tensor) -> Tensor:
        most = min(torch.finfo(stored.dtype).max, _LARGEST_KEY)
        return torch.where(keys[..., None], loud.clamp(-most, most), stored.float())

    k = replaced(problem.k, problem.k.float() * factor).to(problem.k.dtype)
    noise = Noise(case.seed, checked.device).normal("loud", problem.v.shape[2:]).float()
    v = replaced(problem.v, noise * (1 if case.shared_kv else _LOUD_VALUES))
    loud = with_values(dataclasses.replace(problem, k=k), v)
    return checked.call(loud).run(backward=not checked.is_random)  # which would raise dP further


def _only_where(checked: CheckedCase, got: Got, where: dict[str, Tensor]) -> Got:
    names = (name for name in where if name in got and name in checked.got)
    return {name: torch.where(where[name], got[name], checked.got[name]) for name in names}


def _is_broadcast(case: Case, axis: str) -> bool:
    return f"broadcast_{axis}" in (case.layout_k, case.layout_v)


def _keeps_apart(checked: CheckedCase, axis: str) -> bool:
    """Return False if the kernel quantises K or V with a scale or a mean that such rows share."""
    arithmetic = checked.kernel.arithmetic
    own = [record for name, record in records(str(arithmetic.quantises)).items() if name != "q"]
    if axis == "keys" and (arithmetic.smoothed != "none" or any(x.tokens != 1 for x in own)):
        return False
    if axis == "batch" and arithmetic.smoothed_together:
        return False
    return not any(each.descale for each in own)


def _hidden_keys(checked: CheckedCase) -> Result | None:
    case, visibility = checked.case, Visibility(checked.problem)
    require(_keeps_apart(checked, "keys"))
    first = _pick(checked, "hidden from", case.max_q)
    scattered = case.mask != "none" or case.bias == "neg_inf"
    rows = slice(first, min(first + (1 if scattered else case.max_q // 8 + 1), first + 16))
    seen = visibility.visible(rows).any(2).expand(case.batch, case.heads_q, -1)
    seen = seen.unflatten(1, (case.heads_kv, -1)).any(2)
    for axis, name in enumerate(("batch", "heads")):
        seen = seen.any(axis, keepdim=True) if _is_broadcast(case, name) else seen
    require(seen.any() & (~seen & visibility.keys_in_use[..., 0]).any())
    factor = _DEAFENING if checked.within.among("values", EXTREME_VALUES) else _LOUD
    chosen = torch.zeros(case.max_q, 1, dtype=torch.bool, device=checked.device)
    chosen[rows] = True
    got = _run_with_loud(checked, ~seen, factor)
    got = _only_where(checked, got, dict.fromkeys(_BY_QUERY, chosen))
    return checked.unchanged(got, "with much larger K and V at keys that this row does not see")


def _others(axis: str, checked: CheckedCase) -> Result | None:
    case = checked.case
    count = case.batch if axis == "batch" else case.heads_kv
    require(count > 1 and not _is_broadcast(case, axis) and _keeps_apart(checked, axis))
    kept = torch.arange(count, device=checked.device) == _pick(checked, "kept", count)
    keyed = rowed = kept.view((-1, 1, 1, 1) if axis == "batch" else (1, -1, 1, 1))
    if axis == "heads":
        rowed = keyed.repeat_interleave(case.group, 1)
    where = dict.fromkeys(_BY_QUERY, rowed) | dict.fromkeys(("dk", "dv"), keyed)
    got = _only_where(checked, _run_with_loud(checked, ~keyed[..., 0], _LOUD), where)
    others = "sequences" if axis == "batch" else "KV heads"
    return checked.unchanged(got, f"with much larger K and V in the other {others}")


def _stored_otherwise(
    field: str, options: Callable[[Case], list[Any]], checked: CheckedCase
) -> Result | None:
    """Make the same call with that field changed. The results must not depend on it."""
    case = checked.case
    require(not checked.is_random and (values := options(case)))
    turn = _pick(checked, field, len(values))
    other = checked.varied(*({field: each} for each in values[turn:] + values[:turn]))
    got = checked.call(dataclasses.replace(checked.problem, case=other)).run()
    if field == "seed":
        checked.variant = None
        return checked.unchanged(got, "with the same keys in other pages of the pool")
    return checked.unchanged(got, f"with the same inputs and {field}={getattr(other, field)}")


def _shared_prefix(checked: CheckedCase) -> Result | None:
    """Let two sequences begin with one page, as under prefix caching."""
    problem, case = checked.problem, checked.case
    old = (k - q * case.append for q, k in zip(case.lengths_q, case.lengths_k, strict=True))
    whole = [n for n, length in enumerate(old) if length >= case.page_size * case.cp_world_size]
    require(case.paging != "none" and len(whole) > 1 and case.fp8_scale != "page")
    require(all(record.tokens for name, record in case.records.items() if name != "q"))
    owner, sharer, copies = whole[0], whole[-1], dict[str, Any]()
    keys = Storage(case, "k", "bhsd", checked.device, False).positions()[: case.page_size]
    require(len(keys) == case.page_size)
    require(all(keys[-1] < case.lengths_k[n] - case.lengths_q[n] * case.append for n in whole))
    for name in (x for x, spec in INPUTS.items() if spec.side == "k"):
        if (tensor := getattr(problem, name)) is not None:
            copies[name] = copy = tensor.clone(memory_format=torch.contiguous_format)
            copy = copy.view(torch.uint8) if copy.element_size() == 1 else copy
            copy[sharer, :, keys] = copy[owner, :, keys]
    shared = dataclasses.replace(problem, dout=None, **copies)
    call = checked.call(shared)
    if case.paging == "csr":
        pages, starts = call.arguments["kv_indices"], call.arguments["kv_indptr"]
        pages[starts[sharer]] = pages[starts[owner]]
    else:
        call.arguments["block_table"][sharer, 0] = call.arguments["block_table"][owner, 0]
    got = copied(call.run())
    return checked.right_for(shared, got, f"when sequences {owner} and {sharer} shared a page")


def _alone(checked: CheckedCase) -> Result | None:
    case = checked.case
    lengths = enumerate(zip(case.lengths_q, case.lengths_k, strict=True))
    require(case.batch > 1 and not checked.is_random)
    require(not checked.kernel.arithmetic.smoothed_together)  # alone, it has another mean
    require(whole := [number for number, both in lengths if all(both)])
    chosen = whole[_pick(checked, "alone", len(whole))]
    alone = part(checked, slice(chosen, chosen + 1), ALL, ALL, {"varlen": "none"}, {})
    got = put_back(checked.got, checked.call(alone).run(), chosen, 0)
    return checked.unchanged(got, f"with sequence {chosen} in a call of its own")


_FORWARD: dict[str, Any] = {"grad": False, "layout_do": "contiguous"}


def _decode(checked: CheckedCase) -> Result | None:
    case, last, keys = checked.case, checked.case.max_q - 1, ALL
    require(last and not case.ragged_q and not checked.is_random)
    if case.align != "top_left" and checked.kernel.choices.allows("align", "bottom_right"):
        changes: dict[str, Any] = {"align": "bottom_right"}
    else:  # the query loses its place, so the keys end where it stood
        require(not case.has_diagonal and checked.kernel.arithmetic.smoothed == "none")
        changes, keys = {"causal": False}, slice(last + 1) if case.causal else ALL
    step = part(checked, ALL, slice(last, None), keys, changes | _FORWARD, changes)
    got = put_back(checked.got, checked.call(step).run(backward=False), 0, last)
    return checked.unchanged(got, "with the last query in a call of its own, as in decoding")


def _first_query(checked: CheckedCase) -> Result | None:
    """Run the first query alone. Aligned top-left, it is the one that keeps its place."""
    case = checked.case
    is_top_left = (case.align or checked.kernel.align) == "top_left"
    require(case.max_q > 1 and is_top_left and not checked.is_random)
    changes = {"align": "top_left"}
    step = part(checked, ALL, slice(1), ALL, changes | _FORWARD, changes)
    got = put_back(checked.got, checked.call(step).run(backward=False), 0, 0)
    return checked.unchanged(got, "with the first query in a call of its own")


def _halves(checked: CheckedCase) -> tuple[Problem, Problem]:
    """Split the keys. Causality hides none of the first half, and the second has the sink."""
    case = checked.case
    require("lse" in checked.got and not case.has_diagonal and not checked.is_random)
    lengths = zip(case.lengths_q, case.lengths_k, strict=True)
    room = [k - (q if case.causal else 1) for q, k in lengths]
    require(not (case.causal and case.align == "top_left"))
    step = case.page_size if case.fp8_scale == "page" else 1
    require((cut := min(*room, case.max_k // 2) // step * step) > 0)
    first = part(checked, ALL, ALL, slice(cut), {"causal": False, "sink_logits": False})
    return first, part(checked, ALL, ALL, slice(cut, None), {})


def _merge(checked: CheckedCase) -> Result | None:
    halves = _halves(checked)
    results = [copied(checked.call(half).run(backward=False)) for half in halves]
    require(all("lse" in each for each in results))
    judge = checked.judge
    if checked.case.is_sampled:  # a screen would lack rows, and the halves have other samples
        judge = judge.unscreened
        checked.expectation.confirm()
    owns = [judge.expect(dataclasses.replace(half, dout=None)) for half in halves]
    each_half = [*zip(halves, results, owns, strict=True)]
    lses = [
        got["lse"].masked_fill(is_empty_part(half, own), -torch.inf) for half, got, own in each_half
    ]
    shares = torch.stack(lses).softmax(0).masked_fill(checked.expectation.empty_rows, 0)
    merged = {"out": (shares * torch.stack([got["out"] for got in results])).sum(0)}
    expectation = merged_expectation(checked.expectation, halves, owns)
    verdict = checked.judge.judging(checked.problem, merged, expectation)
    when = f"with the first {halves[0].case.max_k} keys and the rest in two calls, merged by LSE"

    def finish() -> Result | None:
        if not (result := verdict()).failed:
            return None
        wrong = [half.case for half, got, own in each_half if judge.verdict(half, got, own).failed]
        checked.variant = wrong[-1] if wrong else None
        return dataclasses.replace(result, message=f"{result.message}\nThat was {when}.")

    return checked.later(finish)


def is_empty_part(half: Problem, own: Expectation) -> Tensor:
    """Mark the rows whose LSE may be anything."""
    return own.empty_rows & (half.sink_logits is None)


def merged_expectation(
    whole: Expectation, halves: Sequence[Problem], owns: list[Expectation]
) -> Expectation:
    """Return what is expected of the merged output."""
    out, lse = (whole.tensors[name].value for name in ("out", "lse"))
    sigma, parts = whole.tensors["out"].sigma, (whole, *owns)
    for half, own in zip(halves, owns, strict=True):
        own_out, own_lse, is_empty = (
            own.tensors["out"],
            own.tensors["lse"],
            is_empty_part(half, own),
        )
        # An error in a half's LSE moves its share. Past 0.1 that is no longer of first order.
        moved = own_lse.sigma.masked_fill(is_empty, 0)
        share = (own_lse.value - lse).exp().nan_to_num(0).masked_fill(is_empty, 0)
        sigma = sigma + share * (own_out.sigma + 2 * moved * (own_out.value - out).abs())
        sigma = sigma.masked_fill(moved > 0.1, torch.inf)
        sigma = sigma.nan_to_num(0 if own.is_screen else torch.inf, torch.inf)

    def recompute() -> Expectation:
        for each in parts:
            each.refine()
        return merged_expectation(whole, halves, owns)

    surer = recompute if any(each.recompute for each in parts) else None
    is_screen = any(each.is_screen for each in parts)
    is_fused = all(each.is_fused for each in parts)
    tensors = {"out": Expected(out, sigma.float() if is_fused else sigma)}
    return Expectation(tensors, whole.empty_rows, surer, is_screen=is_screen, is_fused=is_fused)


def _storing(field: str, options: Callable[[Case], list[Any]], weight: float) -> Trial:
    return Trial(partial(_stored_otherwise, field, options), weight)


TRIALS = {
    "hidden-keys": Trial(_hidden_keys),
    "other-sequences:batch": Trial(partial(_others, "batch"), 0.6),
    "other-sequences:heads": Trial(partial(_others, "heads"), 0.3),
    "page-order:order": _storing("seed", lambda x: [x.seed ^ 1] * (x.paging != "none"), 0.6),
    "page-order:size": _storing(
        "page_size",
        lambda x: [1, 16, 64, 256] * (x.paging != "none" and x.fp8_scale != "page"),
        0.3,
    ),
    "page-order:shared": Trial(_shared_prefix, 0.8),
    "splits": _storing("num_splits", lambda x: [1, 2, 5, 16], 0.7),
    "decode:last": Trial(_decode, 0.7),
    "decode:first": Trial(_first_query, 0.4),
    "packing:alone": Trial(_alone, 0.6),
    "packing:varlen": _storing("varlen", lambda x: [*VARLENS], 0.4),
    "packing:paging": _storing("paging", lambda x: [*PAGINGS] * (x.fp8_scale != "page"), 0.3),
    "merge": Trial(_merge, 0.7),
}
