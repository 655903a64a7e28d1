"""Sets of cases, described field by field. Kernels and suites both speak in these."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from attncheck.reference.base_case import BaseCase, Schema
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import integer, word, write_value

Allowed = Sequence[Any]  # a tuple of values, or a range
Predicate = Callable[[Any], object]  # of a case
PREDICATE_IS_FALSE = "its predicate in accepts is false"


class Choices:
    """The values that some fields and traits may take. Those not named may take any.

    Each entry is one value, a list, a `range`, or `{"min": a, "max": b, "step": c}`.
    """

    def __init__(
        self, entries: Mapping[str, Any] | None = None, schema: Schema = Case.schema
    ) -> None:
        self.schema = schema
        self.allowed: dict[str, Allowed] = {}
        self.predicates: tuple[Predicate, ...] = ()  # each must hold too
        for key, entry in (entries or {}).items():
            field = word(key)
            if field not in (known := (*schema.readers, *schema.traits)):
                raise unknown("case field", key, known)
            if field in self.allowed:
                raise InputError(f"{field} is given twice")
            self.allowed[field] = _read(schema, field, entry)

    def __and__(self, other: "Choices") -> "Choices":
        """Return what both allow. A field may be left with no value at all."""
        both = self | other
        for field in self.allowed.keys() & other.allowed.keys():
            both.allowed[field] = _common(self.allowed[field], other.allowed[field])
        return both

    def __or__(self, other: "Choices") -> "Choices":
        """Return these choices, with the other's entries in place of ours."""
        merged = Choices(schema=other.schema)
        merged.allowed = self.allowed | other.allowed
        merged.predicates = self.predicates + other.predicates
        return merged

    def without(self, fields: Iterable[str] = ()) -> "Choices":
        """Return these choices with no predicate, and no limit on those fields."""
        rest = Choices(schema=self.schema)
        rest.allowed = {name: x for name, x in self.allowed.items() if name not in {*fields}}
        return rest

    def written(self) -> dict[str, Any]:
        """Return every field and trait as JSON that the constructor reads, or None for any."""
        found: dict[str, Any] = dict.fromkeys([*self.schema.readers, *self.schema.traits])
        for field, allowed in self.allowed.items():
            if isinstance(allowed, range) and allowed:
                found[field] = {"min": allowed[0], "max": allowed[-1], "step": allowed.step}
            else:
                found[field] = [*map(write_value, allowed)]
        return found

    def allows(self, field: str, value: Any) -> bool:
        allowed = self.allowed.get(field)
        if isinstance(allowed, range) and not isinstance(value, int):
            return False  # `in` would walk the whole range
        return allowed is None or value in allowed

    def among(self, field: str, values: Iterable[Any]) -> list[Any]:
        if (allowed := self.allowed.get(field)) is None:
            return list(values)
        if isinstance(allowed, range):
            return [value for value in values if isinstance(value, int) and value in allowed]
        return [value for value in values if value in allowed]

    def refusal(self, case: BaseCase, only: str | None = None) -> str | None:
        """Return why the case is not in the set, or None. `only` limits that to one field."""
        for field, allowed in self.allowed.items():
            if only not in (None, field):
                continue
            value = getattr(case, field, None)
            for each in value if isinstance(value, tuple) else (value,):
                if not self.allows(field, each) and case.depends_on(field):
                    return f"{field}={write_value(each)} is not among {describe(allowed)}"
        if only is None and not all(_holds(each, case) for each in self.predicates):
            return PREDICATE_IS_FALSE
        return None


def _holds(predicate: Predicate, case: BaseCase) -> bool:
    try:
        verdict = predicate(case)
    except Exception as error:
        what = f"raised {type(error).__name__}: {error}"
    else:
        if verdict is not None:
            return bool(verdict)
        what = "returned None, and neither True nor False"
    name = getattr(predicate, "__name__", type(predicate).__name__)
    raise InputError(f"accepts: on {case}, the predicate {name} {what}")


def describe(allowed: Allowed) -> str:
    if isinstance(allowed, range) and len(allowed) > 2:
        step = f" in steps of {allowed.step}" if allowed.step > 1 else ""
        return f"{allowed[0]} to {allowed[-1]}{step}"
    return f"[{', '.join(map(write_value, allowed))}]"


def _read(schema: Schema, field: str, entry: Any) -> Allowed:
    if isinstance(entry, Mapping):
        bounds = {word(key): value for key, value in entry.items()}
        for key in bounds.keys() - {"min", "max", "step"}:
            raise unknown(f"key in the range of {field}:", key, ["min", "max", "step"])
        if not {"min", "max"} <= bounds.keys():
            raise InputError(f"{field}: a range needs both min and max")
        low, high = (_whole(schema, field, bounds[key]) for key in ("min", "max"))
        with about(f"{field}: step"):
            step = integer(1, 2**31)(bounds.get("step", 1))
        entry = range(low, high + 1, step)
    if isinstance(entry, range):
        allowed: Allowed = entry if entry.step > 0 else entry[::-1]
        for end in (*allowed[:1], *allowed[-1:]):
            _whole(schema, field, end)
    else:
        listed = entry if isinstance(entry, Iterable) and not isinstance(entry, str) else [entry]
        allowed = tuple(dict.fromkeys(schema.read(field, each) for each in listed))
        if any(isinstance(each, tuple) for each in allowed):
            raise InputError(f"{field}: list single lengths, got {brief(entry)}")
    if not allowed:
        raise InputError(f"{field}: there is no value to choose from")
    return allowed


def _whole(schema: Schema, field: str, value: object) -> int:
    number = schema.read(field, value)
    if type(number) is not int:
        raise InputError(f"{field}: only whole numbers have ranges; list the values instead")
    return number


def _common(first: Allowed, second: Allowed) -> Allowed:
    if isinstance(first, range) and isinstance(second, range):
        if not first or not second:
            return ()
        high = min(first[-1], second[-1])
        skipped = max(0, -((first.start - second.start) // first.step))
        # The common values repeat within `second.step` steps of the first range.
        shared = [each for each in first[skipped:][: 2 * second.step] if each in second]
        return range(shared[0], high + 1, shared[1] - shared[0]) if len(shared) > 1 else (*shared,)
    if isinstance(first, range):
        first, second = second, first
    whole_only = isinstance(second, range)
    return tuple(x for x in first if (isinstance(x, int) or not whole_only) and x in second)
