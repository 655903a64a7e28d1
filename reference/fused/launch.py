"""Launching the kernels for the values and the whole budget."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy
import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.attention.values import Attention
from attncheck.reference.fused.approximate import INTERPRETED
from attncheck.reference.fused.arguments import Form, Scales
from attncheck.reference.fused.job import has_extras, job_of, tables
from attncheck.reference.fused.shapes import TILE, depth_for, form_of, whole

# Triton's own lookup inspects every argument, which takes longer than a small case's kernels run.
_COMPILED: dict[object, Any] = {}


class Launcher:
    """It launches the kernels on one problem. They give float64 values until `for_budget`."""

    def __init__(self, attention: Attention) -> None:
        self._attention, self._device = attention, attention.q.device
        problem, case = attention.problem, attention.case
        self._case, widest = case, max(case.head_dim, case.value_dim)
        self._depth = depth_for(widest, self._device)
        self._width = whole(widest, self._depth)

        self._extras = has_extras(problem)
        self._job = job_of(problem, self._operands(torch.float64), self._depth)[0]
        self._budget: dict[str, bool] = {}

    def for_budget(self, *, rounded_operands: bool) -> None:
        """Make later launches give the budget's float32 sums. Only 16-bit operands stay narrow."""
        case, job, is_fp32 = self._case, self._job, self._case.dtype == "fp32"
        self._budget = {"budget": True, "rounded_operands": rounded_operands, "fp32": is_fp32}
        if not is_fp32 and case.fp8 == "none":
            dtype = torch.float32 if INTERPRETED else self._attention.problem.q.dtype
            job = job._replace(**self._operands(dtype))
        scales = Scales(*torch.stack(job.scales).float())
        self._job = job._replace(slopes=job.slopes.float(), scales=scales)

    def table(self, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
        return tables(self._device, (numbers, dtype))[0]

    def per_row(self, numbers: Tensor, rows: int | None = None) -> Tensor:
        """Lay out (batch, heads, rows, 1) as the kernels read it. It may be broadcast by rows."""
        rows = rows or numbers.shape[2]
        numbers = numbers[..., 0].expand(-1, -1, rows).to(self._dtype)
        return pad(numbers, (0, whole(rows, TILE) - rows)).contiguous()

    def sweep(
        self, kernel: Any, result: str, *arguments: Any, sums: int = 1, totals: int = 0
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the kernel's sums, like `result` for each query head, and its totals by row."""
        case, flags = self._case, {"extras": self._extras, **self._budget}
        form = form_of(result, self._width, self._depth, self._job.q, **flags)
        rows, dim = case.max_k if form.by_keys else case.max_q, case.head_dim
        if result in ("out", "dv"):
            dim = case.value_dim
        shape = (case.batch, case.heads_q, whole(rows, TILE))
        programs = shape[0] * shape[1] * shape[2] // form.own
        new = self._attention.q.new_empty
        per_row = tuple(new(shape, dtype=self._dtype) for _ in range(totals))
        if result == "dbias":
            found = tuple(new(self._job.bias.pointer.shape).zero_() for _ in range(sums))
        else:
            found = tuple(new((*shape, self._width), dtype=self._dtype) for _ in range(sums))
            programs *= self._width // form.columns
        with torch.cuda.device_of(self._attention.q):
            run(kernel, programs, (self._job, *arguments, found, per_row), form)
        if result == "dbias":
            return list(found), []
        return [x[:, :, :rows, :dim] for x in found], [x[:, :, :rows, None] for x in per_row]

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self._budget else torch.float64

    def _operands(self, dtype: torch.dtype) -> dict[str, Any]:
        attention = self._attention
        operands: dict[str, Tensor] = {}
        for name in ("q", "k", "v", "dout"):
            if (operand := getattr(attention, name)) is None:
                operands[name] = operands["q"]
                continue
            spare = (0, self._width - operand.shape[3], 0, -operand.shape[2] % TILE)
            operand = operand.to(dtype)
            operands[name] = (pad(operand, spare) if any(spare) else operand).contiguous()
        return operands


def run(kernel: Any, programs: int, arguments: tuple[Any, ...], form: Form) -> None:
    # The job's Q has the type of every operand, and all its pointers are aligned.
    key = kernel.__module__, kernel.__name__, form, arguments[0].q.dtype, arguments[0].q.device
    _launch(kernel, (programs,), arguments, options(form), key)


def run_simple(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    """Launch a kernel whose arguments are tensors, and integers that it is not compiled for."""
    kinds = (x.dtype if isinstance(x, Tensor) else -(2**31) <= x < 2**31 for x in arguments)
    _launch(kernel, grid, arguments, {}, (kernel.__name__, arguments[0].device, *kinds))


def _launch(
    kernel: Any,
    grid: tuple[int, ...],
    arguments: tuple[Any, ...],
    given: dict[str, Any],
    key: object,
) -> None:
    """Launch a kernel. Nothing but the `key` may tell two of its compilations apart."""
    if compiled := _COMPILED.get(key):
        compiled[(*grid, 1, 1)[:3]](*arguments, *(given[x] for x in given.keys() & {"form"}))
        return
    with numpy.errstate(all="ignore"):  # the interpreter warns of what a GPU does silently
        compiled = kernel[grid](*arguments, **given)
    if not (INTERPRETED or torch.version.hip):  # there, Triton tells tensors under 2 GiB apart too
        _COMPILED[key] = compiled


@cache
def options(form: Form) -> dict[str, Any]:
    return {
        "form": Form(*map(tl.constexpr, form)),
        "num_warps": form.warps,
        "num_stages": form.stages,
        # Fused, `product * scale - top` would not be 0 for the row's largest score.
        "enable_fp_fusion": form.budget,
    }
