"""What a watch checks, and what it may write. It is read before the program imports torch."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attncheck.reference.errors import InputError, about, brief
from attncheck.reference.fields import integer, word

EVERY = 32
MAX_DISK = 256  # MiB
_FIRST_CALLS = 128


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path | None = None
    layers: tuple[str, ...] = ()
    #: By module:name, with the declarations that follow it.
    functions: dict[str, dict[str, str]] = field(default_factory=dict)
    every: int = EVERY
    first_calls: int = _FIRST_CALLS  # of the whole watch, which are all checked
    rows: int | None = None  # the most queries of a head to check
    is_whole: bool = False  # no call is sampled, however large
    max_disk: int = MAX_DISK

    @classmethod
    def read(
        cls,
        out: str | Path | None,
        layers: str | Sequence[str] | None,
        functions: str | Sequence[str] | None,
        every: int | None,
        rows: int | str | None,
        max_disk: int | None,
    ) -> "Options":
        def number(name: str, value: object, least: int = 1, most: int = 2**31) -> int | None:
            with about(name):
                return None if value is None else int(integer(least, most)(value))

        is_whole, disk = word(rows) == "all", number("max_disk", max_disk, 0)
        if not isinstance(out, str | os.PathLike | None):
            raise InputError(
                f"out names a folder, and a watch needs no model; got a {type(out).__name__}"
            )
        return cls(
            out=None if out is None else Path(out).absolute(),  # the program may change folders
            layers=_several("layers", layers, "layers.7"),
            functions=dict(
                map(_function, _several("functions", functions, "mine.layers:attention"))
            ),
            every=number("every", every) or EVERY,
            first_calls=_FIRST_CALLS * (every is None),
            rows=None if is_whole else number("rows", rows, 16, 2**16),
            is_whole=is_whole,
            max_disk=MAX_DISK if disk is None else disk,
        )

    def chooses(self, path: str) -> bool:
        """Return whether a pattern matches whole parts of the path, as layers.1 in a.layers.1.b."""
        matches = (fnmatch.fnmatchcase(f".{path}.", f"*.{each}.*") for each in self.layers)
        return not self.layers or any(matches)


def _several(name: str, given: object, example: str) -> tuple[str, ...]:
    several = given if isinstance(given, list | tuple | set) else () if given is None else (given,)
    if not all(isinstance(each, str) for each in several):
        raise InputError(f'{name}: expected text, such as "{example}", got {brief(given)}')
    return tuple(several)


def _function(given: str) -> tuple[str, dict[str, str]]:
    place, *words = given.split() or [""]
    module, _, name = place.partition(":")
    parts = [*module.split("."), *name.split(".", 1)]
    if module.endswith(".py") or not all(each.isidentifier() for each in parts):
        raise InputError(
            f"a function to watch is named as it is imported, as in mine.layers:attention, got "
            f"{brief(given)}. In a script, or with the function at hand, use @attncheck.watched"
        )
    if not all("=" in each for each in words):
        raise InputError(f"a declaration is written as in causal=true, got {brief(given)}")
    return place, {x: y for x, _, y in (each.partition("=") for each in words)}
