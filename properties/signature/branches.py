"""The branches that a call takes in the kernel's Python, down to each part of `a and b`.

A path is named by its function and the text of its condition, so it keeps its name when lines move.
"""

import contextlib
import dis
import gc
import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from attncheck.properties.signature.path import Path, Signature

# Their branches say nothing of the kernel, and there are very many.
_NOT_THE_KERNEL = (
    *sys.stdlib_module_names,
    *("torch", "triton", "numpy", "jax", "jaxlib", "sympy", "mpmath", "einops", "cutlass", "cuda"),
    *("jinja2", "filelock", "packaging", "typing_extensions", "pytest", "_pytest", "attncheck"),
)
_OUR_KERNELS = tuple(
    f"attncheck.kernels.{x}"
    for x in ("adapters", "delta_rule", "elementwise", "faults", "sdpa", "sound", "tiled", "triton")
)
_MOST_STEPS = 30_000  # instructions in one pass. What comes later goes unseen
_LONGEST_TEXT = 160
_NOT_A_VALUE = ("TO_BOOL", "EXTENDED_ARG", "COPY", "NOP")


class _Branch(NamedTuple):
    target: int  # the offset that it may jump to
    names: tuple[str, str]  # of the path that goes on, and of the one that jumps
    numbers: tuple[int, ...]


class _Function(NamedTuple):
    name: str | None  # of the path that calls it
    branches: dict[int, _Branch]  # by offset
    numbers: tuple[int, ...]


_FUNCTIONS: dict[tuple[CodeType, str], _Function | None] = {}


@contextlib.contextmanager
def watched(found: Signature) -> Iterator[None]:
    """Add the paths that this thread takes. Under a debugger or a coverage tool, add none."""
    if sys.gettrace() is not None:
        yield
        return
    frame = sys._getframe()
    frame.f_trace_opcodes = True  # or Python 3.12 reports no instruction of any frame
    collects = gc.isenabled()
    gc.disable()  # finalisers would seem to be the kernel's
    sys.settrace(_Trace(found).on_call)
    try:
        yield
    finally:
        sys.settrace(None)
        frame.f_trace_opcodes = False
        if collects:
            gc.enable()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Pause the watch. Taking it off would lose the rest of the caller, in Python 3.13."""
    trace = getattr(sys.gettrace(), "__self__", None)
    if not isinstance(trace, _Trace) or trace.is_paused:
        yield
        return
    trace.is_paused = True
    try:
        yield
    finally:
        trace.is_paused = False


class _Trace:
    def __init__(self, found: Signature) -> None:
        self._found, self._steps = found, 0
        self.is_paused = False  # also in an import, which happens in one call only

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
        self.is_paused = event != "return"
        return self._on_import

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        if self.is_paused:
            return None
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return self._on_import(frame, event, argument)
        key = frame.f_code, frame.f_code.co_filename
        if key not in _FUNCTIONS:
            _FUNCTIONS[key] = _read(frame) if _is_the_kernels(frame) else None
        if (function := _FUNCTIONS[key]) is None or self._steps > _MOST_STEPS:
            return None
        if function.name:
            self._found.setdefault(function.name, Path(near=function.numbers))
        if not function.branches:
            return None
        last: _Branch | None = None

        def on_step(frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
            nonlocal last
            branch = function.branches.get(frame.f_lasti)
            if last and branch is not last and event == "opcode":
                jumped = frame.f_lasti == last.target
                if last.names[jumped] not in self._found:
                    place = f"{frame.f_code.co_qualname} at {frame.f_lasti}"
                    path = Path(last.names[not jumped], last.numbers, function.numbers, place)
                    self._found[last.names[jumped]] = path
            last = branch if event == "opcode" else None
            self._steps += 1
            if self._steps > _MOST_STEPS:
                frame.f_trace_opcodes = False
            return on_step

        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_step, False, True
        return on_step


def _is_the_kernels(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__", "builtins"))
    return module.startswith(_OUR_KERNELS) or module.partition(".")[0] not in _NOT_THE_KERNEL


def _read(frame: FrameType) -> _Function:
    code, branches, seen = frame.f_code, {}, Counter[str]()
    steps = [*dis.get_instructions(code)]
    constants = [
        (step.positions, [*_numbers(step, frame)])
        for step, following in itertools.pairwise(steps)
        if following.opname != "BINARY_SUBSCR" and following.argrepr != "[]"  # as in shape[2]
    ]
    where = code.co_qualname.replace(".<locals>", "")
    for place, step in enumerate(steps):
        if "JUMP" not in step.opname or "_IF_" not in step.opname:
            continue
        value = next(x for x in steps[place - 1 :: -1] if x.opname not in _NOT_A_VALUE)
        text = _text(code, value.positions) + " is None" * ("NONE" in step.opname)
        seen[text] += 1
        again = f" #{seen[text]}" * (seen[text] > 1)
        names = f"{where}: not ({text}){again}", f"{where}: {text}{again}"
        jumps_if_false = "FALSE" in step.opname or "NOT_NONE" in step.opname
        inside = (n for at, each in constants if _is_inside(at, value.positions) for n in each)
        branch = _Branch(step.argval, names[::-1] if jumps_if_false else names, _distinct(inside))
        branches[step.offset] = branch
        if steps[place - 1].opname == "EXTENDED_ARG":  # Python 3.11 reports only this one
            branches[steps[place - 1].offset] = branch
    name = None if code.co_name.startswith("<") else f"{where} is called"
    return _Function(name, branches, _distinct(n for _, each in constants for n in each))


def _numbers(step: dis.Instruction, frame: FrameType) -> Iterator[int]:
    """Yield the whole numbers that an instruction loads, as a constant or from its module."""
    value: Any = step.argval if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None
    if step.opname == "LOAD_GLOBAL":
        value = frame.f_globals.get(step.argval)
    each = [*value][:16] if type(value) in (tuple, frozenset, list, set, dict) else [value]
    yield from (x for x in each if type(x) is int and 0 < x < 2**24)


def _distinct(numbers: Iterable[int]) -> tuple[int, ...]:
    return (*sorted({*numbers}),)


def _span(at: dis.Positions | None) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (each or 0 for each in at or (0,) * 4)
    return (line, column), (last_line, last_column)


def _is_inside(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    return _span(outer)[0] <= _span(inner)[0] and _span(inner)[1] <= _span(outer)[1]


def _text(code: CodeType, at: dis.Positions | None) -> str:
    """Return the source at these positions, or the line's number where there is no source."""
    (first, start), (last, end) = _span(at)
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    source = b"".join([*lines[:-1], lines[-1][:end]])[start:].decode(errors="replace")
    return " ".join(source.split())[:_LONGEST_TEXT] or f"the condition in line {first}"
