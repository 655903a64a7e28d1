"""Cases near one that took a path: with one size changed, or with some fields drawn again."""

import random
from collections.abc import Iterable, Iterator, Sequence

from attncheck.kernels import configuration
from attncheck.kernels.contract import Kernel
from attncheck.properties.family import CHECKS
from attncheck.properties.triage.axes import Axis
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError
from attncheck.reference.picker import Picker
from attncheck.suites.suite import Suite

_GROWTH = 4  # times a usual case's cost that a mutation may have, or twice its parent's
_HINTED_GROWTH = 64
_DRAWS_OF_A_WORD = 16  # enough to meet most values of a field such as a layout
_TELLING_VALUES = ("normal", "peaked")


class Mutations:
    """Each stays in the suite, and in the configuration that the kernel compiled for its parent."""

    def __init__(self, kernel: Kernel, suite: Suite, generator: random.Random) -> None:
        suite = suite.of(kernel.op)
        self._kernel, self._suite, self._random = kernel, suite, generator
        self._checks, self._choices = CHECKS[kernel.op], suite.draw & kernel.choices
        self._usual = suite.usual_elements or suite.max_elements

    def resized(
        self, case: BaseCase, axis: Axis, size: int, *, is_hinted: bool = False
    ) -> BaseCase | None:
        """Return the case with that size. One that the kernel has hinted at may be far larger."""
        found = self._kernel.changed(case, axis.resized(size)) if 0 <= size <= axis.most else None
        growth = _HINTED_GROWTH if is_hinted else _GROWTH
        return found if found and self._is_allowed(found, case, growth) else None

    def axes(self, case: BaseCase) -> list[Axis]:
        return self._checks.axes(case)

    def axis(self, case: BaseCase, name: str) -> Axis | None:
        return next((each for each in self.axes(case) if each.name == name), None)

    def between(self, case: BaseCase, axis: Axis, *ends: int) -> BaseCase | None:
        """Return the case at the allowed size that is nearest the middle, if there is one."""
        low, high = sorted(ends)
        near = range(low + 1, high)[max(0, (high - low) // 2 - 64) :][:128]
        for size in sorted(near, key=lambda size: abs(2 * size - low - high)):
            if found := self.resized(case, axis, size, is_hinted=True):
                return found
        return None

    def some_size(self, axis: Axis, others: Sequence[Axis], numbers: Sequence[int]) -> int:
        """Return a size at which a condition with these numbers may turn, or else any near one."""
        choose, size = self._random.choice, axis.size
        allowed = self._choices.allowed.get(axis.name, ())
        if 0 < len(allowed) < 8 and self._random.random() < 0.7:
            return int(choose(allowed) or 0)
        if not numbers or self._random.random() < 0.25:
            edge = 2 ** self._random.randrange(max(size, 2).bit_length() + 3)
            return choose((1, size - 1, size + 1, size // 2, 2 * size, edge, edge, edge + 1))
        number, other = choose(numbers), choose(others).size
        multiple = number * choose((2, 3, 4, -(-size // number), choose(numbers)))
        derived = choose((multiple, multiple, -(-number // max(other, 1)), other + number, other))
        return choose((number, number, number, derived, derived)) + choose((0, 0, 0, 1, 1, -1))

    def redrawn(
        self, case: BaseCase, kept: Iterable[str], wanted: Sequence[str] = ()
    ) -> BaseCase | None:
        """Return a case that has the parent's values of the kept fields, and is drawn otherwise."""
        choices = self._choices & self._kernel.configuration(case)
        choices &= configuration.like(case, kept, ())
        usual = min(max(self._usual, 2 * self._checks.cost(case)), self._suite.max_elements)
        pick = Picker(self._random.randrange, choices, usual, wanted)
        try:
            found = self._checks.draw(pick)
        except InputError:
            return None
        is_new = found != case and not self._kernel.choices.refusal(found)
        return self.telling(found) if is_new and self._is_allowed(found, case) else None

    def switched(self, case: BaseCase, field: str) -> Iterator[BaseCase]:
        """Yield the case with other values of one field that is no size, "off" first."""
        schema, seen = case.schema, {getattr(case, field)}
        if len(self._choices.allowed.get(field, range(2))) < 2 or not case.uses(field):
            return
        own = {field, *(x for x, mark in schema.qualifiers.items() if mark.parent == field)}
        value, off = getattr(case, field), {x: schema.defaults[x] for x in own}
        is_flag = isinstance(value, bool)
        if is_flag or field in schema.off:
            other = self._kernel.changed(case, off | {field: not value} if is_flag else off)
            yield from [other] if other and self._is_allowed(other, case) else ()
        if is_flag:
            return
        kept = [x for x in schema.readers if x not in own]
        for _ in range(_DRAWS_OF_A_WORD if isinstance(value, str) else 4):
            found = self.redrawn(case, kept, [field])
            if found and getattr(found, field) not in seen:
                seen.add(getattr(found, field))
                yield found

    def switches(self, case: BaseCase) -> list[str]:
        """Return the fields that are no sizes, and that a kernel could dispatch on."""
        sizes = {x for axis in self._checks.axes(case) for x in axis.fields} - {*case.schema.off}
        return [
            x for x in case.schema.readers if x not in (*sizes, *configuration.NEVER_COMPILED_IN)
        ]

    def telling(self, case: BaseCase, *, always: bool = False) -> BaseCase:
        """Return the case, most often with values on which any wrong step shows."""
        recipes = self._choices.among("values", _TELLING_VALUES)
        if not recipes or (not always and self._random.random() < 0.25):
            return case
        return self._kernel.changed(case, {"values": self._random.choice(recipes)}) or case

    def ordinary(self, case: BaseCase) -> BaseCase:
        """Return the case with telling values and the usual scale, as far as the suite has them."""
        case = self.telling(case, always=True)
        is_possible = "scale" in case.schema.readers and self._choices.allows("scale", None)
        return (is_possible and self._kernel.changed(case, {"scale": None})) or case

    def has_room(self, case: BaseCase) -> bool:
        """Return whether one of its sizes could grow fourfold at no more than a usual cost."""
        return 4 * self._checks.cost(case) <= self._usual

    def price(self, case: BaseCase) -> float:
        """Return how many usual cases cost as much as this one, and at least 1."""
        return max(self._checks.cost(case) / self._usual, 1)

    def _is_allowed(self, case: BaseCase, parent: BaseCase, growth: int = _GROWTH) -> bool:
        suite, cost = self._suite, self._checks.cost(case)
        if suite.draw.refusal(case) or self._kernel.configuration(parent).refusal(case):
            return False
        is_small = self._checks.elements(case) <= suite.max_elements
        if not (is_small or cost <= (suite.max_cost or 0)):
            return False
        # A far larger one is allowed as seldom as it is costly, and always for the same cases.
        room = max(growth * self._usual, 2 * self._checks.cost(parent))
        return cost <= room or random.Random(str(case)).random() < 2 * room / cost
