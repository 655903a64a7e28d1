"""Units of work. The command, its shards and the pytest plugin all take theirs from here.

A unit is one case, with its confirming, shrinking and probing. Its number is its place among a
kernel's fixed and then drawn cases, so it is the same however the run is divided.
"""

import itertools
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from attncheck.kernels.contract import Kernel
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, brief
from attncheck.suites.drawing.stream import PAGE, STEERED_PAGES, Stream
from attncheck.suites.suite import Suite


@dataclass(frozen=True)
class Unit:
    number: int | None  # None for a case that is steered, or tried again because it failed before
    case: BaseCase
    is_drawn: bool = False
    trials: tuple[str, ...] | None = None  # those of an earlier run; None leaves them to the suite
    is_steered: bool = False  # it follows from earlier results
    is_brief: bool = False  # it is one of very many, and gets no trial that calls the kernel again
    replaces: bool = False  # it is drawn in place of one that would have been declined


@dataclass(frozen=True)
class Shard:
    index: int = 1  # from 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,5})\s*/\s*(\d{1,5})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            wanted = "I/N with I from 1 to N, as in 2/8"
            raise InputError(f"shard: expected {wanted}, got {brief(text)}")
        return cls(int(match[1]), int(match[2]))

    def owns(self, turn: int) -> bool:
        return turn % self.count == self.index - 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def units(
    suite: Suite,
    kernel: Kernel,
    fixed: Sequence[BaseCase],
    seed: int,
    shard: Shard,
    done: Container[int] = (),
) -> Iterator[Unit]:
    """Yield the shard's units that are not done, in order."""
    for number, case in enumerate(fixed):
        if shard.owns(number) and number not in done:
            yield Unit(number, case)
    stream, copies = Stream(suite, kernel, seed), kernel.cases_per_shape
    first, end, size = len(fixed), len(fixed) + suite.cases, PAGE * copies
    for page, start in enumerate(range(first, end, size)):
        steered = page < STEERED_PAGES
        # Shards take turns by shape at first, so that a short run divides evenly, then by page.
        on_page = range(start, min(start + size, end))
        turns = {x: first + (x - first) // copies if steered else page for x in on_page}
        numbers = {x for x, turn in turns.items() if shard.owns(turn) and x not in done}
        if numbers or steered:
            cases = stream.page(page)
            for number, case in zip(itertools.count(start), cases):
                if number in numbers:
                    yield Unit(number, case, is_drawn=True)
            if len(cases) < size:
                return
