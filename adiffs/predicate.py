"""Which cases an entry is about: a condition on each of some fields."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.family import SCHEMAS
from attncheck.reference.fields import flag, integer, real, write_value
from attncheck.suites import files

# What a predicate can test. Of several lengths it tests the longest.
FACTS = (*dict.fromkeys(name for schema in SCHEMAS for name in schema.facts), "empty_rows")
NUMERIC = {name for schema in SCHEMAS for name in schema.numeric}
_KEYS = ("min", "max", "modulo", "remainder", "not")
_ATTRIBUTES = [{"seq_q": "max_q", "seq_k": "max_k", "seq": "longest"}.get(x, x) for x in FACTS[:-1]]
_INDEX = {name: number for number, name in enumerate(FACTS)}

Facts = tuple[Any, ...]  # in the order of FACTS


def facts_of(case: BaseCase, empty_rows: bool) -> Facts:
    """Return the case's facts, with None for those of other families."""
    return (*[getattr(case, name, None) for name in _ATTRIBUTES], empty_rows)


@dataclass(frozen=True, kw_only=True)
class Condition:
    """Every part that is given must hold. `none` lies in no range."""

    values: tuple[Any, ...] | None = None
    low: float | None = None
    high: float | None = None
    modulo: int | None = None
    remainder: int = 0
    excluded: "Condition | None" = None

    def holds(self, value: Any) -> bool:
        if self.values is not None:
            return value in self.values
        if self.excluded is not None and self.excluded.holds(value):
            return False
        if value is None:
            return self.low is None and self.high is None and self.modulo is None
        return (
            (self.low is None or value >= self.low)
            and (self.high is None or value <= self.high)
            and (self.modulo is None or value % self.modulo == self.remainder)
        )

    def written(self) -> Any:
        """Return the condition as it stands in a file."""
        if self.values is not None:
            values = ["none" if each is None else each for each in self.values]
            return values[0] if len(values) == 1 else values
        remainder, excluded = self.remainder if self.modulo else None, self.excluded
        parts = self.low, self.high, self.modulo, remainder, excluded and excluded.written()
        return {key: part for key, part in zip(_KEYS, parts, strict=True) if part is not None}

    def __str__(self) -> str:
        if self.values is not None:
            return " or ".join(map(write_value, self.values))
        parts = []
        if self.low is not None and self.high is not None:
            parts.append(f"{self.low} to {self.high}")
        elif self.low is not None or self.high is not None:
            parts.append(f"{self.high} or less" if self.low is None else f"{self.low} or more")
        if self.modulo:
            multiple = f"a multiple of {self.modulo}"
            parts.append(f"{self.remainder} modulo {self.modulo}" if self.remainder else multiple)
        if self.excluded:
            parts.append(f"not {self.excluded}")
        return " and ".join(parts)


@dataclass(frozen=True)
class Predicate:
    conditions: Mapping[str, Condition]

    @classmethod
    def read(cls, given: object) -> "Predicate":
        conditions = {}
        for name, entry in files.table(given).items():
            if name not in FACTS:
                raise unknown("case field", name, FACTS)
            with about(name):
                conditions[name] = _read(name, entry)
        return cls(conditions)

    def holds(self, facts: Facts) -> bool:
        return all(each.holds(facts[_INDEX[name]]) for name, each in self.conditions.items())

    def written(self) -> dict[str, Any]:
        return {name: each.written() for name, each in self.conditions.items()}

    def __str__(self) -> str:
        parts = (f"{name} is {each}" for name, each in self.conditions.items())
        return ", ".join(parts) or "any case"


def _read(name: str, entry: object) -> Condition:
    if not isinstance(entry, dict):
        values = tuple(dict.fromkeys(_value(name, each) for each in files.listed(entry)))
        if not values or any(isinstance(each, tuple) for each in values):
            raise InputError(f"expected a value or a list of values, got {brief(entry)}")
        return Condition(values=values)
    for key in entry.keys() - _KEYS:
        raise unknown("key", key, _KEYS)
    if not entry:
        raise InputError(f"the table is empty; give some of {', '.join(_KEYS)}")
    if name not in NUMERIC and entry.keys() != {"not"}:
        raise InputError("only numbers have ranges; list the values instead")
    low, high = (_number(entry[key]) if key in entry else None for key in ("min", "max"))
    if low is not None and high is not None and low > high:
        raise InputError(f"min is {low} and max is {high}, so no case can match")
    if "remainder" in entry and "modulo" not in entry:
        raise InputError("remainder needs modulo")
    modulo = integer(2, 2**31)(entry["modulo"]) if "modulo" in entry else None
    remainder = integer(0, (modulo or 1) - 1)(entry.get("remainder", 0))
    excluded = _read(name, entry["not"]) if "not" in entry else None
    return Condition(low=low, high=high, modulo=modulo, remainder=remainder, excluded=excluded)


def _value(name: str, given: object) -> Any:
    """Read it as any family does that has such a value of that field."""
    *readers, last = [x.facts[name] for x in reversed(SCHEMAS) if name in x.facts] or [flag]
    for reader in readers:
        with contextlib.suppress(InputError):
            return reader(given)
    return last(given)


def _number(value: object) -> float:
    number: float = real(lambda _: True, "a number")(value)
    return int(number) if number.is_integer() else number
