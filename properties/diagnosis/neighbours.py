"""Is the kernel right under another convention?

A shrunk case fits many by chance. So a convention is named only if it also fits some roomier cases
with the same features, at least one of which fails as it stands.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, without_unused_backward
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.judge import Got, copied
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.base_case import Changes
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.errors import InputError, Unsupported
from attncheck.reference.features import FEATURES, features_in
from attncheck.reference.features.feature import Feature
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.problem import Problem

_ROOMY_LENGTHS = ((37, 53), (53, 37), (45, 45))
_MOST_NAMED = 2
_IGNORED = "Implement it, or take it out of the signature so that it is not claimed."
_Edit = Changes | Callable[[Case], Changes]  # for every case alike, or worked out from each


@dataclass(frozen=True)
class Neighbour:
    fit: str  # what the results fit
    remedy: str = ""
    #: What the kernel computes when it is given a problem.
    instead: Callable[[Problem], Problem] = lambda problem: problem
    #: Or how it would have to be called, as fields of `Kernel`.
    called: Mapping[str, Any] = field(default_factory=dict)
    #: Or with which other fields its case would have to be stored.
    told: Changes = field(default_factory=dict)


def sentences(checked: CheckedCase) -> list[str]:
    witnesses = list(_witnesses(checked))
    if all(_fits(checked, Neighbour(""), *each) for each in witnesses):
        return []
    witnesses.append((checked.problem, checked.got))
    neighbours = (*_declarable(checked.kernel, checked.case), *_slips(checked))
    fitting = [x for x in neighbours if all(_fits(checked, x, *each) for each in witnesses)]
    fitting = [each for each in fitting if each.called or each.told] or fitting
    if len(fitting) > _MOST_NAMED:
        return []
    fits = (f"{'also ' * bool(n)}fit {each.fit}. {each.remedy}" for n, each in enumerate(fitting))
    return [f"The results {each}".strip() for each in fits]


def _witnesses(checked: CheckedCase) -> Iterator[tuple[Problem, Got]]:
    kernel, case = checked.kernel, checked.case
    changes: list[dict[str, Any]] = [{"values": "normal"}, {"batch": 1}]
    changes.append({"heads_q": 6, "heads_kv": 2} if case.gqa else {"heads_q": 2, "heads_kv": 2})
    changes += [{x.field: x.roomy} for x in FEATURES if x.roomy is not None and x.is_on(case)]
    lengths = [{"seq_q": q, "seq_k": k} for q, k in (*_ROOMY_LENGTHS, (case.max_q, 53))]
    starts = [kernel.changed(case, each) for each in lengths]
    for roomy in [each for each in starts if each][: len(_ROOMY_LENGTHS)] or [case]:
        for each in changes:
            roomy = kernel.changed(roomy, each) or roomy
        with suppress(Unsupported, NotApplicable):
            problem = checked.built(roomy)
            if kernel.empty_rows or not Visibility(problem).has_empty_rows():
                got = copied(Call(kernel, problem, checked.observer).run())
                yield dropout.with_keep(kernel, problem, checked.observer), got


def _fits(checked: CheckedCase, neighbour: Neighbour, problem: Problem, got: Got) -> bool:
    try:
        if neighbour.called or neighbour.told:
            problem = _with(neighbour.told, problem)
            kernel = dataclasses.replace(checked.kernel, **neighbour.called)
            got = copied(Call(kernel, problem, checked.observer).run())
            problem = dropout.with_keep(kernel, problem, checked.observer)
        problem = neighbour.instead(problem)
        if not checked.kernel.empty_rows and Visibility(problem).has_empty_rows():
            return True  # anything may come of those
        return checked.judge.fits(without_unused_backward(problem, got), got)
    except (InputError, Unsupported):
        return False


def _with(changes: _Edit, problem: Problem) -> Problem:
    fields = changes(problem.case) if callable(changes) else changes
    return dataclasses.replace(problem, case=problem.case.replace(**fields))


def _declare(declaration: str) -> str:
    return f"If that is meant, declare @attncheck.kernel({declaration})."


def _declarable(kernel: Kernel, case: Case) -> Iterator[Neighbour]:
    if case.alignment_matters and "align" not in kernel.keywords:
        other = next(each for each in ALIGNMENTS if each != kernel.align)
        instead = partial(_with, {"align": other})
        yield Neighbour("the other alignment", _declare(f'align="{other}"'), instead)
    base, declared = ("2", "2") if kernel.lse_base == "e" else ("e", '"e"')
    remedy = _declare(f"lse_base={declared}")
    yield Neighbour(f"an LSE in base {base}", remedy, called={"lse_base": base})
    if case.gqa:
        heads = "head // group" if kernel.interleaved else "head % heads_kv"
        order = "grouped" if kernel.interleaved else "interleaved"
        fit = f"{order} GQA heads, with KV head {heads}"
        remedy = _declare("gqa=True" if kernel.interleaved else 'gqa="interleaved"')
        yield Neighbour(fit, remedy, called={"interleaved": not kernel.interleaved})
    if case.sink_logits:
        fit = f"sink logits that are {'not ' * kernel.scaled_sinks}multiplied by the scale"
        remedy = _declare(f"scaled_sinks={not kernel.scaled_sinks}")
        yield Neighbour(fit, remedy, called={"scaled_sinks": not kernel.scaled_sinks})
    if case.rotary != "none" and "rotary_interleaved" not in kernel.keywords:
        other = "interleaved" if case.rotary == "half" else "half"
        remedy = _declare(f'rotary="{other}"')
        yield Neighbour(f"the {other} pairing of RoPE", remedy, told={"rotary": other})
    sides = [x for x in ("left", "right") if getattr(case, f"window_{x}") is not None]
    for side in [*sides, "both"] if len(sides) == 2 else sides:
        declared = side if kernel.exclusive_window == "none" else "both"
        ends = "both ends" if side == "both" else f"its {side} end"
        fit = f"a window that leaves out {ends}, and so is one key narrower there"
        if kernel.exclusive_window in (side, "both"):
            fit = f"a window that includes {ends}"
            others = {"left": "right", "right": "left"}
            declared = others.get(side, "none") if kernel.exclusive_window == "both" else "none"
        remedy = _declare(f'exclusive_window="{declared}"')
        yield Neighbour(fit, remedy, called={"exclusive_window": declared})


def _slips(checked: CheckedCase) -> Iterator[Neighbour]:
    """Yield the mistakes that no declaration should excuse."""
    case, problem = checked.case, checked.problem

    def of_case(fit: str, changes: _Edit, remedy: str = "") -> Neighbour:
        return Neighbour(fit, remedy, partial(_with, changes))

    def ignored(keyword: str, **off: Any) -> Neighbour:
        return of_case(f"a kernel that ignores {keyword}", off, _IGNORED)

    def wider(side: str, by: int, x: Case) -> dict[str, Any]:
        return {side: getattr(x, side) + by}

    for side in ("left", "right"):
        if getattr(case, name := f"window_{side}") is not None:
            fit = f"a window that is one key too wide on the {side}"
            yield of_case(fit, partial(wider, name, 1), "Both of its bounds are inclusive.")
            remedy = f'Implement it, or declare @attncheck.kernel(accepts={{"{name}": None}}).'
            yield of_case(f"a window with no {side} bound", {name: None}, remedy)
    if case.window_left is not None or case.window_right is not None:
        fit = "a right bound taken from the left one"
        yield of_case(fit, lambda x: {"window_right": x.window_left})
        fit = "a window whose sides are swapped"
        yield of_case(fit, lambda x: {"window_left": x.window_right, "window_right": x.window_left})
    if case.window_left is not None and case.window_right is not None:
        yield ignored("window", window_left=None, window_right=None)
    features = features_in(problem)
    yield from (Neighbour(*slip) for each in features for slip in each.slips(case))
    for name in (x.field for x in features if x.field in x.keywords() and _is_plain(x)):
        yield ignored(name, **{name: DEFAULTS[name]})
    if case.alignment_matters and "align" in checked.kernel.keywords:
        yield ignored("align", align=next(each for each in ALIGNMENTS if each != case.align))
    yield of_case("scores that are not scaled", {"scale": 1.0})
    yield of_case("scores that are scaled twice", lambda x: {"scale": x.softmax_scale**2})
    for name in (x.tensor for x in features if x.tensor):
        yield Neighbour(f"a kernel that ignores {name}", _IGNORED, partial(_without, name))
    for name in problem.descales:
        yield Neighbour(f"a kernel that ignores {name}_descale", _IGNORED, partial(_unscaled, name))
    if problem.mask is not None:
        yield Neighbour("an inverted mask", "True means visible.", _inverted)
    if problem.bias is not None and case.softmax_scale > 0:
        fit = "a bias that is multiplied by the scale"
        yield Neighbour(fit, "It is added after.", _scaled_bias)


def _is_plain(feature: Feature) -> bool:
    """Return whether it is one number or flag, which a kernel could ignore and still run."""
    return not feature.tensor and (len(feature.keywords()) == 1 or not feature.needs_claim)


def _without(name: str, problem: Problem) -> Problem:
    nothing: dict[str, Any] = {name: None}
    return dataclasses.replace(problem, **nothing)


def _unscaled(operand: str, problem: Problem) -> Problem:
    ones = torch.ones_like(problem.descales[operand])
    return dataclasses.replace(problem, descales=problem.descales | {operand: ones})


def _inverted(problem: Problem) -> Problem:
    return dataclasses.replace(problem, mask=~problem["mask"])


def _scaled_bias(problem: Problem) -> Problem:
    """Return the problem with its bias scaled. dBias would be too, so it has no backward pass."""
    bias = problem["bias"].double() * problem.case.softmax_scale
    return dataclasses.replace(problem, bias=bias, dout=None)
