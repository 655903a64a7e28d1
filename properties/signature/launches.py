"""What a call launches: the GPU's kernels by name, and what Triton specialises its own on."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from attncheck.properties.signature import branches
from attncheck.properties.signature.path import LAUNCHES, Path, Signature

_LAUNCHERS = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)
# Nearly every call has some of these, and which ones follows from the layouts alone.
_HOUSEKEEPING = ("Memcpy", "Memset", "elementwise_kernel", "CatArrayBatchedCopy")


@contextlib.contextmanager
def on_the_gpu(found: Signature, device: torch.device) -> Iterator[None]:
    """Add the name of each kernel that runs, unless the profiler is taken or does not work."""
    if device.type != "cuda" or not _can_profile():
        yield
        return
    torch.cuda.synchronize(device)
    # torch.profiler would import the compiler, and build a tree of the events on every call.
    events: list[Any] = []
    profile: Any = torch.autograd.profiler.profile(
        use_cpu=False, use_device="cuda", use_kineto=True
    )
    with _quietly():
        profile.__enter__()
    try:
        yield
        torch.cuda.synchronize(device)
    finally:
        with _quietly():
            profile.__exit__(None, None, None)
            events = profile.kineto_results.events()
    for name in (x.name() for x in events if x.device_type() == torch.profiler.DeviceType.CUDA):
        if not any(each in name for each in _HOUSEKEEPING):
            found[LAUNCHES + name.removeprefix("void ")] = Path()


def _can_profile() -> bool:
    is_supported = torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()
    return is_supported and not torch._C._autograd._profiler_enabled()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drop the profiler's errors and warnings, which are not the kernel's."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def of_triton(found: Signature) -> Iterator[None]:
    """Add each launch's constexprs and specialised integers, compiled or in the interpreter."""
    with contextlib.ExitStack() as stack:
        for module, name in _LAUNCHERS:
            if launcher := getattr(sys.modules.get(module), name, None):
                stack.enter_context(
                    mock.patch.object(launcher, "run", _noting(found, launcher.run))
                )
        yield


def _noting(found: Signature, run: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with branches.unwatched():
            parameters = _parameters(self.fn)
            given = dict(zip(parameters, arguments, strict=False)) | keywords
            options = getattr(self, "kwargs", vars(self))  # the interpreter keeps them apart
            general = options.get("do_not_specialize") or ()
            for place, (name, is_constant) in enumerate(parameters.items()):
                is_special = is_constant or not (name in general or place in general)
                if name in given and is_special and (what := _kind(given[name], is_constant)):
                    found[f"{self.fn.__name__}: {name} is {what}"] = Path()
            return run(self, *arguments, **keywords)

    return noted


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Return whether each parameter is a constexpr."""
    parameters = inspect.signature(function).parameters
    return {name: "constexpr" in str(each.annotation) for name, each in parameters.items()}


def _kind(value: object, is_constant: bool) -> str | None:
    """Return what Triton goes by. Constants that may be any length or scale count as one."""
    value = getattr(value, "value", value) if is_constant else value
    if isinstance(value, bool):
        return str(value) if is_constant else None
    if not isinstance(value, int):
        is_named = isinstance(value, str) or type(value).__name__ == "dtype"
        return str(value) if value is None or (is_constant and is_named) else None
    if is_constant and (-1 <= value <= 8 or value.bit_count() == 1):
        return str(value)
    if value == 1 or abs(value) >= 2**31:
        return "1" if value == 1 else "over 32 bits"
    return "a multiple of 16" if value % 16 == 0 else "no multiple of 16"
