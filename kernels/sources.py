"""The files that a kernel comes from, so that a run can tell when they have changed."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from attncheck.kernels.contract import Kernel

_TOOLCHAIN = {"attncheck", "numpy", "torch", "triton", *sys.stdlib_module_names}
_MOST_FILES = 1000


class _Module(NamedTuple):
    name: str
    file: Path | None


def file_of(kernel: Kernel) -> Path | None:
    """Return the file that defines the kernel's function."""
    try:
        file = Path(inspect.getfile(inspect.unwrap(kernel)))
    except TypeError:
        return None
    return file.resolve() if file.is_file() else None


def digests(kernel: Kernel) -> dict[str, str]:
    """Return a digest of the kernel's module and of each that it imports, by the module's name.

    The imports are read from the source, so they are the same whatever else a process has loaded.
    An installed or compiled module is marked so, and its own imports are not followed.
    """
    found: dict[str, str] = {}
    waiting = [*_homes(kernel)]
    while waiting and len(found) < _MOST_FILES:
        name, file = module = waiting.pop(0)
        if file is None or not file.is_file():
            continue
        is_installed = {"site-packages", "dist-packages"} & {*file.parts}
        mark = " (compiled)" if file.suffix != ".py" else " (installed)" if is_installed else ""
        if name + mark in found:
            continue
        text = file.read_bytes().replace(b"\r\n", b"\n")
        found[name + mark] = hashlib.sha256(text).hexdigest()[:16]
        if not mark:
            waiting += (x for each in _imports(module, text) for x in _along(each, file.parent))
    return dict(sorted(found.items()))


def _homes(kernel: Kernel) -> Iterator[_Module]:
    """Yield the module that it was named by, and the one that defines its function."""
    place = (kernel.source or kernel.address or "").rpartition(":")[0]
    named = [Path(place)] if place.endswith(".py") else [x.file for x in _along(place)][-1:]
    for file in filter(None, [*named, file_of(kernel)]):
        packages = [x.name for x in file.parents[: _depth(file)]][::-1]
        steps = [*packages, *([file.stem] if file.stem != "__init__" else [])]
        if not file.is_relative_to(Path(__file__).parent):  # ours has a version instead
            yield _Module(".".join(steps), file)


def _depth(file: Path) -> int:
    return next((n for n, x in enumerate(file.parents) if not (x / "__init__.py").exists()), 0)


def _imports(module: _Module, text: bytes) -> Iterator[str]:
    """Yield the full name of all that the source imports, in functions too."""
    assert module.file is not None
    package = module.name.split(".")[: None if module.file.stem == "__init__" else -1]
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError):
        return  # Python never imported it
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, x.name])) for x in node.names)


def _along(name: str, beside: Path | None = None) -> Iterator[_Module]:
    """Yield each package and module on the way to a name, without importing any."""
    steps, folders = name.split("."), [*sys.path, *([str(beside)] if beside else [])]
    for number in range(1, len(steps) + 1) if name and steps[0] not in _TOOLCHAIN else ():
        so_far = ".".join(steps[:number])
        loaded = getattr(sys.modules.get(so_far), "__spec__", None)
        if (spec := loaded or PathFinder.find_spec(steps[number - 1], folders)) is None:
            return
        folders = list(spec.submodule_search_locations or ())
        yield _Module(so_far, Path(spec.origin) if spec.origin else None)
