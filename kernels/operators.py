"""What a kernel of a family other than attention claims, from its signature and declarations."""

from collections.abc import Callable, Mapping
from typing import Any

from attncheck.kernels import configuration, keywords
from attncheck.kernels.serving import Read
from attncheck.reference.choices import Choices, describe
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.family import FAMILIES
from attncheck.reference.fields import choice, flag
from attncheck.reference.operators.contract import STRIDES, Contract

_DECLARATIONS = (
    *("op", "name", "dtypes", "strides", "accepts", "gradients", "arithmetic", "deterministic"),
    *("exempt", "devices", "cases_per_shape", "compiles_for", "cases_per_configuration"),
    "versions",
)
_OF_A_FIELD = {"head_dims": "head_dim", "value_dims": "value_dim", "gqa": "gqa"}


def require_own_declarations(op: str, given: Mapping[str, Any]) -> None:
    facts = FAMILIES[op].case.schema.facts
    own = {*_DECLARATIONS, *(name for name, field in _OF_A_FIELD.items() if field in facts)}
    for name in sorted(given.keys() - own):
        raise InputError(f"{name} is a declaration of op=attention, and not of op={op}")


def compiled_in(op: str) -> tuple[str, ...]:
    """Return the fields that `compiles_for` may name."""
    facts = FAMILIES[op].case.schema.facts
    return tuple(name for name in facts if name not in configuration.NEVER_COMPILED_IN)


def differentiable(op: str) -> list[str]:
    return [each.gradient_of for each in FAMILIES[op].results.values() if each.gradient_of]


def read_signature(op: str, function: Callable[..., Any]) -> keywords.Parameters:
    contract, parameters = _contract(op), keywords.parameters_of(function)
    operands = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    if len(operands) < (count := len(contract.operands)) or operands[0].name == "self":
        raise InputError(
            f"with op={op}, its signature must start with {', '.join(contract.operands)}"
        )
    rest = [x for x in parameters[count:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    named = frozenset(x.name for x in rest if x.name in contract.keywords)
    optional = frozenset(x.name for x in rest if x.default is not x.empty)
    for each in rest:
        if each.name in named and each.kind is each.POSITIONAL_ONLY:
            raise InputError(f"{each.name} is passed by name, but is positional-only")
        if each.name not in named | optional:
            keywords.require_own_keyword(each.name, op)
            raise unknown("keyword", each.name, contract.keywords)
    for name in sorted(named):
        for other, field in contract.keywords.items():
            if field == contract.keywords[name] and other not in named:
                raise InputError(f"it names {name}, so it also needs {other}")
    return keywords.Parameters(named, named & optional, (*sorted(optional - named),))


def claimed(
    op: str, parameters: keywords.Parameters, given: Mapping[str, Any], accepts: Choices, read: Read
) -> Choices:
    """Return the kernel's cases. `given` has the declarations that it makes itself."""
    contract, schema = _contract(op), FAMILIES[op].case.schema
    limits = {"dtype": given.get("dtypes", ("bf16", "fp16")), **contract.usual}
    is_contiguous = read("strides", choice("contiguous", "free", "any")) == "contiguous"
    limits["strides"] = STRIDES[:1] if is_contiguous else STRIDES
    limits |= {_OF_A_FIELD[x]: given[x] for x in ("head_dims", "value_dims") if given.get(x)}
    if "value_dim" in schema.facts and "value_dim" not in {*limits, *accepts.allowed}:
        limits["unequal_dims"] = False
    if not read("gqa", flag):
        limits["gqa"] = False
    for keyword, field in contract.keywords.items():
        off = schema.defaults.get(field, False)
        if keyword not in parameters.named:
            limits[field] = [off]
            wanted = accepts.allowed.get(field, (off,))
            if [*wanted[:2]] != [off] and not (field in contract.built_in and len(wanted) == 1):
                raise InputError(
                    f"it accepts {field} {describe(wanted)}, so it must name {keyword}"
                )
        elif field in contract.storage:
            limits[field] = [off] * (keyword in parameters.optional) + [contract.storage[field]]
    for field, (parent, when) in schema.qualifiers.items():  # such as final_grad without grad
        if parent in accepts.allowed and not any(map(when, accepts.allowed[parent])):
            limits[field] = [schema.defaults[field]]
    return Choices(limits, schema) | accepts


def _contract(op: str) -> Contract:
    contract = FAMILIES[op].contract
    assert contract is not None
    return contract
