"""Reading the calls of a user's own function, whose parameters are those of a kernel."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor

from attncheck.kernels.adapters.entry_point import (
    Call,
    EntryPoint,
    Operand,
    Reading,
    without_dropout,
)
from attncheck.kernels.contract import Kernel
from attncheck.kernels.keywords import SYNONYMS
from attncheck.properties.captured.capture import SETTINGS, TENSOR_NAMES, read_settings
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, Unsupported, brief, unknown
from attncheck.reference.problem import Functions
from attncheck.reference.tensors import RESULTS
from attncheck.watching.interception import wrapped

Function = TypeVar("Function", bound=Callable[..., Any])

_TENSORS = [x for x in TENSOR_NAMES if x not in ("q", "k", "v", "dout", "keep", *RESULTS)]
_SETTINGS = [each for each in SETTINGS if each != "lse_base"]
# A library's sliding window may count the query's own key, or not.
_ALIASES = {x: y for x, y in SYNONYMS.items() if y != "window"}
_ALIASES |= {"is_causal": "causal", "attn_mask": "mask", "window_size": "window"}
_USUAL = Arithmetic()
_UNDECLARED = (
    "Declare any setting that the function has built in, as in @attncheck.watched(causal=True) or "
    "--function 'mine:attention causal=true'."
)
_HARMLESS = (
    *(
        "self",
        "cls",
        "seed",
        "num_splits",
        "max_seqlen_q",
        "max_seqlen_k",
        "enable_gqa",
        "out_dtype",
    ),
    *("return_lse", "return_max_logit", "cp_seqlens_k"),
)


@overload
def watched(function: Function, /, **declarations: Any) -> Function: ...
@overload
def watched(**declarations: Any) -> Callable[[Function], Function]: ...
def watched(function: Callable[..., Any] | None = None, /, **declarations: Any) -> Any:
    """Return the function with its calls shown to any watch. Outside one, it only forwards them.

    Its first three tensors are q, k and v, and its other parameters are read by their names in
    `assert_attention_close`. The declarations are `arithmetic`, `ignore` for parameters that do
    not change the result, and any setting that it has built in, such as `causal=True` or
    `layout="bshd"`.
    """
    if function is None:
        return partial(watched, **declarations)
    return wrapped(function, entry_point(function, declarations))


def declarations_of(words: Mapping[str, str]) -> dict[str, Any]:
    """Read the declarations that follow a function's name. An arithmetic is given by its fields."""
    of_arithmetic = [each.name for each in dataclasses.fields(Arithmetic)]
    for name in words.keys() - {"ignore", *_SETTINGS, *of_arithmetic}:
        raise unknown("declaration", name, ["ignore", *_SETTINGS, *of_arithmetic])
    found: dict[str, Any] = {
        x: y.split(",") if x in ("window", "ignore") else y for x, y in words.items()
    }
    if fields := {name: found.pop(name) for name in of_arithmetic if name in found}:
        found["arithmetic"] = Arithmetic(**fields)
    for name in found.keys() & Case.schema.readers.keys() - {"layout"}:
        found[name] = Case.schema.read(name, found[name])
    read_settings({name: found[name] for name in _SETTINGS if name in found})
    return found


def entry_point(function: Callable[..., Any], declarations: Mapping[str, Any]) -> EntryPoint:
    if not callable(function):
        raise InputError(f"only a function can be watched, got {brief(function)}")
    for name in declarations.keys() - {"arithmetic", "ignore", *_SETTINGS}:
        raise unknown("declaration", name, ["arithmetic", "ignore", *_SETTINGS])
    arithmetic, ignored = declarations.get("arithmetic"), declarations.get("ignore", ())
    if not isinstance(arithmetic, Arithmetic | None):
        raise InputError(f"arithmetic must be an attncheck.Arithmetic, got {brief(arithmetic)}")
    built_in = {name: declarations[name] for name in _SETTINGS if name in declarations}
    read_settings(built_in)
    unwrapped = inspect.unwrap(function, stop=lambda each: isinstance(each, Kernel))
    kernel = unwrapped if isinstance(unwrapped, Kernel) else None
    if kernel:
        built_in = {"layout": kernel.layout, "align": kernel.align} | built_in
        arithmetic = arithmetic or kernel.arithmetic
    name = str(getattr(function, "__name__", type(function).__name__))
    harmless = (*_HARMLESS, *([ignored] if isinstance(ignored, str) else ignored))
    return EntryPoint(
        name, partial(_read, name, built_in, arithmetic, harmless, kernel), is_users=True
    )


def _read(
    name: str,
    built_in: Mapping[str, Any],
    arithmetic: Arithmetic | None,
    harmless: Sequence[str],
    kernel: Kernel | None,
    call: Call,
) -> Reading:
    given = call.given
    first = [x for x, y in given.values.items() if isinstance(y, Tensor)][:3]
    if len(first) < 3:
        raise Unsupported("it was not given three tensors as q, k and v")
    given.ignore(*harmless)
    found = dict(built_in)
    for theirs in [*given.parameters, *given.values]:
        ours = _ALIASES.get(theirs, theirs)
        if ours in (*_TENSORS, *_SETTINGS) and theirs not in (*first, *harmless):
            found |= {} if (value := given.get(theirs)) is None else {ours: value}
    if "is_causal" in given.parameters:  # as in SDPA
        found.setdefault("align", "top_left")
    if isinstance(mask := found.get("mask"), Tensor) and mask.is_floating_point():
        found["bias"] = found.get("bias", 0) + found.pop("mask")
    for side in (x for x in "qk" if f"cu_seqlens_{x}" in found):  # a kernel may get both forms
        is_paged = side == "k" and "block_table" in found and "seqlens_k" in found
        found.pop(f"cu_seqlens_{side}" if is_paged else f"seqlens_{side}", None)
    if kernel:
        _require_usual_conventions(kernel, found)
    out = given.get("out")
    sources = [*map(given.get, first), call.out if out is None else out]
    is_cast = torch.is_autocast_enabled(sources[0].device.type)
    if is_cast and len({each.dtype for each in sources}) > 1 and sources[0].dtype == torch.float32:
        raise Unsupported("autocast rounded its inputs inside it; cast q, k and v before the call")
    inner = call.inner[0].arithmetic if len(call.inner) == 1 else _USUAL
    return Reading(
        backend=name,
        arithmetic=arithmetic or inner,
        operands=dict(zip(("q", "k", "v", "out"), map(Operand, sources), strict=True)),
        tensors={each: cast(Tensor, found[each]) for each in _TENSORS if each in found},
        settings={x: found[x] for x in _SETTINGS if x in found and x != "dropout_p"},
        functions=kernel.functions if kernel else Functions(),
        obstacle=without_dropout(found.get("dropout_p")),
        defines_empty_rows=kernel.empty_rows if kernel else True,
        advice=None if built_in else _UNDECLARED,
    )


def _require_usual_conventions(kernel: Kernel, found: Mapping[str, Any]) -> None:
    has_window = any(each is not None for each in found.get("window", ()))
    for declaration, is_unusual in {
        "op": kernel.op != "attention",
        "gqa": kernel.interleaved,
        "out_layout": kernel.out_layout not in (None, kernel.layout),
        "exclusive_window": kernel.exclusive_window != "none" and has_window,
        "scaled_sinks": kernel.scaled_sinks and "sink_logits" in found,
    }.items():
        if is_unusual:
            raise Unsupported(f"its declaration {declaration} is not read")
