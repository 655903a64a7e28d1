"""Which of a layer's calls are checked."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from attncheck.watching.options import Options
from attncheck.watching.places import Place


@dataclass
class _Layer:
    turn: int
    calls: int = 0
    kinds: set[Hashable] = field(default_factory=set)
    was_due: bool = True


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

    def is_due(self, place: Place, kind: Hashable, *, is_recomputed: bool) -> bool:
        """The layers take turns, so that a fault in all of them shows in nearly any step."""
        layer, options = self._layers[place], self._options
        if not is_recomputed:
            self._calls += 1
            has_the_turn = (layer.calls - 1 - layer.turn) % options.every == 0
            layer.was_due = (
                has_the_turn or kind not in layer.kinds or self._calls <= options.first_calls
            )
            layer.kinds.add(kind)
        return layer.was_due

    def make_due(self, place: Place) -> None:
        self._layers[place].kinds.clear()
