"""The kernel's part of a reproducer: its own file, without what needs attncheck."""

import ast
import inspect
import sys
import tokenize
from dataclasses import dataclass
from pathlib import Path

from attncheck.kernels import adapters
from attncheck.kernels.contract import Kernel
from attncheck.reference.errors import InputError

_ADAPTERS = Path(adapters.__file__).parent
_CHECKS = ("check", "check_case", "as_tests")
_STAND_IN = """\
import sys, unittest.mock

# The kernel's source names attncheck, and does not need it.
attncheck = sys.modules["attncheck"] = unittest.mock.MagicMock(Unsupported=NotImplementedError)
attncheck.kernel = lambda function=None, **_: function or (lambda function: function)
"""


@dataclass(frozen=True)
class KernelText:
    code: str
    name: str  # an expression for the kernel, once the code has run
    needs_attncheck: bool = False  # since that is the kernel's library


def text_of(kernel: Kernel) -> KernelText:
    if code := getattr(kernel.function, "standalone", None):
        return KernelText(code, "attention")
    if kernel.address is None:
        raise InputError("a script needs a kernel that stands at the top level of a file")
    place, _, name = (kernel.source or kernel.address).rpartition(":")
    if not place:  # a registered name
        place, name = kernel.function.__module__, kernel.function.__name__
    if "." not in place and not hasattr(sys.modules[place], "__path__"):
        place = inspect.getfile(sys.modules[place])
    if place.endswith(".py"):
        return _inlined(Path(place), name)
    is_ours = place.startswith("attncheck.")
    code = f"from {place} import {name.partition('.')[0]}\n"
    return KernelText(code if is_ours else _STAND_IN + code, name, is_ours)


def _inlined(path: Path, name: str) -> KernelText:
    is_adapter = path.is_relative_to(_ADAPTERS)
    source = _with_shared_files(path, set()) if is_adapter else _read(path)
    body = ast.parse(source).body
    imports = [node for node in body if _modules(node) & {"attncheck"}]
    aliases = (each for node in imports for each in getattr(node, "names", ()))
    ours = {(each.asname or each.name).partition(".")[0] for each in aliases}
    paths = (text for node in ast.walk(ast.parse(source)) for text in _paths(node))
    is_library = any(text.startswith("attncheck.kernels") for text in paths)
    is_library = is_library or "merge_kernel" in source  # its parts come from `tiled`
    kept = _needed([node for node in body if not _is_a_test(node, ours)], name.partition(".")[0])
    dropped: list[ast.stmt | ast.expr] = [node for node in body if node not in kept]
    for node in (x for each in kept for x in ast.walk(each) if isinstance(x, ast.FunctionDef)):
        declarations = [each for each in node.decorator_list if _is_declaration(each, ours)]
        node.decorator_list = [each for each in node.decorator_list if each not in declarations]
        dropped += declarations
    imported = {module for node in kept for each in ast.walk(node) for module in _modules(each)}
    neighbours = not is_adapter and any(_is_beside(path, module) for module in imported)
    inner = (_modules(x) for node in kept for x in ast.walk(node) if x not in imports)
    is_used = any(_names(node) & ours for node in kept) or any("attncheck" in x for x in inner)
    dropped += imports * (not is_used)

    lines = source.split("\n")
    gone = {number for node in dropped for number in _lines_of(node)}
    futures = {n for node in body if "__future__" in _modules(node) for n in _lines_of(node)}
    start = [lines[number] for number in sorted(futures)]
    if (is_used or neighbours) and not is_library:
        start.append(_STAND_IN)
    if neighbours:
        start += ["import sys", f"sys.path.insert(0, {str(path.parent)!r})"]
    if any("__file__" in _names(node) for node in kept):
        start.append(f"__file__ = {str(path)!r}")
    rest: list[str] = []
    for line in (each for number, each in enumerate(lines) if number not in gone | futures):
        if line or rest[-2:] != ["", ""]:
            rest.append(line)
    return KernelText("\n".join([*start, "\n".join(rest).strip("\n"), ""]), name, is_library)


def _read(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _with_shared_files(path: Path, seen: set[Path]) -> str:
    """Return an adapter's source, with each file of `adapters/` in the place of its import."""
    lines = _read(path).split("\n")
    for node in ast.parse("\n".join(lines)).body:
        module = (isinstance(node, ast.ImportFrom) and node.module) or ""
        if module.startswith(f"{adapters.__name__}."):
            shared = _ADAPTERS.joinpath(*module.split(".")[3:]).with_suffix(".py")
            for number in _lines_of(node):
                lines[number] = ""
            if shared not in seen:
                seen.add(shared)
                lines[node.lineno - 1] = _with_shared_files(shared, seen)
    return "\n".join(lines)


def _lines_of(node: ast.stmt | ast.expr) -> range:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first - 1, node.end_lineno or first)


def _paths(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{each.name}" for each in node.names]
    return [each.name for each in node.names] if isinstance(node, ast.Import) else []


def _modules(node: ast.AST) -> set[str]:
    return {each.partition(".")[0] for each in _paths(node)}


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_beside(path: Path, module: str) -> bool:
    is_source = any(path.with_name(x).exists() for x in (f"{module}.py", module))
    return is_source or any(path.parent.glob(f"{module}.*so"))


def _is_declaration(decorator: ast.expr, ours: set[str]) -> bool:
    called = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
    return called.partition(".")[0] in ours and called.rpartition(".")[2] == "kernel"


def _is_a_test(node: ast.stmt, ours: set[str]) -> bool:
    if isinstance(node, ast.If) and "__name__" in _names(node.test):
        return True
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
        return True
    called = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(x.partition(".")[0] in ours and x.rpartition(".")[2] in _CHECKS for x in called)


def _needed(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Drop the functions that nothing leads to, unless another decorator may register them."""

    def is_optional(node: ast.stmt) -> bool:
        if not isinstance(node, ast.FunctionDef):
            return False
        return all("kernel" in ast.unparse(each).partition("(")[0] for each in node.decorator_list)

    if any(_names(node) & {"globals", "eval", "vars"} for node in body):
        return body
    kept = [node for node in body if not is_optional(node)]
    while True:
        names = {name}.union(*map(_names, kept))
        more = [x for x in body if x not in kept and getattr(x, "name", None) in names]
        if not more:
            return [node for node in body if node in kept]
        kept += more
