"""How `watch` reads the calls that a program makes to a library.

An adapter turns a case into a call. A reader, in the `calls.py` beside it, turns a call into the
arguments of `assert_attention_close`. It imports no library, and changes nothing that it is given.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported
from attncheck.reference.problem import Functions

_SIGNATURES = WeakIdKeyDictionary()


class Operand(NamedTuple):
    """Q, K, V or out. `view` takes it from the program's tensor, and its gradient likewise."""

    source: Tensor
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True, kw_only=True)
class Reading:
    backend: str
    arithmetic: Arithmetic
    operands: Mapping[str, Operand]
    #: Masks, lengths and the like, by the names of `assert_attention_close`. None is left out.
    tensors: Mapping[str, Tensor | None] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    functions: Functions = field(default_factory=Functions)
    #: What makes more `tensors` and `settings`, if that is too slow for a call that goes unchecked.
    details: Callable[[], Mapping[str, Any]] = dict
    #: Why its values cannot be judged, if only NaN can be.
    obstacle: str | None = None
    defines_empty_rows: bool = True  # they may hold any number, but no NaN
    warning: str | None = None
    advice: str | None = None  # to go with a failure


class Arguments:
    """A call's arguments by name, with their defaults. It notes which have been read."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ):
        if function not in _SIGNATURES:
            called = function.forward if isinstance(function, Module) else function
            _SIGNATURES[function] = inspect.signature(called)
        signature: inspect.Signature = _SIGNATURES[function]
        self.parameters = signature.parameters
        self.values: dict[str, Any] = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            is_rest = self.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            self.values |= value if is_rest else {name: value}
        self._read: set[str] = set()

    def get(self, *names: str, default: Any = None) -> Any:
        """Return the first of these that the call has, as one thing has many names."""
        for name in names:
            self._read.add(name)
            if name in self.values:
                return self.values[name]
            if name in self.parameters and self._default(name) is not inspect.Parameter.empty:
                return self._default(name)
        return default

    def ignore(self, *names: str) -> None:
        """Note arguments that do not change what the result should be."""
        self._read.update(names)

    def require_all_read(self) -> None:
        """Raise `Unsupported` if one that nothing has read leaves its default."""
        for name, value in self.values.items():
            default = self._default(name) if name in self.parameters else None
            is_plain = isinstance(value, bool | int | float | str) and value == default
            if not (name in self._read or value is None or value is default or is_plain):
                raise Unsupported(f"its argument {name} is not read")

    def _default(self, name: str) -> Any:
        return self.parameters[name].default


class Call(NamedTuple):
    """One call that has returned."""

    given: Arguments
    result: Any
    inner: Sequence[Reading]  # of the calls that it made to other entry points
    is_compiled: bool = False  # the entry point itself went through `torch.compile`

    @property
    def out(self) -> Tensor:
        """The result, or the first of several."""
        out = self.result[0] if isinstance(self.result, tuple | list) else self.result
        if not isinstance(out, Tensor):
            raise Unsupported("it did not return a tensor")
        return out


@dataclass(frozen=True, eq=False)
class EntryPoint:
    name: str  # as the table shows it where no reading names a backend
    read: Callable[[Call], Reading]  # it raises `Unsupported` with the reason if it cannot
    overwrites: tuple[str, ...] = ()  # the arguments that the reader needs as they were before
    is_users: bool = False  # so it may change Q, K or V in place, and its call is then not judged
    #: The calls that it makes to other entry points are judged, and it only if it makes none.
    defers: bool = False


# By `module:function` or `module:Class.method`, where each is defined. A function in the place of
# an entry point gets what is found there, and what wraps a function in an entry point. It returns
# the replacement.
Wrap = Callable[[Callable[..., Any], EntryPoint], Callable[..., Any]]
EntryPoints = dict[str, EntryPoint | Callable[[Any, Wrap], Any]]


def unread(name: str, reason: str, *, defers: bool = False) -> EntryPoint:
    """Return an entry point whose calls are only counted."""

    def read(call: Call) -> Reading:
        raise Unsupported(reason)

    return EntryPoint(name, read, defers=defers)


def without_dropout(probability: float | None) -> str | None:
    return "its dropout mask cannot be read" if probability else None
