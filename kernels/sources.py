"""The files that a kernel comes from, so that a run can tell when they have changed."""

import ast
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the gate reads digests, and has no torch
    from attncheck.kernels.contract import Kernel

_TOOLCHAIN = {"attncheck", "numpy", "torch", "triton", *sys.stdlib_module_names}
_MOST_FILES = 1000


class _Module(NamedTuple):
    name: str
    file: Path | None


def file_of(kernel: "Kernel") -> Path | None:
    """Return the file that defines the kernel's function, or its class."""
    function = inspect.unwrap(kernel)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    try:
        file = Path(inspect.getfile(function if inspect.isroutine(function) else type(function)))
    except (TypeError, OSError):
        return None
    return file.resolve() if file.is_file() else None


def files_of(kernel: "Kernel") -> dict[str, Path]:
    """Return the kernel's module and each that it imports, by the module's name.

    The imports are read from the source, so they are the same whatever else a process has loaded.
    A compiled module, or one of another installed package, is marked so and not followed.
    """
    found: dict[str, Path] = {}
    waiting = [*_homes(kernel)]
    own = {each.name.partition(".")[0] for each in waiting}
    while waiting and len(found) < _MOST_FILES:
        name, file = module = waiting.pop(0)
        if file is None or not file.is_file():
            continue
        is_foreign = is_installed(file) and name.partition(".")[0] not in own
        mark = " (compiled)" if file.suffix != ".py" else " (installed)" if is_foreign else ""
        if name + mark not in found:
            found[name + mark] = file.resolve()
            imports = () if mark else _imports(module, file.read_bytes())
            waiting += (x for each in imports for x in _along(each, file.parent))
    return dict(sorted(found.items()))


def is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def digest(file: Path) -> str:
    """Return a digest that is the same whatever line ends a checkout gave the file."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _homes(kernel: "Kernel") -> Iterator[_Module]:
    """Yield the modules that it was named by, and the one that defines its function."""
    named: list[Path | None] = []
    for address in [kernel.source or kernel.address] if kernel.address else kernel.aliases:
        place = str(address).rpartition(":")[0]
        named += [Path(place)] if place.endswith(".py") else [x.file for x in _along(place)][-1:]
    for file in filter(None, [*named, file_of(kernel)]):
        packages = [x.name for x in file.parents[: _depth(file)]][::-1]
        steps = [*packages, *([file.stem] if file.stem != "__init__" else [])]
        is_ours = file.is_relative_to(Path(__file__).parent)  # which has a version instead
        if not is_ours and steps[0] not in _TOOLCHAIN:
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
