"""Judging tensors that a kernel gave somewhere else: in a model, or in another language."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from attncheck.api import not_passed
from attncheck.kernels import registry
from attncheck.properties.captured.again import on_a_kernel
from attncheck.properties.captured.capture import REQUIRED, SETTINGS, TENSOR_NAMES, read_settings
from attncheck.properties.captured.values import as_tensor
from attncheck.properties.captured.verdict import Comparison
from attncheck.properties.expectations import memory
from attncheck.properties.verdict import precision
from attncheck.properties.verdict.result import KINDS, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, Unavailable, brief
from attncheck.reference.fields import write_value
from attncheck.reference.wording import paragraph
from attncheck.running import text
from attncheck.running.report import Report
from attncheck.suites.workers import devices

Array = Tensor | ArrayLike

# Fields that name recipes for making tensors, and so say nothing of a user's.
_NOT_SHOWN = ("seed", "grad", "mask", "mask_dims", "bias", "bias_dims", "bias_dtype")


def assert_attention_close(
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    align: str = "bottom_right",
    sink_tokens: int = 0,
    sink_logits: Array | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    alibi_slopes: Array | None = None,
    dropout_p: float = 0.0,
    keep: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqlens_q: Array | None = None,
    seqlens_k: Array | None = None,
    block_table: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    layout: str = "bhsd",
    lse: Array | None = None,
    lse_base: str | int = "e",
    dout: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dbias: Array | None = None,
    dsink: Array | None = None,
    arithmetic: Arithmetic | None = None,
    device: str | torch.device | None = None,
    raises: bool = True,
) -> Report:
    """Raise `CheckFailed` unless `out` is the attention of q, k and v, within the error budget.

    The keywords from `scale` to `v_descale` are those of a kernel, and `keep` is True for the
    weights that dropout kept. `lse` is checked if it is given, and so are the gradients, which need
    `dout`. Give the inputs in the dtype that the kernel read, since the budget follows from it.
    The reference runs on `device`: by default q's GPU, or else the CPU.

    A result that zeros would also have passed raises `CheckFailed` too. Tensors that do not make
    an attention problem raise `InputError`. With `raises=False`, only they raise.
    """
    given = dict(locals())
    __tracebackhide__ = True
    if arithmetic is not None and not isinstance(arithmetic, Arithmetic):
        raise InputError(f"arithmetic must be an attncheck.Arithmetic, got {brief(arithmetic)}")
    if device is None:
        device = q.device if isinstance(q, Tensor) and q.is_cuda else "cpu"
    arrays = {x: given[x] for x in TENSOR_NAMES if x in REQUIRED or given[x] is not None}
    settings = {name: given[name] for name in SETTINGS}
    try:
        report = compare(arrays, settings, arithmetic or Arithmetic(), devices.resolve(device))
    except (InputError, Unavailable) as error:
        raise InputError(str(error)) from None  # without this package's frames
    return report if report.passed else not_passed(report, raises)


def compare(
    arrays: Mapping[str, Any],
    settings: Mapping[str, Any],
    arithmetic: Arithmetic,
    device: torch.device,
    *,
    as_command: bool = False,
    notes: Sequence[str] = (),
) -> Report:
    """Return the report on tensors by name. Its advice names keywords, or options `as_command`."""
    spell = _as_option if as_command else as_keyword
    tensors = {name: as_tensor(name, each) for name, each in arrays.items()}
    try:
        result = Comparison(tensors, read_settings(settings), arithmetic, device, spell).verdict()
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        raise InputError(
            f"q is {tuple(tensors['q'].shape)} and k is {tuple(tensors['k'].shape)}, which is too "
            f"large for the memory of {device}; give fewer sequences or heads at a time"
        ) from None

    read_as = f"Read as: {_described(cast(Case, result.case), tensors)}"
    lines = [read_as, *explanation(result, arithmetic, spell, notes)]
    return Report.of(result, paragraph(_headline(result), lines))


def compare_kernel(
    kernel: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], device: torch.device
) -> Report:
    """Return the report on what a kernel makes of the inputs among those tensors."""
    found = registry.resolve(kernel, device)
    found.require_family("attention", "a saved call")
    registry.require_device(found, device)
    result = on_a_kernel(found, tensors, read_settings(settings), device)
    read_as = _described(cast(Case, result.case), tensors)
    verdict = text.verdict(found, result, ()).replace(f"Case: {result.case}", f"Read as: {read_as}")
    return Report.of(result, verdict)


def explanation(
    result: Result, arithmetic: Arithmetic, spell: Callable[[str, Any], str], notes: Sequence[str]
) -> list[str]:
    """Return the lines under a verdict's headline."""
    lines = [*filter(None, [result.message])]
    if result.fits:
        matches = ", or ".join(precision.described(arithmetic, each) for each in result.fits)
        lines += [
            f"The errors match {matches}.",
            "A small fault, such as a scale that is slightly off, can look the same.",
            "If the kernel is meant to compute so, declare it:",
            *(f"  {spell('arithmetic', each)}" for each in result.fits),
        ]
    return [*lines, *notes, "", text.errors_table(result.measurements)]


def _headline(result: Result) -> str:
    if result.failed:
        return f"FAIL {result.worst_tensor}: {KINDS[str(result.kind)]}"
    checked = f"{result.status.upper()} {', '.join(result.measurements)}"
    if result.status != "pass":
        return checked
    return f"{checked}: the closest used {result.load:.0%} of its limit"


def _described(case: Case, tensors: Mapping[str, Tensor]) -> str:
    items = []
    for name, value in case.written().items():
        if name not in _NOT_SHOWN and (name != "align" or case.alignment_matters):
            many = isinstance(value, tuple) and len(value) > 8
            items.append(f"{name}={write_value((*value[:8], '...') if many else value)}")
    shapes = {name: tuple(tensors[name].shape) for name in ("mask", "bias") if name in tensors}
    return " ".join([*items, *(f"{name}=({write_value(x)})" for name, x in shapes.items())])


def as_keyword(name: str, value: Any) -> str:
    prefix = "attncheck." if isinstance(value, Arithmetic) else ""
    return f"{name}={prefix}{value!r}".replace("'", '"')


def _as_option(name: str, value: Any) -> str:
    option = name.replace("_", "-")
    if isinstance(value, Arithmetic):
        return " ".join(f"--{option} {x}={write_value(y)}" for x, y in value.departures().items())
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option} {value}"
