"""What steering knows of each path and boundary, and which of them still want cases."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from attncheck.properties.family import Checks
from attncheck.properties.signature.path import Path, Signature, in_python, launches_of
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

    name: str
    path: str
    is_on_it: bool


@dataclass(eq=False)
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
    tries: int = 0  # mutations of its examples
    #: For each field, the chance that it is drawn again. It falls where that loses the path.
    freedom: dict[str, float] = field(default_factory=dict)

    @property
    def cheapest(self) -> Example:
        return min(self.examples, key=lambda each: each.price)


class Targets(dict[str, Target]):
    """The targets by name."""

    def __init__(
        self, checks: Checks, price: Callable[[BaseCase], float], generator: random.Random
    ) -> None:
        self._checks, self._price, self._random = checks, price, generator
        self._boundaries: dict[tuple[str, int], list[Boundary]] = {}  # by axis and size
        self._signatures: Counter[int] = Counter()  # of the tested cases, by hash
        self._launches: set[int] = set()  # likewise, of their GPU kernels alone
        self._tested: set[int] = set()  # the hashes of cases
        self._ways_to: dict[str, list[Target]] = {}  # by place
        self.drawn = 0

    def names(self, case: BaseCase, signature: Signature) -> list[str]:
        """Return the case's paths, and the boundaries that it lies at."""
        sizes = {x.name: x.size for x in self._checks.axes(case)} if self._boundaries else {}
        near = (each for size in sizes.items() for each in self._boundaries.get(size, ()))
        return [*signature, *(x.name for x in near if (x.path in signature) == x.is_on_it)]

    def _of(self, case: BaseCase, signature: Signature) -> Iterator[Target]:
        return map(self.__getitem__, self.names(case, signature))

    def add_boundary(self, axis: Axis, size: int, path: str, *, is_on_it: bool) -> bool:
        """Make a target of that side, and return whether it is a new one."""
        if (name := f"{axis.name}={size} at {path}") in self:
            return False
        self._boundaries.setdefault((axis.name, size), []).append(Boundary(name, path, is_on_it))
        sides = (self.get(each) for each in (path, self[path].path.other_side or path))
        is_minor = all(each and not self.is_rare(each) for each in sides)
        self[name] = Target(Path(), axis.fields, is_minor)
        return True

    def learn(self, case: BaseCase, signature: Signature) -> bool:
        """Keep the case as an example of its targets. Return whether a path in Python is new."""
        example = Example(case, signature, self._price(case))
        is_new = any(name not in self for name in in_python(signature))
        for name, path in signature.items():
            target = self.setdefault(name, Target(path))
            if path.place and target not in self._ways_to.setdefault(path.place, []):
                target.path = path  # stored runs have only names
                self._ways_to[path.place].append(target)
        for target in self._of(case, signature):
            target.price = min(target.price, example.price)
            target.examples.append(example)
            if len(examples := target.examples) > _MOST_EXAMPLES:
                some = self._random.sample(range(len(examples)), 3)
                del examples[max(some, key=[each.price for each in examples].__getitem__)]
        return is_new

    def count(self, case: BaseCase, signature: Signature, *, is_drawn: bool = False) -> None:
        """Count the case as tested."""
        if len(self._tested) < _MOST_REMEMBERED:
            self._tested.add(hash(case))
            self._signatures[hash(frozenset(signature))] += 1
            self._launches.add(hash(launches_of(signature)))
        features, self.drawn = self._features(case), self.drawn + is_drawn
        for target in self._of(case, signature):
            target.tested += 1
            target.drawn += is_drawn and not target.fields
            target.features |= features

    def has_tested(self, case: BaseCase) -> bool:
        return hash(case) in self._tested

    def is_rare(self, target: Target) -> bool:
        return target.drawn <= _RARE * self.drawn

    def is_open(self, target: Target) -> bool:
        """Return whether it is a side of a branch that has never gone the other way."""
        return target.path.other_side is not None and target.path.other_side not in self

    def is_special(self, target: Target) -> bool:
        """Return whether it is a rare path, and no common one leads to the same code."""
        ways = self._ways_to.get(target.path.place or "", [target])
        return not target.fields and all(map(self.is_rare, ways))

    def depth(self, signature: Signature) -> int:
        """Return how many of its paths in Python no drawn case has taken."""
        return sum(not self[name].drawn for name in in_python(signature))

    def launches_anew(self, signature: Iterable[str]) -> bool:
        """Return whether no tested case has launched just these GPU kernels."""
        has_room, launches = len(self._tested) < _MOST_REMEMBERED, launches_of(signature)
        return has_room and bool(launches) and hash(launches) not in self._launches

    def spreads(self, case: BaseCase, signature: Signature) -> bool:
        """Return whether the case brings a special path a feature, or a case that it is due."""
        return self._serves(case, filter(self.is_special, self._of(case, signature)))

    def want(self, case: BaseCase, signature: Signature) -> bool:
        """Return whether a check of the case would test something that is little tested."""
        if self._serves(case, filter(self.is_rare, self._of(case, signature))):
            return True
        # Where nearly every case has a signature of its own, a new one says nothing.
        are_few = len(self._signatures) < self._signatures.total() / 4
        return bool(signature) and are_few and hash(frozenset(signature)) not in self._signatures

    def _serves(self, case: BaseCase, targets: Iterable[Target]) -> bool:
        features = self._features(case)
        return any(self._is_due(x, _MORE if features - x.features else _FEW) for x in targets)

    def chosen(self) -> str | None:
        """Draw the name of a target to mutate, or return None if none is worth that."""
        weights = {name: weight for name, x in self.items() if (weight := self._weight(x))}
        if self._random.random() < 0.5:  # or hundreds of GPU kernels would crowd the others out
            weights = {name: weights[name] for name in in_python(weights)} or weights
        return self._random.choices([*weights], [*weights.values()])[0] if weights else None

    def _weight(self, target: Target) -> float:
        is_rare = self.is_rare(target)
        reasons = (
            4 * self.is_open(target) * (1 + is_rare),
            (1 + 3 * self.is_special(target)) * (is_rare and self._is_due(target, _MORE)),
            target.path.other_side in self and target.tries < CROSSINGS,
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
