"""The verdict on one call's sample, and on NaN in its results."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncheck import compare
from attncheck.kernels.adapters.entry_point import Reading
from attncheck.properties.captured.verdict import Comparison
from attncheck.properties.expectations.source import ExpectationSource, ReferenceOptions
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.judge import Judge
from attncheck.properties.verdict.measurement import NEAR, WORST_LIMIT, Measurement
from attncheck.properties.verdict.result import Result, explain
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.attention.values import Attention
from attncheck.reference.errors import InputError, Unsupported
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import RESULTS
from attncheck.reference.wording import listing
from attncheck.watching.options import Options
from attncheck.watching.sample import Part, Sample, Whole

# The fused reference would compile for seconds inside the program.
_REFERENCE = ReferenceOptions(screens_from=0, obstacle="a program is being watched")
_INPUTS = ("q", "k", "v", "bias", "sink_logits", "dout")


class CameIn(Exception):
    """The call was given NaN or infinity, so it is not to blame for any in its results."""


class Judged(NamedTuple):
    result: Result  # its places are within the sample
    sample: Sample


def judged(sample: Sample, arithmetic: Arithmetic, *, defines_empty_rows: bool) -> Judged:
    """Judge the gradients if the sample has them, and otherwise out."""
    result = _verdict(sample, arithmetic)
    if result.failed and result.empty_rows:
        sample = sample.without_empty_rows(keeping_nan=defines_empty_rows)
        result = _verdict(sample, arithmetic)
    return Judged(result, sample)


def _verdict(sample: Sample, arithmetic: Arithmetic) -> Result:
    taken = sample.for_the_reference().captured()
    judge = Judge("watch", arithmetic, source=ExpectationSource(_REFERENCE))
    got = {x: y for x, y in taken.got.items() if (x == "out") == (taken.problem.dout is None)}
    result = judge.judging(taken.problem, got, judge.expect(taken.problem), NEAR)()
    if result.status == "pass" and not any(x.informative for x in result.measurements.values()):
        return dataclasses.replace(result, status="uninformative")
    if result.status == "pass" and "out" in got and (fault := _wrong_rate(taken.problem)):
        return dataclasses.replace(result, status="fail", kind="wrong", tensor="out", message=fault)
    return result


def _wrong_rate(problem: Problem) -> str | None:
    """The keep mask is read from the zeros among the weights, so a lost key looks dropped."""
    if not problem.case.has_dropout:
        return None
    count = dropped = 0
    for block in Attention(problem).blocks():
        heavy = block.weights > torch.finfo(torch.float16).tiny  # others may have underflowed
        count, dropped = (
            count + int(heavy.sum()),
            dropped + int((heavy & (block.dropout == 0)).sum()),
        )
    return dropout.wrong_rate(dropped, count, problem.case.dropout_p)


def is_right(reading: Reading, options: Options) -> bool:
    """Return True only if all of that call is judged, and passes."""
    with suppress(Unsupported, InputError):
        whole = Whole(reading)
        sample = whole.sample(whole.chosen(options, 0, backward=False))
        if sample.is_whole and not reading.obstacle:
            return (
                judged(sample, reading.arithmetic, defines_empty_rows=True).result.status == "pass"
            )
    return False


def diagnosed(found: Judged, arithmetic: Arithmetic) -> Result:
    """Return the failure with the readings and the arithmetics that would explain it."""
    sample = found.sample
    given = sample.tensors, sample.settings, arithmetic, sample.device
    result = Comparison(*given, compare.as_keyword, sample.complete).verdict()
    return result if result.failed else found.result


def in_the_call(result: Result, sample: Sample) -> Result:
    """Return the result with its places counted in the whole call."""
    message, moved = result.message, {}
    for name, each in result.measurements.items():
        moved[name] = dataclasses.replace(each, index=sample.in_the_call(name, each.index))
        before, after = (explain(name, RESULTS[name].axes, x) for x in (each, moved[name]))
        message = message.replace(before, after)
    return dataclasses.replace(result, message=message, measurements=moved)


def is_finite(*tensors: Tensor) -> bool:
    """Return True only if they are. It is quick, and may say False of very large numbers."""
    return math.isfinite(sum(float(each.sum(dtype=torch.float32)) for each in tensors))


def around_a_nan(whole: Whole, part: Part) -> Part | None:
    """Return a part that holds the first NaN or infinity of out, or None if it has none in use."""
    is_bad = ~whole.taker(whole.everything)("out", whole.operands["out"]).float().isfinite()
    if not whole.reading.defines_empty_rows:
        is_bad[[n for n, keys in enumerate(whole.keys.lengths) if not keys]] = False
    if not len(places := is_bad.flatten(2).any(2).nonzero()):
        return None
    sequence, head = places[0].tolist()
    if part[:3] == whole.everything[:3]:
        return part
    head //= whole.group
    return Part(slice(sequence, sequence + 1), slice(head, head + 1))


def require_finite_inputs(tensors: Mapping[str, Tensor]) -> None:
    """Raise `CameIn` if an input has NaN or infinity. Even a hidden one spreads: 0 * NaN is NaN."""
    given = {name: tensors[name].float() for name in _INPUTS if name in tensors}
    may_hide = ("bias", "sink_logits")
    bad = [x for x, y in given.items() if (~y.isfinite() & ~(y.isneginf() & (x in may_hide))).any()]
    if bad:
        raise CameIn(listing(bad))


def made_nan(sample: Sample) -> Result | None:
    """Return the failure of a sample whose out is not finite. That needs no reference."""
    out = sample.tensors["out"]
    if not len(places := (~out.isfinite()).nonzero()):
        return None
    index = tuple(places[0].tolist())
    measured = Measurement(
        **dict.fromkeys(
            ("worst", "rms", "mean", "bias", "max_abs_error", "rms_abs_error"), math.inf
        ),
        **dict.fromkeys(("rms_limit", "mean_limit"), WORST_LIMIT),
        max_abs_value=math.nan,
        informative=True,
        index=index,
        got=float(out[index]),
    )
    where = zip(RESULTS["out"].axes, sample.in_the_call("out", index), strict=True)
    lines = [f"out at {', '.join(f'{x} {n}' for x, n in where)}: got {measured.got}"]
    problem = sample.captured().problem
    if not Visibility(problem).keys_seen().expand(*out.shape[:3], 1)[index[:3]]:
        lines.append("That row sees no key.")
    failure: dict[str, Any] = {"status": "fail", "kind": "nan", "tensor": "out"}
    found = {"out": measured}
    return Result(
        kernel="watch", case=problem.case, message="\n".join(lines), measurements=found, **failure
    )


def under_autocast(arithmetic: Arithmetic, sample: Sample) -> Arithmetic:
    """Return the arithmetic of a backward pass inside autocast, which narrows its products."""
    if sample.tensors["q"].dtype == torch.float32:
        raise Unsupported("it ran under autocast, and its forward pass did not")
    is_wide = arithmetic.weights == "fp32"
    return (
        dataclasses.replace(arithmetic, weights="input", prescaled=True) if is_wide else arithmetic
    )
