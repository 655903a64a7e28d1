"""The property that a kernel agrees with the float64 reference on a case."""

import dataclasses
import math
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties import dropout, inputs, memory, precision
from attncheck.properties.call import Call, Malformed
from attncheck.properties.measurement import Measurement
from attncheck.properties.result import Result, explain
from attncheck.properties.verdict import heat_map, measure
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.errors import Unsupported
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.fields import ALIGNMENTS
from attncheck.reference.masks import Visibility
from attncheck.reference.problem import Problem

_EMPTY_ROW = (
    "That row sees no key, so its output and gradients should be 0. If the kernel leaves such "
    "rows undefined, declare @attncheck.kernel(empty_rows=False)."
)
_FORWARD_ONLY = "That was in backward. If it has none, declare @attncheck.kernel(gradients=[])."


def check_case(
    kernel: Kernel, case: Case, device: torch.device, suspects: Sequence[Arithmetic] = ()
) -> Result:
    """Run and judge one case. `suspects` are looser arithmetics to try first, if it fails."""
    case = kernel.adopt(case)
    result = partial(Result, kernel=kernel.name, case=case)
    if refusal := kernel.choices.refusal(case):
        return result(status="declined", message=f"the kernel does not claim this case: {refusal}")
    if shortage := memory.shortage(case, device):
        return result(status="oom", ran_out="harness", message=shortage)
    try:
        with torch.inference_mode(False):  # the caller's would hide every gradient
            return _check(kernel, inputs.build(case, device), suspects)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        message = f"the case is too large for memory: the harness met {_headline(error)}"
        return result(status="oom", ran_out="harness", message=message)


def _check(kernel: Kernel, problem: Problem, suspects: Sequence[Arithmetic]) -> Result:
    result = partial(Result, kernel=kernel.name, case=problem.case)
    if not kernel.empty_rows and _has_empty_rows(problem):
        return result(status="declined", message="a row sees no key, and empty_rows is False")
    call = Call(kernel, problem)
    try:
        got = call.run()
        if problem.case.dropout_p:
            problem = dataclasses.replace(problem, keep=dropout.recover_keep(kernel, problem))
    except Unsupported as error:
        return result(status="declined", message=str(error) or "the kernel raised Unsupported")
    except Malformed as error:
        return result(status="fail", kind=error.kind, tensor=error.tensor, message=str(error))
    except (Exception, SystemExit) as error:
        if memory.is_out_of_memory(error):
            message = f"the kernel ran out of memory: {_headline(error)}"
            return result(status="oom", ran_out="kernel", message=message)
        hint = f"\n{_FORWARD_ONLY}" if call.in_backward and kernel.gradients is None else ""
        return result(status="fail", kind="error", message=_describe(error) + hint)
    if got.keys() <= {"out", "lse"}:
        problem = dataclasses.replace(problem, dout=None)
    return dataclasses.replace(_judge(kernel, problem, got, suspects), unchecked=call.unchecked)


def _judge(
    kernel: Kernel, problem: Problem, got: dict[str, Tensor], suspects: Sequence[Arithmetic]
) -> Result:
    measured, expectation = _measure(kernel, problem, got, kernel.arithmetic)
    result = partial(
        Result,
        kernel=kernel.name,
        case=problem.case,
        measurements=measured,
        empty_rows=bool(expectation.empty_rows.any()),
    )
    failing = [name for name, each in measured.items() if not each.passed]
    if not failing:
        if problem.keep is not None and (fault := dropout.rate_fault(problem)):
            return result(status="fail", kind="wrong", tensor="dropout", message=fault)
        if not measured["out"].informative:
            return result(status="uninformative", message="an all-zero output would have passed")
        return result(status="pass")

    def fits(arithmetic: Arithmetic, case: Case = problem.case) -> bool:
        again = _measure(kernel, dataclasses.replace(problem, case=case), got, arithmetic)[0]
        return all(each.passed for each in again.values())

    name, first = failing[0], measured[failing[0]]
    picture = heat_map(name, got[name], expectation.tensors[name], first.index)
    in_empty_row = name in ("out", "lse", "dq") and bool(expectation.empty_rows[first.index[:3]])
    del expectation  # each looser arithmetic makes another
    failure = partial(result, status="fail", tensor=name, heat_map=picture)
    lines = [explain(name, first)]
    if failing[1:]:
        lines.append(f"Also failing: {', '.join(failing[1:])}.")
    kind = "wrong" if math.isfinite(first.got) else "nan"
    if problem.case.alignment_matters and "align" not in kernel.keywords:
        other = next(each for each in ALIGNMENTS if each != kernel.align)
        if fits(kernel.arithmetic, problem.case.replace(align=other)):
            lines.append(
                f'The results fit the other alignment: @attncheck.kernel(align="{other}").'
            )
            return failure(kind=kind, message="\n".join(lines), misaligned=True)
    if in_empty_row and name != "lse":
        lines.append(_EMPTY_ROW)
    fitting: tuple[Arithmetic, ...] = ()
    if not in_empty_row and all(math.isfinite(measured[each].worst) for each in failing):
        fitting = precision.fitting(kernel.arithmetic, problem.case, fits, suspects)
    return failure(
        kind="imprecise" if fitting else kind,
        message="\n".join(lines),
        fits=fitting,
        in_empty_row=in_empty_row,
    )


def _measure(
    kernel: Kernel, problem: Problem, got: dict[str, Tensor], arithmetic: Arithmetic
) -> tuple[dict[str, Measurement], Expectation]:
    expectation = expect(problem, arithmetic)
    tensors, empty = dict(expectation.tensors), expectation.empty_rows
    if kernel.empty_lse is not None and problem.sink_logits is None:
        lse = tensors["lse"]
        declared = kernel.empty_lse * (math.log(2) if kernel.lse_base == "2" else 1)
        sigma = 2.0**-23 * abs(declared) if math.isfinite(declared) else 0
        tensors["lse"] = Expected(
            lse.value.masked_fill(empty, declared), lse.sigma.masked_fill(empty, sigma)
        )
    measured = {
        name: measure(name, got[name], expected, problem.case)
        for name, expected in tensors.items()
        if name in got
    }
    return measured, Expectation(tensors, empty)


def _has_empty_rows(problem: Problem) -> bool:
    visibility = Visibility(problem)
    blocks = (slice(start, start + 256) for start in range(0, problem.case.max_q, 256))
    return any(
        (visibility.queries_in_use[:, :, rows] & ~visibility.visible(rows).any(3, True)).any()
        for rows in blocks
    )


def _headline(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:400]}".removesuffix(": ")


def _describe(error: BaseException) -> str:
    """The exception, and the last line outside torch and this package's checks that it crossed."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = traceback.extract_tb(error.__traceback__)
    frames_outside = [frame for frame in frames if not frame.filename.startswith(ours)]
    if not frames_outside:
        return _headline(error)
    return (
        f"{_headline(error)}\nRaised at {frames_outside[-1].filename}:{frames_outside[-1].lineno}."
    )
