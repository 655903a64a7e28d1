"""A kernel: a function, with what it declares about itself."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch

from attncheck.kernels import configuration, keywords, operators, serving
from attncheck.kernels.naming import Identity
from attncheck.reference import fields
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import DEFAULT_OP, BaseCase, Changes
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.family import FAMILIES, read_op, require_own_fields
from attncheck.reference.fields import Reader, choice, flag, integer, word
from attncheck.reference.formats import DTYPES, FP8_FORMATS, format_name
from attncheck.reference.problem import Functions
from attncheck.reference.tensors import DIFFERENTIABLE

Function = Callable[..., Any]
AnyCase = TypeVar("AnyCase", bound=BaseCase)

_ADOPTED = ("paging", "varlen", "page_layout", "fp8", "fp8_operands", "fp8_scale", "sink_dtype")
# A case that cannot have one of these stays without it, and is declined.
_ADOPTED_IF_POSSIBLE = (
    *("mask_mod", "score_mod", "quantised", "append", "rotary_dtype", "out_buffer", "out_dtype"),
    "max_logit",
)
_STRIDES = {
    "contiguous": ("contiguous",),
    "free": tuple(each for each in fields.LAYOUTS if each not in ("unaligned", "column_major")),
    "any": fields.LAYOUTS,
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
    lse_gradient: bool  # it promises to take a gradient of its LSE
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
    batch_invariant: str  # what a result's bits do not depend on: none, sequences or tokens
    rejects_bad_metadata: bool  # or it gives the right answer all the same
    cuda_graphs: bool
    out_layout: str | None  # if it is not that of the inputs
    functions: Functions
    exempt: tuple[str, ...]  # properties, or groups of them
    versions: Mapping[str, str]
    declarations: Mapping[str, Any]  # as they were given
    #: The `--kernel` value that finds it in a fresh process, where that is known.
    address: str | None = None
    #: For a registered name: the `file.py:function` or `module:function` that it stands for.
    source: str | None = None
    #: Other `--kernel` values that give the same function.
    aliases: tuple[str, ...] = ()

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

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.address, self.aliases, os.getcwd())

    def configuration(self, case: BaseCase) -> Choices:
        """Return the cases that need no other compilation than this one does."""
        return configuration.like(case, self.compiles_for, self.compiles_with)

    def adopt(self, case: AnyCase) -> AnyCase:
        """Return the case with the alignment and storage that it leaves open set to ours."""
        if not isinstance(case, Case):
            contract = FAMILIES[self.op].contract
            return self._with_ours(
                case, (*contract.built_in, *contract.storage) if contract else ()
            )
        if case.align is None and case.alignment_matters:
            case = case.replace(align=self.align)
        for field in (*_ADOPTED, *_ADOPTED_IF_POSSIBLE):
            left_open = case.uses(field) and getattr(case, field) == DEFAULTS[field]
            if left_open and not self.choices.allows(field, DEFAULTS[field]):
                with contextlib.suppress(*[InputError] * (field in _ADOPTED_IF_POSSIBLE)):
                    case = case.replace(**{field: self.choices.allowed[field][0]})
        return case

    def _with_ours(self, case: AnyCase, names: tuple[str, ...]) -> AnyCase:
        for name in (each for each in names if each in case.schema.defaults):
            default = case.schema.defaults[name]
            if getattr(case, name) == default and not self.choices.allows(name, default):
                with contextlib.suppress(InputError):
                    case = case.replace(**{name: self.choices.allowed[name][0]})
        return case

    def require_family(self, op: str, what: str) -> None:
        """Raise `InputError` unless a case or a suite of that family can be given to the kernel."""
        if op != self.op:
            raise InputError(f"{self.name} is a kernel of op={self.op}, and {what} is of op={op}")

    def changed(self, case: AnyCase, changes: Changes) -> AnyCase | None:
        """Return the changed case if it is possible, new, and claimed by this kernel."""
        try:
            candidate = case.replace(**changes)
            if isinstance(candidate, Case) and candidate.align and not candidate.alignment_matters:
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
    """Declare what a function accepts and how it computes.

    `docs/kernels.md` describes each declaration: name, dtypes, head_dims, value_dims, layout,
    align, exclusive_window, gqa, scaled_sinks, sink_dtype, unequal_lengths, strides, accepts,
    gradients, lse_gradient, lse_base, empty_rows, empty_lse, arithmetic, deterministic,
    cuda_graphs, exempt, devices, cases_per_shape, compiles_for, compiles_with,
    cases_per_configuration and versions. `docs/serving.md` describes claims, mask_mod, score_mod,
    padded_slots, rotary, rotary_dtype, quantised, out_dtype, out_layout, max_logit,
    batch_invariant and rejects_bad_metadata. With `op`, it is of another family than attention.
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


def _arithmetic(value: object) -> Arithmetic:
    if isinstance(value, Mapping):
        return Arithmetic(**{word(key): each for key, each in value.items()})
    if not isinstance(value, Arithmetic):
        raise InputError(f"expected attncheck.Arithmetic(...), got {brief(value)}")
    return value


def _accepted(op: str, given: Any) -> Choices:
    """Read a table of fields, a predicate of a case, or a list of such tables and predicates."""
    parts = [given] if callable(given) or isinstance(given, Mapping) else list(given)
    tables = (x.items() if isinstance(x, Mapping) else [x] for x in parts if not callable(x))
    require_own_fields(entries := dict(itertools.chain(*tables)), op)
    choices = Choices(entries, FAMILIES[op].case.schema)
    choices.predicates = (*filter(callable, parts),)
    return choices


def _each(reader: Reader) -> Reader:
    """Return a reader of one value or several, which gives a tuple."""
    return lambda x: tuple(map(reader, [x] if isinstance(x, str | torch.dtype) else list(x)))


# Each declaration's default and, if it alone makes the `Kernel` field of its name, its reader.
_DECLARATIONS: dict[str, tuple[Any, Reader | None]] = {
    "op": (DEFAULT_OP, None),
    "dtypes": (("bf16", "fp16"), None),
    "head_dims": ((32, 64, 128), None),
    "value_dims": (None, None),
    "layout": ("bhsd", choice("bhsd", "bshd")),
    "align": ("bottom_right", None),
    "exclusive_window": ("none", choice("none", "left", "right", "both")),
    "gqa": (True, None),
    "scaled_sinks": (False, flag),
    "sink_dtype": ("fp32", None),
    "unequal_lengths": (True, None),
    "strides": ("free", None),
    "accepts": ({}, None),
    "gradients": (None, None),
    "lse_gradient": (False, flag),
    "lse_base": ("e", choice("e", "2")),
    "empty_rows": (True, flag),
    "empty_lse": (None, lambda value: None if value is None else float(value)),
    "arithmetic": (Arithmetic(), _arithmetic),
    "deterministic": (False, choice("none", "forward", "both", on="both")),
    "cuda_graphs": (False, flag),
    "exempt": ((), _each(word)),
    "devices": (("cpu", "cuda"), _each(choice("cpu", "cuda"))),
    "cases_per_shape": (1, integer(1, 1000)),
    "compiles_for": ((), None),
    "compiles_with": ((), _each(choice(*configuration.WHEN_ON))),
    "cases_per_configuration": (300, integer(1, 10**6)),
    "versions": ({}, lambda given: {word(k): str(v) for k, v in dict(given).items()}),
    "claims": ((), None),
    "mask_mod": (None, None),
    "score_mod": (None, None),
    "padded_slots": (False, None),
    "rotary": (None, None),
    "rotary_dtype": (None, None),
    "quantised": (None, None),
    "out_dtype": (None, None),
    "out_layout": (None, fields.optional(choice("bhsd", "bshd"))),
    "max_logit": (None, None),
    "batch_invariant": (False, choice("none", "sequences", "tokens", on="sequences")),
    "rejects_bad_metadata": (False, flag),
}
_DEFAULTS = {key: default for key, (default, _) in _DECLARATIONS.items()}
_READERS = {key: reader for key, (_, reader) in _DECLARATIONS.items() if reader}


def _inherited(function: Any) -> Mapping[str, Any]:
    """Return the declarations of a kernel that lies under decorators or partials."""
    while function is not None and not isinstance(function, Kernel):
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)
    return {} if function is None else function.declarations


def _declare(function: Function, name: str, declarations: dict[str, Any]) -> Kernel:
    declared = _DEFAULTS | declarations

    def read(key: str, reader: Reader) -> Any:
        try:
            return reader(declared[key])
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}: {error}") from None

    if (op := read("op", read_op)) == DEFAULT_OP:
        parameters, choices = _of_attention(function, declared, read)
        compiled_in = configuration.FIELDS
        differentiable = [*DIFFERENTIABLE[:3], *parameters.named & {*DIFFERENTIABLE}]
    else:
        operators.require_own_declarations(op, declarations)
        parameters = operators.read_signature(op, function)
        accepts = read("accepts", functools.partial(_accepted, op))
        choices = operators.claimed(op, parameters, declarations, accepts, read)
        compiled_in, differentiable = operators.compiled_in(op), operators.differentiable(op)
    has_gradients = declared["gradients"] is not None
    return Kernel(
        function=function,
        name=name,
        keywords=parameters.named,
        unused_parameters=parameters.unused,
        functions=Functions(declared["mask_mod"], declared["score_mod"]),
        choices=choices,
        align=read("align", choice(*fields.ALIGNMENTS)),
        gradients=read("gradients", _each(choice(*differentiable))) if has_gradients else None,
        interleaved=word(declarations.get("gqa")) == "interleaved",
        compiles_for=read("compiles_for", _each(choice(*compiled_in))),
        declarations=declarations,
        **{key: read(key, _READERS[key]) for key in Kernel.__annotations__ if key in _READERS},
    )


def _of_attention(
    function: Function, declared: dict[str, Any], read: serving.Read
) -> tuple[keywords.Parameters, Choices]:
    accepts, values = (
        read("accepts", functools.partial(_accepted, DEFAULT_OP)),
        serving.declared_values(declared, read),
    )
    claims = read("claims", _each(choice(*keywords.CLAIMABLE)))
    implied = ("k_new",) * read("padded_slots", fields.flag)
    switched_on = serving.switched_on((*claims, *implied), values, accepts)
    parameters = keywords.read_signature(function, switched_on)
    named = parameters.named
    for keyword in (each for each in claims if each not in named):
        raise InputError(f"claims: it has no parameter {keyword}")
    declared["gqa"] = word(declared["gqa"]) == "interleaved" or declared["gqa"]
    formats = read("dtypes", _each(format_name))
    fp8 = [each for each in formats if each in FP8_FORMATS]
    limits: dict[str, Any] = {
        "dtype": [each for each in formats if each in DTYPES] or (["bf16"] if fp8 else []),
        "head_dim": declared["head_dims"],
        **dict.fromkeys(fields.LAYOUT_FIELDS, _STRIDES[read("strides", choice(*_STRIDES))]),
        **{trait: False for trait in ("gqa", "unequal_lengths") if not read(trait, flag)},
    }
    if fp8:
        limits["fp8"] = fp8
    if "sink_logits" in named:
        limits["sink_dtype"] = read("sink_dtype", fields.read_sink_dtype)
        if limits["sink_dtype"] == "input" and read("scaled_sinks", flag):
            raise InputError("scaled_sinks needs sink_dtype=fp32, since 16 bits would round them")
    if "align" not in named:
        limits["align"] = read("align", choice(*fields.ALIGNMENTS))
    if declared["value_dims"] is not None:
        limits["value_dim"] = declared["value_dims"]
    elif "value_dim" not in accepts.allowed:
        limits["unequal_dims"] = False
    served = serving.limits_of(parameters, values, accepts, read)
    choices = keywords.claimed(named) | Choices(limits) | served | accepts
    choices = serving.with_records(choices, named, has_fp8=bool(fp8) or "fp8" in accepts.allowed)
    _reject_inexpressible(choices, keywords.expressible(named))
    return parameters, choices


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
