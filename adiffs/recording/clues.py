"""The conditions that might describe some failures, and how much evidence each one needs.

A clue costs as many bits as it takes to pick it out among all the clues that could be tried. So
one that pays for itself is seldom an accident, although there are dozens of fields.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attncheck.adiffs.predicate import FACTS, NUMERIC, Condition, Predicate
from attncheck.reference.family import SCHEMAS

FIELD_BITS = 6.0
_VALUE_BITS = 3.0
_OBSCURE_BITS = 2.0  # for a field that only qualifies a feature, or that follows from others
_MODULI = (8, 16, 32, 64, 128, 256)
_TILED = ("seq_q", "seq_k", "head_dim", "value_dim", "seq", "dim")
_FEW = 8  # nearly any fault needs a few queries and keys, so that says little of this one
_OFF = {name: off for schema in SCHEMAS for name, off in schema.off.items()} | {"grad": False}
_SIZES = ("batch", "heads_kv", "seq_q", "seq_k", "head_dim", "heads_k", "seq", "dim")
_USUAL = {
    name: x.defaults[name]
    for x in SCHEMAS
    for name in ("dtype", "values", "decay", "beta")
    if name in x.defaults
}
_OBVIOUS = {*_OFF, *_SIZES, *_USUAL}


@dataclass(frozen=True)
class Clue:
    """One part of a condition."""

    fact: str
    condition: Condition
    bits: float = dataclasses.field(compare=False)


def cuts(fact: str, seen: list[Any]) -> Iterator[Clue]:
    """Yield clues that hold for some of these sorted values."""
    for value in seen if len(seen) <= 20 else ():
        yield one_of(fact, (value,))
        yield _none_of(fact, (value,))
    if fact in _OFF and not isinstance(seen[0], bool):
        yield _none_of(fact, (_OFF[fact],))
    numbers = [each for each in seen if each is not None] if fact in NUMERIC else []
    for bound in numbers[:: len(numbers) // 16 + 1] + numbers[-1:]:
        yield _at_least(fact, bound)
        yield _at_most(fact, bound)
    for modulo in _MODULI if fact in _TILED else ():
        yield from (_residue(fact, modulo, each) for each in (0, 1, modulo // 2))


def separating(fact: str, inside: list[Any], outside: list[Any]) -> Iterator[Clue]:
    """Yield clues that hold for all of `inside`. Both lists are sorted."""
    if len(inside) <= (8 if fact not in NUMERIC or fact.endswith("_dim") else 1):
        yield one_of(fact, tuple(inside))
    if isinstance(inside[0], bool):
        return
    if _OFF.get(fact, ()) in outside:
        yield _none_of(fact, (_OFF[fact],))
    if fact not in NUMERIC:
        yield _none_of(fact, tuple(outside))
        yield from (_none_of(fact, (value,)) for value in outside)
    elif None not in inside:
        numbers = [each for each in outside if each is not None]
        if below := [each for each in numbers if each < inside[0]]:
            yield _at_least(fact, _roundest(below[-1], inside[0]))
        if above := [each for each in numbers if each > inside[-1]]:
            yield _at_most(fact, _roundest(above[0], inside[-1]))
        for modulo in _MODULI if fact in _TILED else ():
            remainders = {each % modulo for each in inside}
            if len(remainders) == 1:
                yield _residue(fact, modulo, inside[0] % modulo)
            if 0 not in remainders:
                yield _clue(fact, 2 * _VALUE_BITS, excluded=Condition(modulo=modulo))


def plainest(values: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return what shrinking tries to make of each fact, given the sorted values of a run."""
    least = {name: values[name][0] for name in _SIZES if name in values}
    return {name: x for name, x in (_OFF | _USUAL | least).items() if x in values.get(name, ())}


def needed_for(fact: str, kept: Any) -> Clue | None:
    """Return what a fault needs, if shrinking could make this fact no plainer than `kept`."""
    if fact in _SIZES:
        return _at_least(fact, kept) if kept > _FEW or fact not in _TILED else None
    is_single = fact == "dtype" or isinstance(kept, bool)
    return one_of(fact, (kept,)) if is_single else _none_of(fact, ((_OFF | _USUAL)[fact],))


def predicate_of(clues: Iterable[Clue]) -> Predicate:
    conditions: dict[str, Condition] = {}
    for clue in sorted(clues, key=lambda each: FACTS.index(each.fact)):
        parts = {key: x for key, x in vars(clue.condition).items() if x != getattr(Condition, key)}
        conditions[clue.fact] = dataclasses.replace(conditions.get(clue.fact, Condition()), **parts)
    return Predicate(conditions)


def one_of(fact: str, values: tuple[Any, ...]) -> Clue:
    if values == (_OFF.get(fact, ()),):  # a fault seldom needs a feature to be off
        return _clue(fact, _VALUE_BITS, values=values)
    if fact == "dtype" or isinstance(values[0], bool):
        return _clue(fact, len(values) - 1, values=values)
    # A bound or an option is more often the cause than one number out of a wide range.
    return _clue(fact, _VALUE_BITS * (2 if fact in NUMERIC else 1) * len(values), values=values)


def _none_of(fact: str, values: tuple[Any, ...]) -> Clue:
    is_on = values == (_OFF.get(fact, ()),)
    bits = 0 if is_on else _VALUE_BITS * (1 + len(values))
    return _clue(fact, bits, excluded=Condition(values=values))


def _at_least(fact: str, bound: float) -> Clue:
    return _clue(fact, _VALUE_BITS, low=bound)


def _at_most(fact: str, bound: float) -> Clue:
    return _clue(fact, 2 * _VALUE_BITS, high=bound)


def _residue(fact: str, modulo: int, remainder: int) -> Clue:
    is_usual = remainder in (0, 1, modulo // 2, modulo - 1)
    return _clue(fact, _VALUE_BITS * (2 if is_usual else 3), modulo=modulo, remainder=remainder)


def _clue(fact: str, bits: float, **parts: Any) -> Clue:
    return Clue(
        fact, Condition(**parts), FIELD_BITS + bits + _OBSCURE_BITS * (fact not in _OBVIOUS)
    )


def _roundest(passes: float, fails: float) -> float:
    """Return a round bound between the two values, or else the one that fails."""
    if isinstance(fails, int):
        for bit in range(24, 2, -1):
            bound = fails >> bit << bit if passes < fails else -(-fails >> bit) << bit
            if min(passes, fails) < bound < max(passes, fails):
                return bound
    return fails
