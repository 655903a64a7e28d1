"""Drawing a case field by field, within the limit on its size."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from attncheck.reference.base_case import BaseCase, Changes
from attncheck.reference.errors import InputError
from attncheck.reference.operators.contract import STRIDES
from attncheck.reference.picker import Picker

AnyCase = TypeVar("AnyCase", bound=BaseCase)


class Drawing(Generic[AnyCase]):
    """It starts from the smallest case, and each step gives some fields other values."""

    def __init__(self, pick: Picker, smallest: AnyCase) -> None:
        self.pick, self.case = pick, smallest
        self._most = pick.max_elements if pick.chance(8) else pick.usual_elements

    def set(self, **changes: Any) -> None:
        self.case = self.case.replace(**changes)

    def field(self, name: str, favoured: Iterable[Any]) -> None:
        self.set(**{name: self.pick.field(name, favoured)})

    def feature(self, name: str, percent: int, favoured: Iterable[Any] = (True,)) -> bool:
        if is_on := self.pick.wants(name, percent):
            self.set(**{name: self.pick.on(name, favoured)})
        return is_on

    def size(
        self, name: str, favoured: Iterable[int], changes: Callable[[int], Changes] | None = None
    ) -> None:
        """Draw a size that leaves the case within the limit, or else take the smallest."""
        cases, options = {}, self.pick.options(name, favoured)
        for size in sorted({*options}):
            try:
                cases[size] = self.case.replace(**changes(size) if changes else {name: size})
            except InputError:
                continue
            if cases[size].size > self._most:
                break
        if not cases:
            raise self.pick.impossible(name)
        fitting = [x for x in options if x in cases and cases[x].size <= self._most]
        self.case = cases[self.pick.one_of(fitting or [min(cases)])]

    def groups(self, many: str) -> tuple[int, ...]:
        """Draw whether heads are grouped, and keep room for that. Return the sizes of a group."""
        groups = (2, 2, 3, 4, 8) if self.pick.wants("gqa", 40) else (1,)
        self.set(**{many: min(groups)})
        return groups

    def heads(self, few: str, many: str, groups: tuple[int, ...]) -> None:
        """Draw two numbers of heads, of which the second is a multiple of the first."""
        self.size(few, (1, 2, 2, 3, 4, 8, 16), lambda n: {few: n, many: n * min(groups)})
        self.size(many, [getattr(self.case, few) * each for each in groups])

    def finished(self) -> AnyCase:
        """Draw the fields that every family has."""
        self.field("dtype", ("bf16", "bf16", "fp16", "fp32"))
        self.feature("strides", 25, STRIDES[1:])
        self.field("seed", [self.pick.below(1000)])
        return self.case


def around(*edges: int) -> list[int]:
    return [edge + step for edge in edges for step in (0, -1, 1)]
