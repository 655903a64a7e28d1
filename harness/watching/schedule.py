"""Which of a layer's calls are checked."""

import random
from collections.abc import Hashable
from dataclasses import dataclass, field

from attncheck.watching.options import Options
from attncheck.watching.places import Place


@dataclass
class _Kind:
    """The calls of one layer that are alike."""

    calls: int = 0
    checks: int = 0
    offset: int = 0  # in this round


@dataclass
class _Layer:
    number: int
    calls: int = 0
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)
    is_suspect: bool = False
    last_turn: int | None = 0


class Schedule:
    def __init__(self, options: Options) -> None:
        self._options, self._calls = options, 0
        self._layers: dict[Place, _Layer] = {}

    def next_step(self, place: Place, *, is_recomputed: bool) -> int:
        """Count a call, and return its step. One that is made again has the latest."""
        if place not in self._layers:
            self._layers[place] = _Layer(len(self._layers))
        layer = self._layers[place]
        layer.calls += not is_recomputed
        return max(layer.calls - 1, 0)

    def turn(self, place: Place, kind: Hashable, *, is_recomputed: bool) -> int | None:
        """Return the number that chooses the part of a call to check, or None if it is not due.

        In each round of `every` calls the layers take turns, so that a fault in all of them shows
        in nearly any step. Each round starts at another layer, since a fixed period would always
        miss one of two calls that alternate.
        """
        layer, every = self._layers[place], self._options.every
        if is_recomputed:
            return layer.last_turn
        alike = layer.kinds.setdefault(kind, _Kind())
        rounds, position = divmod(alike.calls, every)
        if rounds and not position:
            alike.offset = random.Random(rounds).randrange(every)
        is_due = (
            position == (layer.number + alike.offset) % every
            or not alike.calls
            or layer.is_suspect
            or self._calls < self._options.first_calls
        )
        layer.last_turn, layer.is_suspect = layer.number + alike.checks if is_due else None, False
        self._calls, alike.calls, alike.checks = (
            self._calls + 1,
            alike.calls + 1,
            alike.checks + is_due,
        )
        return layer.last_turn

    def make_due(self, place: Place) -> None:
        self._layers[place].is_suspect = True
