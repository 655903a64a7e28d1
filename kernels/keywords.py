"""The keywords of the kernel contract, and the cases that a set of them lays claim to."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from attncheck.reference.base_case import DEFAULT_OP
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.family import FAMILIES
from attncheck.reference.features import BY_FIELD, FEATURES

# A keyword is of no use without one from each of its groups of companions.
KEYWORDS = {name: needs for feature in FEATURES for name, needs in feature.keywords().items()}
#: Released kernels may have optional parameters of these names, which mean something else.
CLAIMABLE = {name: x.field for x in FEATURES if x.needs_claim for name in x.keywords()}
# Libraries' names whose nearest keyword by spelling is the wrong one.
SYNONYMS = {
    **dict.fromkeys(("softmax_scale", "sm_scale"), "scale"),
    **dict.fromkeys(("logits_soft_cap", "logit_cap"), "softcap"),
    **dict.fromkeys(("cache_seqlens", "seqused_k"), "seqlens_k"),
    **dict.fromkeys(("sinks", "s_aux"), "sink_logits"),
    "sliding_window": "window",
    "page_table": "block_table",
}


class Parameters(NamedTuple):
    named: frozenset[str]  # the keywords that it claims
    optional: frozenset[str]  # those of them that have a default
    unused: tuple[str, ...]  # its other optional parameters


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError("its signature cannot be read; wrap it in a Python function") from None


def require_own_keyword(name: str, op: str) -> None:
    """Raise `InputError` if a parameter that this family lacks is another family's."""
    for other, (*_, contract) in FAMILIES.items():
        if other != op and name in (
            (*contract.operands, *contract.keywords) if contract else KEYWORDS
        ):
            raise InputError(
                f"{name} is a parameter of op={other}, and not of op={op}. If that is the kernel's "
                f'family, declare @attncheck.kernel(op="{other}")'
            )


def read_signature(function: Callable[..., Any], declared: Collection[str] = ()) -> Parameters:
    """Return what `function` names. `declared` has the fields that its declarations switch on."""
    parameters = parameters_of(function)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    operands = positional[:3]
    if len(operands) < 3 or operands[0].name == "self":
        for each in operands if [x.name for x in operands[:1]] != ["q"] else ():
            require_own_keyword(each.name, DEFAULT_OP)
        # Behind a bare *args there may be features, which would then never be drawn.
        raise InputError(
            "its signature must start with q, k and v, and name its features; wrap it in a "
            "function such as `def attention(q, k, v, *, scale, causal)`"
        )
    named, unused = set(), []
    optional = {p.name for p in parameters if p.default is not p.empty}
    required = (p.name for p in parameters[len(operands) :] if p.name not in optional)
    claims = {*declared, *map(CLAIMABLE.get, required)}
    unclaimed = {name for name, field in CLAIMABLE.items() if field not in claims}
    for parameter in parameters[len(operands) :]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name in KEYWORDS.keys() - unclaimed:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(f"{parameter.name} is passed by name, but is positional-only")
            named.add(parameter.name)
        elif parameter.default is parameter.empty:
            if meant := SYNONYMS.get(parameter.name):
                raise InputError(f"unknown keyword {parameter.name!r}; did you mean {meant}?")
            require_own_keyword(parameter.name, DEFAULT_OP)
            raise unknown("keyword", parameter.name, KEYWORDS)
        else:
            unused.append(parameter.name)
    for keyword in sorted(named):
        for group in KEYWORDS[keyword]:
            if not named.intersection(group):
                raise InputError(f"it names {keyword}, so it also needs {' or '.join(group)}")
    return Parameters(frozenset(named), frozenset(named & optional), tuple(unused))


def expressible(named: frozenset[str]) -> Choices:
    """Return every case that can be told to a kernel with these keywords."""
    limits = {x: y for feature in FEATURES for x, y in feature.expressible(named).items()}
    # Refusals and fitted cases follow this order, in which `ragged_q` comes just before FP8.
    order = sorted(limits, key=lambda field: (field.startswith("fp8"), field == "ragged_q"))
    return Choices({field: limits[field] for field in order})


def claimed(named: frozenset[str]) -> Choices:
    """Return what those keywords claim unless the kernel says otherwise. Storage is never off."""
    limits = {x: y for feature in BY_FIELD.values() for x, y in feature.claimed(named).items()}
    return expressible(named) | Choices(limits)
