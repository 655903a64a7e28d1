"""The declarations of serving features, as limits on a kernel's cases."""

from collections.abc import Callable, Mapping
from typing import Any

from attncheck.kernels.keywords import CLAIMABLE, Parameters
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, brief
from attncheck.reference.features import FEATURES
from attncheck.reference.features.feature import Limits
from attncheck.reference.features.serving import Serving
from attncheck.reference.fields import Reader, flag
from attncheck.reference.quantisation.record import read_quantised, records

Read = Callable[[str, Reader], Any]  # it reads one declaration, and names it in an error
_ALL_KEYWORDS = ["qkv:int8:zero:descale"]  # a kernel that takes any record needs what this one does
_AS_FIELDS = ("quantised", "rotary", "rotary_dtype", "out_dtype", "max_logit")


def read_function(value: object) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise InputError(f"expected a function, got {brief(value)}")
    return value


def declared_values(declared: Mapping[str, Any], read: Read) -> Choices:
    """Return the declarations that say which values a field of the same name may take."""

    def values(name: str) -> Reader:
        def each(given: object) -> list[Any]:
            listed = given if isinstance(given, list | tuple) else [given]
            return [Case.schema.readers[name](x) for x in listed]

        return each

    return Choices({x: read(x, values(x)) for x in _AS_FIELDS if declared[x] is not None})


def switched_on(claims: tuple[str, ...], *limits: Choices) -> set[str]:
    """Return the features whose optional parameters these declarations claim."""
    allowed = [pair for each in limits for pair in each.allowed.items()]
    named = {name for name, values in allowed if [*values[:2]] != [DEFAULTS.get(name)]}
    return named | {CLAIMABLE[each] for each in claims}


def limits_of(parameters: Parameters, values: Choices, accepts: Choices, read: Read) -> Choices:
    named, limits = parameters.named, Limits(values.allowed)
    for feature in (x for x in FEATURES if isinstance(x, Serving) and x.never_off):
        if next(iter(feature.keywords())) in parameters.optional:
            limits[feature.field] = (DEFAULTS[feature.field], *feature.never_off)
    if "rotary" in limits:
        limits["rotary"] = ("none", *limits["rotary"])
        if len({*limits["rotary"]}) > 2 and "rotary_interleaved" not in named:
            raise InputError("rotary: a kernel with both pairings must name rotary_interleaved")
    if read("padded_slots", flag):
        if "k_new" not in named:
            raise InputError("padded_slots needs k_new and v_new")
        limits["padded_slots"] = (False, True)
    limits |= {name: True for name in ("mask_mod", "score_mod") if read(name, read_function)}
    is_said = "quantised" in {*limits, *accepts.allowed, *named}
    if [*limits.get("quantised", ())] == ["none"]:  # only optional scales can then do without
        is_said = all(x in parameters.optional for x in named if x.endswith("_scales"))
    if not is_said and (scales := sorted(x for x in named if x.endswith("_scales"))):
        example = f'{{"{scales[0][0]}": attncheck.Quantised("int8", tokens=1)}}'
        raise InputError(f"it names {scales[0]}, so it must declare quantised={example}")
    return Choices(limits)


def with_records(choices: Choices, named: frozenset[str], *, has_fp8: bool) -> Choices:
    """Check that the kernel can be told its quantisations. `has_fp8` says that it declares FP8."""
    is_shared, texts, limits = not choices.allows("shared_kv", False), [], Limits()
    for text in choices.allowed.get("quantised", _ALL_KEYWORDS):
        found = dict(records(text))
        for name, record in found.items():
            needs = [f"{name}_scales"] * (not record.tail) + [f"{name}_descale"] * record.descale
            needs += [f"{name}_zero_points"] * record.has_zero_points
            if (lacking := [x for x in needs if x not in named]) and not (
                is_shared and name == "v"
            ):
                raise InputError(f"quantised: {name} is {record!r}, so it must name {lacking[0]}")
            if record.descale and not has_fp8:
                limits["fp8"] = "none"
        if "q" in found and not choices.allows("dtype", "bf16"):
            raise InputError(
                "a quantised q gives a bfloat16 output, so dtypes must include bfloat16"
            )
        texts.append(
            read_quantised({"v": found["k"], **found} if is_shared and "k" in found else found)
        )
    limits |= {"quantised": texts} if "quantised" in choices.allowed else {}
    return choices | Choices(limits)
