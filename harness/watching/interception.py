"""Standing between a program and an entry point, and telling the listeners of each call."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from attncheck.kernels.adapters.entry_point import Arguments, Call, EntryPoint, Reading
from attncheck.reference.errors import Unsupported

TRACED = "traced by torch.compile or an export, whose runs cannot be seen"
_CAPTURED = "captured in a CUDA graph, whose replays cannot be seen"


@dataclass(frozen=True)
class Intercepted:
    """A call that has returned."""

    entry: EntryPoint
    read: Callable[[], Reading]  # it raises `Unsupported` if the call cannot be judged
    result: Any
    first_node: int  # the autograd nodes that it made have this number, or a later one
    inner: Sequence["Intercepted"]  # the calls that it made to other entry points


class Listener(Protocol):
    def on_call(self, call: Intercepted) -> None: ...

    def on_unseen(self, name: str, reason: str) -> None: ...


class _Thread(threading.local):
    #: Inside an entry point, the calls that it has made to others.
    inner: list[Intercepted] | None = None
    defers = False
    is_judging = False


LISTENERS: list[Listener] = []
THREAD = _Thread()
#: Each wrapper's function and entry point. A wrapper outlives its watch, and then only forwards.
WRAPPED = "attncheck_wrapped"
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LISTENERS.clear)


def wrapped(
    function: Callable[..., Any], entry: EntryPoint, *, is_compiled: bool = False
) -> Callable[..., Any]:
    name = entry.name

    def watching(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            note_traced(name)
            return function(*args, **kwargs)
        return intercepted(entry, function, args, kwargs, is_compiled=is_compiled)

    if not torch.compiler.is_compiling():
        functools.update_wrapper(watching, function, updated=())
        vars(watching)[WRAPPED] = function, entry
    return watching


def note_traced(name: str) -> None:
    unseen(name, TRACED)


# As `torch.compiler.assume_constant_result` does, without the seconds that importing it takes.
# The compiler then runs the function as it traces, and the graph stays as it would have been.
vars(note_traced)["_dynamo_marked_constant"] = True


def unseen(name: str, reason: str) -> None:
    for listener in LISTENERS if THREAD.inner is None and not THREAD.is_judging else ():
        listener.on_unseen(name, reason)


def intercepted(
    entry: EntryPoint,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    is_compiled: bool = False,
) -> Any:
    """Make the call. Of entry points that call each other, the outermost is reported."""
    if not LISTENERS or THREAD.is_judging:
        return function(*args, **kwargs)
    before = _copies(entry, function, args, kwargs) if entry.overwrites else {}
    rows = _last_rows([*args, *kwargs.values()]) if entry.is_users else []
    outer, first_node = (THREAD.inner, THREAD.defers), torch._C._autograd._get_sequence_nr()
    inner: list[Intercepted] = []
    THREAD.inner, THREAD.defers = inner, entry.defers and (outer[0] is None or outer[1])
    try:
        result = function(*args, **kwargs)
    finally:
        THREAD.inner, THREAD.defers = outer

    @functools.cache
    def read() -> Reading:
        given = Arguments(function, args, kwargs)
        _require_real([*given.values.values(), *args])
        if rows and not all(map(torch.equal, rows, _last_rows([*args, *kwargs.values()]))):
            raise Unsupported("it changed q, k or v in place")
        given.values |= before
        reading = entry.read(Call(given, result, [each.read() for each in inner], is_compiled))
        given.require_all_read()
        return reading

    call = Intercepted(entry, read, result, first_node, inner)
    if THREAD.inner is not None:
        THREAD.inner.append(call)
    if (THREAD.inner is None or THREAD.defers) and not (entry.defers and inner):
        for listener in [*LISTENERS]:
            listener.on_call(call)
    return result


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the harness's own work from the program's modes, and from the listeners."""
    was_judging, THREAD.is_judging = THREAD.is_judging, True
    try:
        with _disable_current_modes(), ExitStack() as popped:
            while torch._C._len_torch_function_stack():  # the reference has such a mode of its own
                popped.enter_context(_pop_mode_temporarily())
            yield
    finally:
        THREAD.is_judging = was_judging


@contextmanager
def computing() -> Iterator[None]:
    """Keep the program's autocast and inference mode from the reference."""
    with unobserved(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


def _copies(
    entry: EntryPoint, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Tensor]:
    with (
        suppress(TypeError, AttributeError),
        unobserved(),
    ):  # the call itself will say what is wrong
        given = Arguments(function, args, kwargs)
        return {name: given.get(name).detach().clone() for name in entry.overwrites}
    return {}


def _last_rows(values: Sequence[Any]) -> list[Tensor]:
    """Copy a few bytes of the first three tensors. A rotary embedding would keep a first row."""
    tensors = [each for each in values if isinstance(each, Tensor)][:3]
    with suppress(Unsupported, IndexError, RuntimeError), computing():
        _require_real(tensors)
        rows = (each.detach()[(-1,) * (each.ndim - 1)] for each in tensors)
        return [x.clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in rows]
    return []


def _require_real(values: Sequence[Any]) -> None:
    tensors = [each for each in values if isinstance(each, Tensor)]
    if torch._C._is_tracing() or not tensors or any(each.is_meta for each in tensors):
        raise Unsupported("it was traced, and had no values")
    for each in tensors:
        if type(each) not in (Tensor, torch.nn.Parameter) or each.is_nested:
            raise Unsupported(
                f"it was given a {'nested tensor' if each.is_nested else type(each).__name__}"
            )
        if torch._C._functorch.is_functorch_wrapped_tensor(each):
            raise Unsupported("it ran under vmap or another transform of torch.func")
    if strange := {each.device.type for each in tensors} - {"cpu", "cuda"}:
        raise Unsupported(f"the reference does not run on {strange.pop()}")
    if any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing():
        raise Unsupported(_CAPTURED)
