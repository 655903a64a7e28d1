"""The paths that a run reached in one kernel, and how its results store them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from attncheck.reference.wording import count, listing

_MOST_PATHS = 4096
_LONGEST_SHOWN = 160


class PathNumbers:
    """Paths are numbered as they first appear in `results.jsonl`.

    A result has the names of those that are new, and one bit for each that it took.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def stored(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the keys that hold these paths in the next result that is written."""
        names = [*names]
        new = [x for x in names if x not in self._numbers][: _MOST_PATHS - len(self._numbers)]
        self._number(new)
        bits = sum(1 << self._numbers[name] for name in names if name in self._numbers)
        return {"paths": f"{bits:x}" if bits else None, "new_paths": new}

    def read(self, record: Mapping[str, Any]) -> list[str]:
        """Return the paths of the next result that is read."""
        self._number(map(str, record.get("new_paths", ())))
        bits = f"{int(record.get('paths') or '0', 16):b}"[::-1]
        return [name for name, bit in zip(self._numbers, bits, strict=False) if bit == "1"]

    def _number(self, names: Iterable[str]) -> None:
        for name in names:
            self._numbers.setdefault(name, len(self._numbers))


class Paths:
    def __init__(self) -> None:
        self.cases: Counter[str] = Counter()  # that were tested on each path
        self.examples: dict[str, str] = {}  # the first of them
        self.signatures: set[int] = set()  # as hashes

    def add(self, names: Iterable[str], case: object) -> None:
        """Count a tested case that took these paths."""
        if names := [*names]:
            self.examples |= {name: str(case) for name in names if name not in self.cases}
            self.cases.update(names)
            if len(self.signatures) < _MOST_PATHS:
                self.signatures.add(hash(frozenset(names)))

    @property
    def once(self) -> list[str]:
        """The paths that only one case took."""
        return [name for name, cases in self.cases.items() if cases == 1]

    def __str__(self) -> str:
        more = " or more" * (len(self.signatures) >= _MOST_PATHS)
        signatures = count(len(self.signatures), "signature") + more
        text = f"{count(len(self.cases), 'path')} of its dispatch, in {signatures}"
        return f"{text}; only once {named(self.once)}" if self.once else text


def named(paths: Iterable[str]) -> str:
    """Return a few of the paths in one phrase. A GPU kernel's name can fill a page."""
    half = _LONGEST_SHOWN // 2  # a template's instances differ chiefly at the end
    short = (x if len(x) <= _LONGEST_SHOWN else f"{x[:half]}...{x[-half:]}" for x in paths)
    return listing([f"`{each}`" for each in short], most=3)
