"""The search for new sets of GPU kernels, in a library whose branches cannot be seen.

Such a library has thousands, since each of a few fields picks an argument of a template. A child
keeps a little of a parent whose set was new, and is drawn with more features and odder sizes.
"""

from collections import deque

from attncheck.properties.signature.path import Signature
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.suites.steering.scouting import Scouting, Search

_MOST_PARENTS = 500
_KEPT, _WANTED, _RESIZED = 0.3, 0.25, 0.25  # the chances for each field, feature and axis
_RECENT, _OFTEN = 50, 0.4  # drawn cases, and the share of new sets among them
_PATIENCE = 40  # children in a row with nothing new, after which it waits for a new parent


class Breeding:
    def __init__(self, scouting: Scouting) -> None:
        self._mutations, self._random = scouting.mutations, scouting.random
        self._scouting = scouting
        self._parents: deque[BaseCase] = deque(maxlen=_MOST_PARENTS)
        self._were_new: deque[bool] = deque(maxlen=_RECENT)
        self._barren = 0

    @property
    def is_fruitful(self) -> bool:
        return bool(self._parents) and self._barren < _PATIENCE

    @property
    def pays(self) -> bool:
        """Whether it finds new sets, and drawn cases no longer do so nearly as quickly."""
        return self.is_fruitful and sum(self._were_new) < _OFTEN * len(self._were_new)

    def add_drawn(self, signature: Signature) -> None:
        self._were_new.append(self._scouting.targets.launches_anew(signature))

    def add(self, case: BaseCase, signature: Signature) -> None:
        """Keep the case as a parent, if its set is new."""
        if self._scouting.targets.launches_anew(signature):
            self._parents.append(case)
            self._barren = 0

    def step(self) -> Search[None]:
        self._barren += 1
        parent = min(self._random.choices(self._parents, k=2), key=self._mutations.cost)
        schema, chance = parent.schema, self._random.random
        kept = [x for x in schema.readers if chance() < _KEPT and x not in schema.qualifiers]
        wanted = [x for x in schema.off if chance() < _WANTED]
        if child := self._mutations.redrawn(parent, kept, wanted):
            for name in [x.name for x in self._mutations.axes(child) if chance() < _RESIZED]:
                if axis := self._mutations.axis(child, name):
                    child = self._mutations.resized(child, axis, self._size(axis)) or child
            yield child

    def _size(self, axis: Axis) -> int:
        other = self._scouting.size(self._random.choice(self._parents), axis)
        near = self._mutations.some_size(axis, [axis], ())
        return self._random.choice((other, near, self._random.randint(1, 1 + other + axis.size)))
