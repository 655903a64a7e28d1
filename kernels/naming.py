"""Which names mean one kernel, in another checkout and under the command, `check` or pytest."""

import fnmatch
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

Parts = tuple[str, ...]  # the folders or packages, the module and the function


@dataclass(frozen=True)
class Identity:
    """A kernel's name in a run, and where it was found."""

    name: str
    address: str | None = None
    aliases: tuple[str, ...] = ()  # other `--kernel` values that give the same function
    folder: str | None = None  # the run's working folder
    is_ambiguous: bool = False  # another run gave this name to another file

    @cached_property
    def place(self) -> str:
        """Its `--kernel` value, from the working folder if it lies there, or else its name."""
        if self.is_ambiguous and self.address:
            return self.address
        found = (x for x in (self.name, self.address, *self.aliases) if x and ":" in x)
        is_registered = self.address == self.name or str(self.address).startswith("attncheck.")
        place = self.name if is_registered else next(found, self.name)
        return place.removeprefix(f"{self.folder}/") if self.folder else place

    @cached_property
    def parts(self) -> Parts:
        return _parts(self.place)

    @property
    def key(self) -> tuple[str, Parts]:
        """What its results are merged by. Functions in two files may have one name."""
        if self.place.startswith("/"):
            return self.name, self.parts if self.is_ambiguous else self.parts[-2:]
        return "" if ":" in self.name else self.name, self.parts

    def is_named_by(self, pattern: str) -> bool:
        """Return whether an entry's `kernel` means it. A path may leave out its first folders."""
        pattern, names = pattern.lower(), [self.name, self.place, *self.aliases]
        spellings = {x.lower() for x in (self.name, self.place, *map(short_name, names))}
        if pattern in spellings or any(fnmatch.fnmatchcase(x, pattern) for x in spellings):
            return True
        ending = _parts(pattern)
        paths = (_parts(x.lower()) for x in (*names, self.address) if x)
        return len(ending) > 1 and any(each[-len(ending) :] == ending for each in paths)

    def shortest(self, among: Iterable["Identity"]) -> str:
        """Return its place with only the folders that tell it from the others."""
        file, _, function = self.place.rpartition(":")
        if not file.endswith(".py"):
            return self.place
        kept = max(1, _telling(self, among) - 1) + file.endswith("/__init__.py")
        return f"{PurePosixPath(*PurePosixPath(file).parts[-kept:])}:{function}"


def short_name(kernel: str) -> str:
    """Return a kernel's name without its folder, which differs from one checkout to the next."""
    file, colon, function = kernel.rpartition(":")
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{function}" if colon and file.endswith(".py") else kernel


def pairs(olds: Sequence[Identity], news: Sequence[Identity]) -> Iterator[tuple[int, int]]:
    """Yield the indices of the kernels that are the same in two releases.

    Where several on one side share a file's name, the folders that tell them apart must agree.
    """
    scores = [[_likeness(old, new) for new in news] for old in olds]
    needs = [[_telling(each, side) for each in side] for side in (olds, news)]
    for i, j in itertools.product(range(len(olds)), range(len(news))):
        if scores[i][j] >= max(needs[0][i], needs[1][j], *scores[i], *(x[j] for x in scores)):
            yield i, j


def _parts(place: str) -> Parts:
    home, colon, function = place.rpartition(":")
    if not colon:
        return (place,)
    steps = re.split(r"[\\/]", home[:-3]) if home.endswith(".py") else home.split(".")
    return (*(x for x in steps if x not in ("", ".", "__init__")), function)


def _likeness(first: Identity, second: Identity) -> float:
    """Return how many parts agree from the end: at least a module and a function, or the name."""
    if first.parts == second.parts:
        return math.inf
    both = itertools.product(_paths(first), _paths(second))
    shared = max(_shared(one[::-1], other[::-1]) for one, other in both)
    return shared if shared > 1 else int(first.name == second.name)


def _paths(kernel: Identity) -> Collection[Parts]:
    """Return the paths that it may have been meant by. Only a bare function leaves that open."""
    others = [kernel.address, *(kernel.aliases if ":" not in kernel.name else ())]
    return {kernel.parts, *(_parts(each) for each in others if each)}


def _telling(kernel: Identity, among: Iterable[Identity]) -> int:
    """Return how many of its last parts it takes to tell it from the others."""
    rivals = [(x, n) for x in among if 0 < (n := _likeness(kernel, x)) < math.inf]
    below_their_root = (len(kernel.parts) - _shared(kernel.parts, x.parts) for x, _ in rivals)
    return min(1 + int(max((n for _, n in rivals), default=0)), max([2, *below_their_root]))


def _shared(first: Parts, second: Parts) -> int:
    steps = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], steps))
