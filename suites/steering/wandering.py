"""Random mutations of a target's examples, for what the orderly searches do not reach."""

import itertools
from collections.abc import Iterator

from attncheck.properties.signature.path import Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.scouting import Scouting, Search, first_difference
from attncheck.suites.steering.targets import CROSSINGS, Example, Target

_FREEDOM = 0.3  # the chance that a field is drawn again, until more is known


class Wandering:
    def __init__(self, scouting: Scouting) -> None:
        self._scouting, self._random = scouting, scouting.random
        self._targets, self._mutations = scouting.targets, scouting.mutations
        #: Axes, each with a branch and a direction.
        self._bisected: set[tuple[str, str, bool]] = set()

    def step(self, name: str) -> Search[None]:
        target = self._targets[name]
        target.tries += 1
        parent = min(self._random.choices(target.examples, k=3), key=lambda each: each.price)
        if target.fields or self._random.random() < (0.6 if self._targets.is_rare(target) else 0.2):
            return self._redrawn(name, parent.case)
        return self._resized(name, parent)

    def _scouted(self, case: BaseCase) -> Search[Signature]:
        if found := (yield case):
            self._scouting.offers.consider(case, found)
        return found

    def _resized(self, name: str, parent: Example) -> Search[None]:
        target, axes = self._targets[name], self._mutations.axes(parent.case)
        for axis, size in itertools.islice(self._sizes(target, axes), 40):
            if child := self._mutations.resized(parent.case, axis, size):
                if found := (yield from self._scouted(child := self._mutations.telling(child))):
                    # A rare path has bounds of its own, though they be those of a common one too.
                    is_left = self._targets.is_rare(target) and name not in found
                    turned = name if is_left else first_difference(parent.signature, found)
                    if turned and self._is_new_turn(turned, axis, is_upward=size > axis.size):
                        ends = [(parent.case, parent.signature), (child, found)]
                        inside, outside = ends[::-1] if turned in found else ends
                        sides = yield from self._scouting.bisected(axis, inside, outside, [turned])
                        for each in sides:
                            self._scouting.offer_boundary(axis, each, turned)
                return

    def _is_new_turn(self, name: str, axis: Axis, *, is_upward: bool) -> bool:
        target = self._targets[name]
        branch = min(name, target.path.other_side or name)
        key = axis.name, branch, is_upward or not self._targets.is_rare(target)
        is_new = key not in self._bisected
        self._bisected.add(key)
        return is_new

    def _sizes(self, target: Target, axes: list[Axis]) -> Iterator[tuple[Axis, int]]:
        """Yield ever more sizes to try."""
        path, choose = target.path, self._random.choice
        other = self._targets.get(path.other_side or "")
        while axes:
            axis = choose(axes)
            if target.price > 1 and self._random.random() < 0.3:  # it may take a smaller case
                yield axis, choose((1, axis.size // 2, axis.size // 4))
            across = self._scouting.size(choose(other.examples).case, axis) if other else 0
            if across and target.tries < CROSSINGS:
                yield axis, across
            numbers = (path.numbers if self._random.random() < 0.7 else ()) or path.near
            if self._targets.is_rare(target) and self._random.random() < 0.4:  # to find its bounds
                yield axis, choose((2 * axis.size, 3 * axis.size, axis.size // 2))
            yield axis, self._mutations.some_size(axis, axes, numbers)

    def _redrawn(self, name: str, parent: BaseCase) -> Search[None]:
        """Draw some fields again, with features that the path lacks, and learn which may vary."""
        target, schema, chance = self._targets[name], parent.schema, self._random.random
        free = {x for x in schema.readers if chance() < target.freedom.get(x, _FREEDOM)}
        wanted = [
            x for x in schema.off if chance() < (0.15 if (x, True) in target.features else 0.4)
        ]
        free = {*free, *wanted, "seed", "values"} - {*target.fields}
        free |= {field for field, mark in schema.qualifiers.items() if mark.parent in free}
        kept = [field for field in schema.readers if field not in free]
        child = self._mutations.redrawn(parent, kept, wanted)
        if child and (found := (yield from self._scouted(child))):
            stays = name in self._targets.names(child, found)
            for field in (x for x, value in vars(child).items() if value != getattr(parent, x)):
                freedom = target.freedom.get(field, _FREEDOM)
                freedom = freedom + 0.25 if stays else 0.7 * freedom
                target.freedom[field] = min(max(freedom, 0.03), 0.8)
