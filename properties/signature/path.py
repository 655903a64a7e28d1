"""What is known of one path, besides its name."""

from typing import NamedTuple


class Path(NamedTuple):
    other_side: str | None = None  # the name of the path that its branch did not take
    numbers: tuple[int, ...] = ()  # constants in its condition, at which it may turn
    near: tuple[int, ...] = ()  # those in the rest of its function


Signature = dict[str, Path]  # by name, in the order in which they were first taken
