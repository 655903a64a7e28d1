"""Putting wrappers in the place of entry points, also of those that are imported later."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch
import wrapt

from attncheck.kernels.adapters.entry_point import EntryPoint, EntryPoints
from attncheck.kernels.libraries import entry_points
from attncheck.watching import interception
from attncheck.watching.dispatcher import watching_sdpa
from attncheck.watching.interception import WRAPPED, wrapped


class _Patches:
    def __init__(self) -> None:
        self._by_module: dict[str, EntryPoints] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the wrapper's id, with the wrapper
        self._owners: list[tuple[type, str, Any]] = []  # classes, with what they had

    def add(self, table: EntryPoints) -> None:
        for place, entry in table.items():
            module, _, name = place.partition(":")
            self._by_module.setdefault(module, {})[name] = entry
        replacements: dict[int, Any] = {}
        for name in {place.partition(":")[0] for place in table}:
            if not (loaded := sys.modules.get(name)):
                _patch_when_imported(name)
            elif loaded is not torch and getattr(loaded.__spec__, "_initializing", False):
                _patch_when_finished(name, loaded)
            else:
                replacements |= self._patch(name, loaded)
        _rebind(lambda value: replacements.get(id(value)) or self._compiled(value, replacements))

    def on_import(self, name: str, module: ModuleType) -> None:
        if name in self._by_module:
            self._patch(name, module)

    def undo(self) -> None:
        for owner, name, original in self._owners:
            if original is None:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        _rebind(lambda value: self._originals.get(id(value), (None,))[0])

    def _patch(self, module_name: str, module: ModuleType) -> dict[int, Any]:
        """Wrap those that this release of the library has. Return the wrappers by the old ids."""
        replacements = {}
        for place, entry in self._by_module[module_name].items():
            owner_name, _, name = place.rpartition(".")
            owner: Any = getattr(module, owner_name, None) if owner_name else module
            original = inspect.getattr_static(owner, name, None) if owner else None
            if original is None or id(original) in self._originals:
                continue
            is_decorated = isinstance(original, staticmethod | classmethod)
            # A partialmethod is called through what the class gives.
            function = original.__func__ if is_decorated else getattr(owner, name)
            if not callable(function):
                continue
            wrapper = (
                wrapped(function, entry)
                if isinstance(entry, EntryPoint)
                else entry(function, wrapped)
            )
            wrapper, own = (
                type(original)(wrapper) if is_decorated else wrapper,
                vars(owner).get(name),
            )
            setattr(owner, name, wrapper)
            self._originals[id(wrapper)] = original, wrapper
            if owner_name:
                self._owners.append((owner, name, own))
            else:
                replacements[id(original)] = wrapper
        return replacements

    def _compiled(self, value: Any, replacements: dict[int, Any]) -> Any:
        """Return a wrapper for an entry point that went through `torch.compile` before."""
        if type(value) is not FunctionType or "_torchdynamo_orig_callable" not in vars(value):
            return None
        plain = replacements.get(id(vars(value).get("__wrapped__")))
        if plain is None or WRAPPED not in vars(plain):
            return None
        wrapper = wrapped(value, vars(plain)[WRAPPED][1], is_compiled=True)
        self._originals[id(wrapper)] = value, wrapper
        return wrapper


_IN_FORCE: list[_Patches] = []
_AWAITED: set[str] = set()  # modules with a hook, which cannot be taken back


def _patch_when_imported(name: str) -> None:
    def patch(module: ModuleType) -> None:
        _AWAITED.discard(name)
        for patches in _IN_FORCE:
            patches.on_import(name, module)

    if name not in _AWAITED:
        _AWAITED.add(name)
        wrapt.register_post_import_hook(patch, name)


def _patch_when_finished(name: str, module: ModuleType) -> None:
    """Wait for a module that is half imported, as the one is that first imports torch."""
    spec: Any = module.__spec__
    plain = type(spec)

    def noticing(_: object, attribute: str, value: object) -> None:
        object.__setattr__(spec, attribute, value)
        if attribute == "_initializing" and not value:
            object.__setattr__(spec, "__class__", plain)
            for patches in _IN_FORCE:
                patches.on_import(name, module)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": noticing})


def _rebind(replacement: Callable[[Any], Any]) -> None:
    """Replace what modules hold, since `from library import function` has copied it there."""
    for module in [each for each in [*sys.modules.values()] if issubclass(type(each), ModuleType)]:
        names = object.__getattribute__(module, "__dict__")  # without loading a lazy one
        names.update({x: new for x, y in [*names.items()] if (new := replacement(y)) is not None})


def _compiling(compile: Callable[..., Any], _: Any) -> Callable[..., Any]:
    """Return a `torch.compile` that keeps the wrapper of an entry point outside the graph."""

    @functools.wraps(compile)
    def watching(model: Any = None, **options: Any) -> Any:
        if type(model) is not FunctionType or WRAPPED not in vars(model):
            return compile(model, **options)
        function, entry = vars(model)[WRAPPED]
        if model.__wrapped__ is not function:  # type: ignore[attr-defined]
            return compile(model, **options)  # a decorator has copied the mark
        return wrapped(compile(function, **options), entry, is_compiled=True)

    return watching


def _replaying(replay: Callable[..., Any], _: Any) -> Callable[..., Any]:
    @functools.wraps(replay)
    def watching(graph: Any) -> Any:
        interception.unseen("CUDAGraph.replay", "any attention in the graph runs unseen")
        return replay(graph)

    return watching


_OF_TORCH: EntryPoints = {
    "torch:compile": _compiling,
    "torch.cuda.graphs:CUDAGraph.replay": _replaying,
}


@contextmanager
def listening(listener: interception.Listener, own: EntryPoints) -> Iterator[None]:
    """Tell the listener of each call. The patches last as long as the outermost watch."""
    with ExitStack() as stack:
        if not _IN_FORCE:
            _IN_FORCE.append(patches := _Patches())
            stack.callback(_IN_FORCE.clear)
            stack.callback(patches.undo)
            stack.enter_context(watching_sdpa())
            own = entry_points() | _OF_TORCH | own
        _IN_FORCE[0].add(own)
        interception.LISTENERS.append(listener)
        try:
            yield
        finally:
            interception.LISTENERS[:] = [x for x in interception.LISTENERS if x is not listener]
