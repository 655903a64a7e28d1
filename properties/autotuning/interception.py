"""Standing in the way of Triton's `Autotuner`, without ever importing Triton."""

import copy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from attncheck.properties.autotuning.pins import NUMBER, pin_of

_MODULE = "triton.runtime.autotuner"
# After these errors, the autotuner goes on to its next configuration.
_REFUSALS = {"OutOfResources", "CompileTimeAssertionFailure", "PTXASError"}
_LOCK = threading.RLock()  # all threads share the class, and autograd has a thread of its own


class Launch(NamedTuple):
    """One launch of an autotuned kernel, which has not been made yet."""

    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run: Callable[..., Any]  # Triton's own

    @property
    def kernel(self) -> str:
        return str(self.tuner.base_fn.__name__)

    @property
    def cannot_be_timed(self) -> bool:
        """Whether it is interpreted, and Triton would time it with a GPU's driver."""
        state, inner = vars(self.tuner), self.tuner.fn
        while hasattr(inner, "values") and hasattr(inner, "fn"):  # heuristics
            inner = inner.fn
        is_old_style = any(state.get(x) for x in ("num_warmups", "num_reps", "use_cuda_graph"))
        has_own = (state.get("_do_bench") or state.get("do_bench")) and not is_old_style
        return type(inner).__name__ == "InterpretedFunction" and not has_own

    def make(self) -> Any:
        return self.run(self.tuner, *self.args, **self.kwargs)

    def offers(self) -> dict[str, Any]:
        """Return, by pin, the configurations that the autotuner would time for these arguments."""
        # Some pruning functions edit the configurations, one of which may be in the cache.
        twin = copy.copy(self.tuner)
        twin.configs = [*map(_copied, twin.configs)]
        twin.nargs = dict(zip(twin.arg_names, self.args, strict=False))
        try:
            configs = list(twin.prune_configs(dict(self.kwargs)))
        except Exception:  # the launch raises it too, unless it has no need to prune
            return {}
        found: dict[str, Any] = {}
        for config in configs:
            pin = name = pin_of(self.kernel, config.all_kwargs())
            number = 1
            while pin in found and found[pin] != config:
                pin = f"{name}{NUMBER}{(number := number + 1)}"
            found[pin] = config
        return found


def _copied(config: Any) -> Any:
    twin = object.__new__(type(config))  # `copy` would lose what `__setstate__` does not know
    vars(twin).update(vars(config), kwargs=dict(config.kwargs))
    return twin


def is_refusal(error: BaseException) -> bool:
    """Return whether the error only says that the configuration cannot be built or launched."""
    if _REFUSALS & {each.__name__ for each in type(error).__mro__}:
        return True
    # The interpreter makes a plain assertion of `static_assert`.
    if type(error).__name__ != "InterpreterError" or error.__cause__ is None:
        return False
    frames = traceback.extract_tb(error.__cause__.__traceback__)
    return any(frame.name == "_new_static_assert" for frame in frames[-1:])


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an instance or a class another attribute for a while."""
    before = vars(owner).get(name, missing := object())
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def intercepted(handle: Callable[[Launch], Any]) -> Iterator[None]:
    """Hand over each launch that has a choice of configurations. `handle` must make it."""
    with ExitStack() as stack:
        interceptor = _Interceptor(handle, stack)
        if not interceptor.install():
            # The list is replaced and not edited, since another thread may be going through it.
            sys.meta_path = [interceptor, *sys.meta_path]
            stack.callback(interceptor.stop_waiting)
        yield


class _Interceptor:
    """As a finder it finds nothing, but sees when a kernel imports Triton inside its call."""

    def __init__(self, handle: Callable[[Launch], Any], stack: ExitStack) -> None:
        self._handle, self._stack, self._is_installed = handle, stack, False
        self._thread = threading.get_ident()

    def install(self) -> bool:
        autotuner = getattr(sys.modules.get(_MODULE), "Autotuner", None)
        if autotuner is None or self._is_installed:
            return self._is_installed
        self._is_installed = True
        if threading.get_ident() == self._thread:  # no other could release the lock
            self._stack.enter_context(_LOCK)
        own = getattr(autotuner.run, "unintercepted", autotuner.run)

        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            launch = Launch(tuner, args, kwargs, own)
            return self._handle(launch) if len(tuner.configs) > 1 else launch.make()

        vars(run)["unintercepted"] = own
        self._stack.enter_context(replaced(autotuner, "run", run))
        return True

    def find_spec(self, *_: object, **__: object) -> None:
        self.install()

    def stop_waiting(self) -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not self]
