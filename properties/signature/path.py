"""What is known of one path, besides its name."""

from collections.abc import Iterable
from typing import NamedTuple

LAUNCHES = "launches "  # begins the name of a path that is a GPU kernel


class Path(NamedTuple):
    other_side: str | None = None  # the name of the path that its branch did not take
    numbers: tuple[int, ...] = ()  # constants in its condition, at which it may turn
    near: tuple[int, ...] = ()  # those in the rest of its function
    place: str | None = None  # the code that it leads to, which other paths may lead to as well


Signature = dict[str, Path]  # by name, in the order in which they were first taken


def launches_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in names if name.startswith(LAUNCHES))


def in_python(names: Iterable[str]) -> list[str]:
    """Return the paths that are no GPU kernels. They are the kernel's own choices for certain."""
    return [name for name in names if not name.startswith(LAUNCHES)]
