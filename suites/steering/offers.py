"""Scouted cases that wait for a check, and the room that a run has for each kind."""

import bisect
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from attncheck.properties.signature.path import Signature
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.targets import Targets

_MOST_WAITING = 200  # of each kind
_MOST_ERRORS = 20  # that are checked. More would be the same ones again
_MOST_FOR_EACH = 4  # steered cases for each drawn one
_LAUNCHES_FOR_EACH = 16  # on top of those, since only their values are checked
_LAUNCHES_SHARE = 0.85  # of all steered cases
_CORNERS_AT_FIRST = 150


class Why(IntEnum):
    """Why a case is offered. The first kind is checked first."""

    ERROR = 0  # the kernel raised or crashed when it was scouted
    CORNER = 1  # of a special path
    LAUNCHES = 2  # a new set of GPU kernels
    SPREAD = 3  # more features on a special path
    UNSCOUTED = 4  # a shape that the kernel has not met
    BOUNDARY = 5
    OTHER = 6  # anything else that is little tested


class Offer(NamedTuple):
    why: Why
    case: BaseCase
    signature: Signature
    depth: int


class Offers:
    def __init__(self, targets: Targets, most: int) -> None:
        self._targets, self._most = targets, most
        self._waiting: dict[Why, list[Offer]] = {why: [] for why in Why}  # the deepest last
        self.taken: Counter[Why] = Counter()
        self.recalled = 0  # steered cases from before the run was resumed

    @property
    def total(self) -> int:
        """The run's steered cases so far."""
        return self.taken.total() + self.recalled

    @property
    def is_full(self) -> bool:
        return self.total >= self._most

    def add(self, why: Why, case: BaseCase, signature: Signature) -> None:
        waiting = self._waiting[why]
        offer = Offer(why, case, signature, self._targets.depth(signature))
        bisect.insort_left(waiting, offer, key=lambda each: each.depth)
        del waiting[:-_MOST_WAITING]

    def consider(self, case: BaseCase, signature: Signature) -> None:
        """Offer a case that tests something little tested, unless its new launches have done so."""
        if self._targets.launches_anew(signature):
            return
        if why := next(
            (x for x in (Why.SPREAD, Why.OTHER) if self._holds(x, case, signature)), None
        ):
            self.add(why, case, signature)

    def take(self) -> Offer | None:
        """Return the best case that the run has room for, and count it as tested."""
        for why in filter(self.has_room, Why):
            while self._waiting[why]:
                _, case, signature, _ = offer = self._waiting[why].pop()
                if not self._targets.has_tested(case) and self._holds(why, case, signature):
                    self._targets.count(case, signature)
                    self.taken[why] += 1
                    return offer
        return None

    def _holds(self, why: Why, case: BaseCase, signature: Signature) -> bool:
        if why == Why.LAUNCHES:
            return self._targets.launches_anew(signature)
        if why == Why.SPREAD:
            return self._targets.spreads(case, signature)
        return why != Why.OTHER or self._targets.want(case, signature)

    def has_room(self, why: Why) -> bool:
        drawn, launches = self._targets.drawn, self.taken[Why.LAUNCHES]
        if why == Why.LAUNCHES:
            has_share = launches < _LAUNCHES_SHARE * self._most
            return has_share and self.total < (_MOST_FOR_EACH + _LAUNCHES_FOR_EACH) * drawn
        room = {
            Why.ERROR: _MOST_ERRORS,
            Why.CORNER: _CORNERS_AT_FIRST + drawn / 10,
            Why.SPREAD: 30 + drawn / 10,
        }
        most = room.get(why, min(drawn / 4, 30 + drawn / 10))
        return self.taken[why] < most and self.total - launches < _MOST_FOR_EACH * drawn
