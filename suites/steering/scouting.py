"""Steps that the searches for paths share.

A search is a generator. It yields a case to have it scouted, and is sent the case's signature,
which is empty if the kernel declined it or failed.
"""

import random
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

from attncheck.properties.signature.path import Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.mutations import Mutations
from attncheck.suites.steering.offers import Offers, Why
from attncheck.suites.steering.targets import Targets

T = TypeVar("T")
Search = Generator[BaseCase, Signature, T]
Scouted = tuple[BaseCase, Signature]


@dataclass
class Scouting:
    targets: Targets
    mutations: Mutations
    offers: Offers
    random: random.Random

    def staying(
        self, now: Scouted, child: BaseCase | None, names: Collection[str]
    ) -> Search[Scouted]:
        """Return the child if it takes these paths too, and else what there was."""
        found = (yield child) if child else {}
        return (child, found) if child and takes(found, names) else now

    def handy(self, now: Scouted, names: Collection[str]) -> Search[Scouted]:
        """Return a cheap case on these paths with no size of 1, as far as they allow it.

        With one sequence, head or key, most wrong indices are right, and most layouts are alike.
        """
        for name in [x.name for x in self.mutations.axes(now[0]) if x.size == 1]:
            if (axis := self.mutations.axis(now[0], name)) and axis.size == 1:
                child = self.mutations.resized(now[0], axis, axis.several, is_hinted=True)
                now = yield from self.staying(now, child, names)
        for name in [x.name for x in sorted(self.mutations.axes(now[0]), key=lambda x: -x.size)]:
            for divisor in (64, 8, 2):
                axis = self.mutations.axis(now[0], name)
                if axis and axis.size > axis.several and not self.mutations.has_room(now[0]):
                    size = max(axis.size // divisor, axis.several)
                    child = self.mutations.resized(now[0], axis, size)
                    now = yield from self.staying(now, child, names)
        return now

    def bisected(
        self, axis: Axis, inside: Scouted, outside: Scouted, names: Collection[str]
    ) -> Search[tuple[Scouted, Scouted]]:
        """Return the last case on these paths and the first off them, between two along an axis.

        The axis is that of one of the two.
        """
        ends = {True: inside, False: outside}
        parent = inside[0] if self.size(inside[0], axis) == axis.size else outside[0]
        while True:
            low, high = sorted(self.size(case, axis) for case, _ in ends.values())
            middle = self.mutations.between(parent, axis, low, high)
            # An axis may be gone in the middle, as value_dim is where it equals head_dim.
            if not (middle and low < self.size(middle, axis) < high and (found := (yield middle))):
                break
            ends[takes(found, names)] = middle, found
        return ends[True], ends[False]

    def offer_boundary(self, axis: Axis, side: Scouted, name: str) -> None:
        """Offer one side of the place where that path turns, and keep it as a target."""
        case, found = self.mutations.telling(side[0]), side[1]
        if self.targets.add_boundary(axis, self.size(case, axis), name, is_on_it=name in found):
            self.targets.learn(case, found)
            self.offers.add(Why.BOUNDARY, case, found)

    def size(self, case: BaseCase, axis: Axis) -> int:
        found = self.mutations.axis(case, axis.name)
        return found.size if found else 0


def takes(signature: Signature, names: Collection[str]) -> bool:
    return all(name in signature for name in names)


def first_difference(before: Signature, after: Signature) -> str | None:
    """Return the first path that only one of them has. The later ones may only follow from it."""
    turned = [x for x in after if x not in before] or [x for x in before if x not in after]
    return turned[0] if turned else None
