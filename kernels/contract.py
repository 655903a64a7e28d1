"""A kernel: a function, with what it declares about itself."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch

from attncheck.kernels import configuration, keywords
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase, Changes
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import (
    ALIGNMENTS,
    LAYOUT_FIELDS,
    LAYOUTS,
    choice,
    flag,
    integer,
    word,
)
from attncheck.reference.formats import DTYPES, FP8_FORMATS, format_name
from attncheck.reference.tensors import DIFFERENTIABLE

Function = Callable[..., Any]
AnyCase = TypeVar("AnyCase", bound=BaseCase)

_STRIDES = {
    "contiguous": ("contiguous",),
    "free": tuple(each for each in LAYOUTS if each not in ("unaligned", "column_major")),
    "any": LAYOUTS,
}


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """What `@kernel` makes of a function. Calling it calls the function."""

    function: Function
    name: str
    keywords: frozenset[str]
    unused_parameters: tuple[str, ...]
    choices: Choices
    layout: str
    align: str
    lse_base: str
    empty_lse: float | None
    empty_rows: bool
    gradients: tuple[str, ...] | None
    arithmetic: Arithmetic
    devices: tuple[str, ...]
    cases_per_shape: int
    compiles_for: tuple[str, ...]  # fields, for each value of which it compiles again
    compiles_with: tuple[str, ...]  # features, for whose presence it does
    cases_per_configuration: int
    interleaved: bool  # query head h uses KV head h % heads_kv
    exclusive_window: str  # the sides whose bound is itself hidden
    scaled_sinks: bool
    deterministic: str  # the passes that give the same bits each time: none, forward or both
    cuda_graphs: bool
    exempt: tuple[str, ...]  # properties, or groups of them
    versions: Mapping[str, str]
    declarations: Mapping[str, Any]  # as they were given
    #: The `--kernel` value that finds it in a fresh process, where that is known.
    address: str | None = None
    #: For a registered name: the `file.py:function` or `module:function` that it stands for.
    source: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def __wrapped__(self) -> Function:
        """Through this, a decorator or a `partial` around the kernel keeps its signature."""
        return self.function

    @property
    def op(self) -> str:
        """The name of its family."""
        return self.choices.schema.op

    def configuration(self, case: BaseCase) -> Choices:
        """Return the cases that need no other compilation than this one does."""
        return configuration.like(case, self.compiles_for, self.compiles_with)

    def adopt(self, case: AnyCase) -> AnyCase:
        """Return the case with the alignment and storage that it leaves open set to ours."""
        if not isinstance(case, Case):
            return case
        if case.align is None and case.alignment_matters:
            case = case.replace(align=self.align)
        for field in ("paging", "varlen", "page_layout", "fp8", "fp8_operands", "fp8_scale"):
            left_open = case.uses(field) and getattr(case, field) == DEFAULTS[field]
            if left_open and not self.choices.allows(field, DEFAULTS[field]):
                case = case.replace(**{field: self.choices.allowed[field][0]})
        return case

    def changed(self, case: AnyCase, changes: Changes) -> AnyCase | None:
        """Return the changed case if it is possible, new, and claimed by this kernel."""
        try:
            candidate = case.replace(**changes)
            if isinstance(candidate, Case) and not candidate.alignment_matters:
                candidate = candidate.replace(align=None)
            candidate = self.adopt(candidate)
        except InputError:
            return None
        return None if candidate == case or self.choices.refusal(candidate) else candidate


@overload
def kernel(function: Function, /, **declarations: Any) -> Kernel: ...
@overload
def kernel(**declarations: Any) -> Callable[[Function], Kernel]: ...
def kernel(
    function: Function | None = None, /, **declarations: Any
) -> Kernel | Callable[[Function], Kernel]:
    """Declare what an attention function accepts and how it computes.

    `docs/kernels.md` describes each declaration: name, dtypes, head_dims, value_dims, layout,
    align, exclusive_window, gqa, scaled_sinks, unequal_lengths, strides, accepts, gradients,
    lse_base, empty_rows, empty_lse, arithmetic, deterministic, cuda_graphs, exempt, devices,
    cases_per_shape, compiles_for, compiles_with, cases_per_configuration and versions.
    """
    if function is None:
        return lambda function: kernel(function, **declarations)
    if not callable(function):
        raise InputError(f"a kernel is a function, got {brief(function)}")
    if isinstance(function, Kernel) and not declarations:
        return function
    declarations = {**_inherited(function), **declarations}
    name = str(declarations.get("name", getattr(function, "__name__", type(function).__name__)))
    with about(f"kernel {name}"):
        for key in sorted(declarations.keys() - {*_DEFAULTS, "name"}):
            raise unknown("declaration", key, [*_DEFAULTS, "name"])
        return _declare(function, name, declarations)


_DEFAULTS: dict[str, Any] = {
    "dtypes": ("bf16", "fp16"),
    "head_dims": (32, 64, 128),
    "value_dims": None,
    "layout": "bhsd",
    "align": "bottom_right",
    "exclusive_window": "none",
    "gqa": True,
    "scaled_sinks": False,
    "unequal_lengths": True,
    "strides": "free",
    "accepts": {},
    "gradients": None,
    "lse_base": "e",
    "empty_rows": True,
    "empty_lse": None,
    "arithmetic": Arithmetic(),
    "deterministic": False,
    "cuda_graphs": False,
    "exempt": (),
    "devices": ("cpu", "cuda"),
    "cases_per_shape": 1,
    "compiles_for": (),
    "compiles_with": (),
    "cases_per_configuration": 300,
    "versions": {},
}


def _inherited(function: Any) -> Mapping[str, Any]:
    """Return the declarations of a kernel that lies under decorators or partials."""
    while function is not None and not isinstance(function, Kernel):
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)
    return {} if function is None else function.declarations


def _declare(function: Function, name: str, declarations: dict[str, Any]) -> Kernel:
    declared = _DEFAULTS | declarations

    def read(key: str, reader: Callable[[Any], Any]) -> Any:
        try:
            return reader(declared[key])
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}: {error}") from None

    def each_of(*names: str) -> Callable[[Any], tuple[str, ...]]:
        return lambda values: tuple(map(choice(*names), _listed(values)))

    named, unused = keywords.read_signature(function)
    align = read("align", choice(*ALIGNMENTS))
    gradients = None
    if declared["gradients"] is not None:
        gradients = read("gradients", each_of(*DIFFERENTIABLE[:3], *named & {*DIFFERENTIABLE}))

    interleaved = word(declared["gqa"]) == "interleaved"
    declared["gqa"] = interleaved or declared["gqa"]
    formats = read("dtypes", lambda values: [format_name(each) for each in _listed(values)])
    fp8 = [each for each in formats if each in FP8_FORMATS]
    limits: dict[str, Any] = {
        "dtype": [each for each in formats if each in DTYPES] or (["bf16"] if fp8 else []),
        "head_dim": declared["head_dims"],
        **dict.fromkeys(LAYOUT_FIELDS, _STRIDES[read("strides", choice(*_STRIDES))]),
        **{trait: False for trait in ("gqa", "unequal_lengths") if not read(trait, flag)},
    }
    if fp8:
        limits["fp8"] = fp8
    if "align" not in named:
        limits["align"] = align
    accepts = read("accepts", lambda entries: Choices(dict(entries)))
    if declared["value_dims"] is not None:
        limits["value_dim"] = declared["value_dims"]
    elif "value_dim" not in accepts.allowed:
        limits["unequal_dims"] = False
    choices = keywords.claimed(named) | Choices(limits) | accepts
    _reject_inexpressible(choices, keywords.expressible(named))

    return Kernel(
        function=function,
        name=name,
        keywords=named,
        unused_parameters=unused,
        choices=choices,
        layout=read("layout", choice("bhsd", "bshd")),
        align=align,
        lse_base=read("lse_base", choice("e", "2")),
        empty_lse=read("empty_lse", lambda value: None if value is None else float(value)),
        empty_rows=read("empty_rows", flag),
        gradients=gradients,
        arithmetic=read("arithmetic", _arithmetic),
        devices=read("devices", each_of("cpu", "cuda")),
        cases_per_shape=read("cases_per_shape", integer(1, 1000)),
        compiles_for=read("compiles_for", each_of(*configuration.FIELDS)),
        compiles_with=read("compiles_with", each_of(*configuration.WHEN_ON)),
        cases_per_configuration=read("cases_per_configuration", integer(1, 10**6)),
        interleaved=interleaved,
        exclusive_window=read("exclusive_window", choice("none", "left", "right", "both")),
        scaled_sinks=read("scaled_sinks", flag),
        deterministic=read("deterministic", choice("none", "forward", "both", on="both")),
        cuda_graphs=read("cuda_graphs", flag),
        exempt=read("exempt", lambda values: tuple(map(word, _listed(values)))),
        versions=read("versions", lambda given: {word(k): str(v) for k, v in dict(given).items()}),
        declarations=declarations,
    )


def _reject_inexpressible(choices: Choices, expressible: Choices) -> None:
    for field, possible in expressible.allowed.items():
        wanted = choices.allowed[field]
        if not all(expressible.allows(field, each) for each in wanted):
            raise InputError(
                f"it declares {field} {describe(wanted)}, but its keywords can only express "
                f"{describe(possible)}"
            )
    operands = choices.allowed.get("fp8_operands", ("kv",))
    if all("q" in each for each in operands) and not choices.allows("dtype", "bf16"):
        raise InputError("an FP8 q gives a bfloat16 output, so dtypes must include bfloat16")


def _arithmetic(value: object) -> Arithmetic:
    if isinstance(value, Mapping):
        return Arithmetic(**{word(key): each for key, each in value.items()})
    if not isinstance(value, Arithmetic):
        raise InputError(f"expected attncheck.Arithmetic(...), got {brief(value)}")
    return value


def _listed(values: Any) -> Iterable[Any]:
    return [values] if isinstance(values, str | torch.dtype) else list(values)
