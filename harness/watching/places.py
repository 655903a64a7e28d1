"""Naming where in a program a call was made.

The modules are read from the stack, since hooks on them would slow every one, and would change what
a compiler traces. Only torch's own frames are read, since Python keeps alive whatever it has shown
of a frame.
"""

import gc
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

_CALLING = Module._call_impl.__code__
_NOT_THE_PROGRAM = ("torch.", "attncheck.watching.", "contextlib.")
_LIKE_ATTENTION = re.compile(r"Attention$|Attn$")
MOST_MODELS = 16  # later ones share their rows
_MOST_DEPTH = 8


class Place(NamedTuple):
    model: str  # the class of the outermost module, or nothing
    path: str  # of the innermost module within it, or else a file and line


class Places:
    def __init__(self) -> None:
        self._of_module = WeakIdKeyDictionary()
        self._models: Counter[str] = Counter()
        self._silent: dict[Place, None] = {}

    @property
    def silent(self) -> list[Place]:
        """The modules that are named like attention, and within which no call was seen."""
        return [*self._silent]

    def here(self) -> Place:
        frames = _frames()
        if (inner := next((x for x in frames if x.f_code is _CALLING), None)) is None:
            return Place("", _line())
        module = inner.f_locals["self"]
        if module not in self._of_module:
            running = [x.f_locals["self"] for x in frames if x.f_code is _CALLING]
            modules = [*running[::-1], module]
            self._name(
                self._root(next(x for x in modules if any(y is module for y in x.modules())))
            )
        place: Place = self._of_module[module]
        path = place.path if self._silent else ""
        while path:
            self._silent.pop(Place(place.model, path), None)
            path = path.rpartition(".")[0]
        return place

    def _root(self, module: Module) -> Module:
        """Return the model around a module, even if the program calls its layers one by one."""
        for _ in range(_MOST_DEPTH if self._models.total() < MOST_MODELS else 0):
            if module in self._of_module or (parent := _parent(module)) is None:
                break
            module = parent
        return module

    def _name(self, root: Module) -> None:
        kind = type(root).__name__
        known = next((self._of_module[x] for x in [root] if x in self._of_module), None)
        self._models[kind] += known is None
        number = self._models[kind]
        label = f" {number}" if number < MOST_MODELS else f" {MOST_MODELS} or later"
        model = known.model if known else kind + label * (number > 1)
        for path, module in root.named_modules(
            prefix=known.path if known and known.path != kind else ""
        ):
            if module not in self._of_module:
                self._of_module[module] = place = Place(model, path or kind)
                if path and _LIKE_ATTENTION.search(type(module).__name__):
                    self._silent[place] = None


def is_recomputed() -> bool:
    """Return whether a forward pass runs inside a backward one, as under checkpointing."""
    return bool(torch._C._current_graph_task_id() != -1)


def _parent(module: Module) -> Module | None:
    """Ask the garbage collector who holds the module as a child. Torch keeps no such link."""
    tables = [
        each
        for each in gc.get_referrers(module)
        if issubclass(type(each), dict)
        and all(x is None or issubclass(type(x), Module) for x in [*dict.values(each)])
    ]
    if not tables:
        return None
    holders = gc.get_referrers(*tables)  # a module, or its `__dict__`, by the version of Python
    holders += gc.get_referrers(*(x for x in holders if type(x) is dict and "_modules" in x))
    modules = (each for each in holders if issubclass(type(each), Module))
    return next((x for x in modules if any(y is module for y in x._modules.values())), None)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back  # its own would refer to itself
    while frame:
        yield frame
        frame = frame.f_back


def _line() -> str:
    for frame in _frames():
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_PROGRAM):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return "unknown"
