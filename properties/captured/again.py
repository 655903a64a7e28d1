"""Giving captured inputs to a kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.captured.capture import capture
from attncheck.properties.check import Setup, check_case
from attncheck.properties.selection import VALUES_ONLY
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case
from attncheck.reference.tensors import RESULTS


def on_a_kernel(
    kernel: Kernel, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], device: torch.device
) -> Result:
    """Judge the kernel's own results on those inputs, which it gets in its own form of storage."""
    inputs = {name: each for name, each in tensors.items() if name not in RESULTS}
    q, v = inputs["q"], inputs["v"]
    unused = {"out": torch.zeros(*q.shape[:-1], v.shape[-1])}
    unused |= {"dq": torch.zeros(q.shape)} if "dout" in inputs else {}
    problem = capture(inputs | unused, settings, device).problem
    case = _as_it_claims(kernel, problem.case)
    return check_case(
        Setup(kernel, device), case, dataclasses.replace(VALUES_ONLY, diagnose=True), problem
    )


def plainly(case: Case, scale_within: float) -> Case:
    """Return the case without what only spells out a default, as a model's calls often do."""
    changes: dict[str, Any] = {}
    if not case.alignment_matters:
        changes["align"] = None
    if abs(case.softmax_scale * case.head_dim**0.5 - 1) < scale_within:
        changes["scale"] = None
    if case.bias_dtype == case.dtype:
        changes["bias_dtype"] = "input"
    return case.replace(**changes)


def _as_it_claims(kernel: Kernel, case: Case) -> Case:
    """Return the same attention, in the words that the kernel is most likely to claim."""
    case = plainly(case, 2**-24).replace(paging="none", page_size=Case.page_size)
    forms = kernel.choices.among("varlen", ("none", "padded", "packed", "strided"))
    is_ragged = isinstance(case.seq_k, tuple) or case.ragged_q
    return case.replace(
        varlen=next((x for x in forms if x != "none" or not is_ragged), case.varlen)
    )
