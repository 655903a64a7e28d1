"""What steering knows of each path and boundary, and which of them still want cases."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from attncheck.properties.family import Checks
from attncheck.properties.signature.path import Path, Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase, features_of

CROSSINGS = 20  # tries to find the boundary of a branch that often goes either way
_RARE = 0.05  # of the drawn cases
# A rare path is due a few cases, and more if they bring it new features. Both numbers have doubled
# after so many drawn cases.
_FEW, _MORE, _DOUBLING = 2, 8, 150
_MOST_EXAMPLES, _MOST_REMEMBERED = 8, 50_000


class Example(NamedTuple):
    case: BaseCase
    signature: Signature
    price: float  # in usual cases


class Boundary(NamedTuple):
    """One side of the place at which a size turns onto a path."""

    axis: str
    size: int
    path: str
    is_on_it: bool


@dataclass
class Target:
    """A path, or a boundary."""

    path: Path
    fields: tuple[str, ...] = ()  # those that hold a boundary's size
    is_minor: bool = False  # it is a boundary between two common paths
    examples: list[Example] = field(default_factory=list)
    price: float = math.inf  # of the cheapest example that it has had
    drawn: int = 0  # cases that took it by chance
    tested: int = 0
    features: set[tuple[str, object]] = field(default_factory=set)  # that were tested on it
    #: The sizes that its condition's numbers suggest for each axis, and that are still to be tried.
    suggested: list[tuple[str, int]] | None = None
    is_filled: bool = False  # it has had a case with no needless size of 1
    unscouted: int = 0  # cases that were checked for it without a call before
    tries: int = 0  # mutations of its examples
    #: For each field, the chance that it is drawn again. It falls where that loses the path.
    freedom: dict[str, float] = field(default_factory=dict)


class Targets(dict[str, Target]):
    """The targets by name."""

    def __init__(
        self, checks: Checks, price: Callable[[BaseCase], float], generator: random.Random
    ) -> None:
        self._checks, self._price, self._random = checks, price, generator
        self._boundaries: dict[str, Boundary] = {}
        self._signatures: Counter[int] = Counter()  # of the tested cases, by hash
        self._tested: set[int] = set()  # the hashes of cases
        self.drawn = 0

    def names(self, case: BaseCase, signature: Signature) -> list[str]:
        """Return the case's paths, and the boundaries that it lies at."""
        sizes = {x.name: x.size for x in self._checks.axes(case)} if self._boundaries else {}
        return [*signature] + [
            name
            for name, each in self._boundaries.items()
            if sizes.get(each.axis) == each.size and (each.path in signature) == each.is_on_it
        ]

    def _of(self, case: BaseCase, signature: Signature) -> Iterator[Target]:
        return map(self.__getitem__, self.names(case, signature))

    def add_boundary(self, axis: Axis, size: int, path: str, *, is_on_it: bool) -> None:
        name = f"{axis.name}={size} at {path}"
        self._boundaries[name] = Boundary(axis.name, size, path, is_on_it)
        sides = (self.get(each) for each in (path, self[path].path.other_side or path))
        is_minor = all(each and not self.is_rare(each) for each in sides)
        self.setdefault(name, Target(Path(), axis.fields, is_minor))

    def learn(self, case: BaseCase, signature: Signature) -> bool:
        """Keep the case as an example of its targets, and return whether a path is new."""
        known, example = len(self), Example(case, signature, self._price(case))
        for name, path in signature.items():
            target = self.setdefault(name, Target(path))
            target.path = path if path.other_side else target.path  # stored runs have only names
        for target in self._of(case, signature):
            target.price = min(target.price, example.price)
            target.examples.append(example)
            if len(target.examples) > _MOST_EXAMPLES:
                some = self._random.sample(target.examples, 3)
                target.examples.remove(max(some, key=lambda each: each.price))
        return len(self) > known

    def count(self, case: BaseCase, signature: Signature, *, is_drawn: bool = False) -> None:
        """Count the case as tested."""
        if len(self._tested) < _MOST_REMEMBERED:
            self._tested.add(hash(case))
            self._signatures[hash(frozenset(signature))] += 1
        features, self.drawn = self._features(case), self.drawn + is_drawn
        for target in self._of(case, signature):
            target.tested += 1
            target.drawn += is_drawn and not target.fields
            target.features |= features

    def has_tested(self, case: BaseCase) -> bool:
        return hash(case) in self._tested

    def is_rare(self, target: Target) -> bool:
        return target.drawn <= _RARE * self.drawn

    def want(self, case: BaseCase, signature: Signature) -> bool:
        """Return whether a check of the case would test something that is little tested."""
        features = self._features(case)
        for target in filter(self.is_rare, self._of(case, signature)):
            if self._is_due(target, _MORE if features - target.features else _FEW):
                return True
        # Where nearly every case has a signature of its own, a new one says nothing.
        are_few = len(self._signatures) < self._signatures.total() / 4
        return bool(signature) and are_few and hash(frozenset(signature)) not in self._signatures

    def chosen(self) -> str | None:
        """Draw the name of a target to mutate, or return None if none is worth that."""
        weights = {name: weight for name, x in self.items() if (weight := self._weight(x))}
        return self._random.choices([*weights], [*weights.values()])[0] if weights else None

    def _weight(self, target: Target) -> float:
        is_rare, other_side = self.is_rare(target), target.path.other_side
        is_open = other_side is not None and other_side not in self  # it never went the other way
        has_hints = is_open and target.suggested != []
        is_unfilled = is_rare and not (target.is_filled or target.fields)
        reasons = (
            20 * (has_hints or is_unfilled),
            4 * (is_rare and not (target.unscouted or target.fields)),
            4 * is_open * (1 + is_rare),
            4 * (is_rare and self._is_due(target, _MORE)),
            other_side in self and target.tries < CROSSINGS,
            0.5 * is_rare,
        )
        return sum(reasons) / (10 + target.tries) / math.sqrt(target.price)

    def _is_due(self, target: Target, at_first: int) -> bool:
        """Return whether it has had too few cases by now. A boundary is due half as many."""
        at_first = _FEW if target.is_minor else at_first
        return target.tested < at_first * (1 + self.drawn / _DOUBLING) / (1 + bool(target.fields))

    def _features(self, case: BaseCase) -> set[tuple[str, object]]:
        """Return which features are on, and how, and whether each size is 1, small or larger."""
        on, axes = features_of(case), self._checks.axes(case)
        sizes = {(f"{x.name} size", (x.size > 1) + (x.size > 16)) for x in axes}
        kinds = {(x, y) for x in on if isinstance(y := getattr(case, x), str | float)}
        return {*sizes, *kinds, *((name, name in on) for name in case.schema.off)}
