"""From what a user writes after `--kernel` to a kernel."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attncheck.kernels import delta_rule, elementwise, sdpa, tiled
from attncheck.kernels.architecture import architecture
from attncheck.kernels.containment import contained
from attncheck.kernels.contract import Function, Kernel, kernel
from attncheck.kernels.libraries import ADAPTERS
from attncheck.reference.base_case import DEFAULT_OP
from attncheck.reference.errors import InputError, Unavailable, Unsupported, unknown
from attncheck.reference.fields import word


def _triton(device: torch.device) -> Kernel:
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("needs the Triton package: pip install triton")
    try:
        from attncheck.kernels.triton.declaration import declared
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"needs a working Triton, 3.6 or later: {error}") from None
    return declared(device)


REGISTERED: dict[str, tuple[str, Callable[[torch.device], Kernel]]] = {
    "tiled": ("Online softmax in plain torch, with every feature", lambda _: tiled.attention),
    "triton": ("FlashAttention in Triton", _triton),
    "sdpa-math": ("PyTorch SDPA, unfused", sdpa.math),
    "sdpa-flash": ("PyTorch SDPA, FlashAttention", sdpa.flash),
    "sdpa-efficient": ("PyTorch SDPA, memory-efficient", sdpa.efficient),
    "sdpa-cudnn": ("PyTorch SDPA, cuDNN", sdpa.cudnn),
    "delta-rule": ("The gated delta rule by chunks, in plain torch", lambda _: delta_rule.chunked),
    "rope": ("RoPE in plain torch", lambda _: elementwise.rope),
    "rms-norm": ("RMS norm in plain torch", lambda _: elementwise.rms_norm),
    **{name: (adapter.description, adapter) for name, adapter in ADAPTERS.items()},
}
ENTRY_POINTS = "attncheck.kernels"

# True while a user's file is imported for its kernel, so that a check at its top level can wait.
LOADING = ContextVar("loading", default=False)


def registered() -> dict[str, tuple[str, Callable[[torch.device], Kernel]]]:
    """Return our kernels by name, with those that other packages add under free names."""
    found = dict(REGISTERED)
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        package = point.dist.name if point.dist else point.module
        found.setdefault(_spelled(point.name), (f"From {package}", partial(_plugged_in, point)))
    return found


def _plugged_in(point: importlib.metadata.EntryPoint, device: torch.device) -> Kernel:
    try:
        with contained():
            function = point.load()
    except (Exception, SystemExit) as error:
        raise Unavailable(f"cannot import {point.value}: {type(error).__name__}: {error}") from None
    source, aliases = f"{point.module}:{point.attr}", _aliases(function)
    return dataclasses.replace(kernel(function), source=source, aliases=aliases)


def _spelled(name: str) -> str:
    return word(name).replace("_", "-")


def resolve(given: str | Function, device: torch.device) -> Kernel:
    """Return the kernel for a function, registered name, `file.py:name` or `module:name`."""
    found = _found(given, device)
    if torch.version.hip and architecture(device) == "gfx90a":  # its matrix instructions do so
        flushing = dataclasses.replace(found.arithmetic, flush_subnormals=True)
        return dataclasses.replace(found, arithmetic=flushing)
    return found


def _found(given: str | Function, device: torch.device) -> Kernel:
    if not isinstance(given, str):
        found = kernel(given)
        aliases = found.aliases or _aliases(given) or _aliases(found.function)
        address = found.address or _address_of(found)
        return dataclasses.replace(found, address=address, aliases=aliases)
    name = _spelled(given)
    known = REGISTERED if name in REGISTERED or ":" in name else registered()
    if name in known:
        try:
            return dataclasses.replace(known[name][1](device), name=name, address=name)
        except Unavailable as error:
            raise Unavailable(f"{name} {error}") from None
    place, colon, attribute = given.strip().rpartition(":")
    if not colon and given.endswith(".py"):
        raise InputError(f"name the function too, as in {given}:attention")
    if not colon:
        raise unknown("kernel", given, known)
    is_file = place.endswith(".py") or "/" in place
    module = _load(Path(place).expanduser() if is_file else place)
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [key for key, each in vars(module).items() if callable(each) and key[0] != "_"]
        raise InputError(f"{place}: {unknown('function', attribute, public)}") from None
    if not callable(function):
        raise InputError(f"{given} is not a function")
    address = f"{Path(place).expanduser().resolve()}:{attribute}" if is_file else given.strip()
    names: dict[str, Any] = {"name": given.strip(), "aliases": _aliases(function)}
    return dataclasses.replace(kernel(function), address=address, **names)


def defaults(device: torch.device, op: str = DEFAULT_OP) -> list[str]:
    """Return `tiled`, `sdpa-math`, and `triton` only on a GPU, as its interpreter is too slow."""
    if op != DEFAULT_OP:
        return [_spelled(op)]
    names = ["tiled", "sdpa-math"]
    if device.type == "cuda":
        with contextlib.suppress(Unavailable):
            names.insert(1, resolve("triton", device).name)
    return names


def require_device(found: Kernel, device: torch.device) -> None:
    if device.type not in found.devices:
        wanted = "a GPU" if "cuda" in found.devices else "--device cpu"
        raise Unavailable(f"needs {wanted}, and the device is {device}")


def _load(place: Path | str) -> ModuleType:
    if isinstance(place, Path) and not place.is_file():
        raise InputError(f"there is no file {place}")
    # As under `python file.py` and `python -m module`, its neighbours can be imported.
    folder = str(place.resolve().parent if isinstance(place, Path) else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    token = LOADING.set(True)
    try:
        with contained():
            return _import_file(place) if isinstance(place, Path) else import_module(place)
    except Unsupported as error:
        raise Unavailable(f"{place} cannot be used here: {error}") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {place}: {type(error).__name__}: {error}") from None
    finally:
        LOADING.reset(token)


def _import_file(path: Path) -> ModuleType:
    path, name = path.resolve(), path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _address_of(found: Kernel) -> str | None:
    """Return where a fresh process finds this very kernel, declarations included, or None."""
    module = inspect.getmodule(found.function)
    file = getattr(module, "__file__", None)
    if module is None or file is None or not Path(file).is_file():
        return None
    is_in_a_package = "." in module.__name__ or hasattr(module, "__path__")
    place = module.__name__ if is_in_a_package else Path(file).resolve()
    for name, value in sorted(vars(module).items(), key=lambda x: x[0].startswith("_")):
        if value is found or (value is found.function and not found.declarations):
            return f"{place}:{name}"
    return None


def _aliases(function: object) -> tuple[str, ...]:
    """Return each `file.py:name` that holds this very function, and its entry points' names."""
    found = {}
    for name, module in list(sys.modules.items()):
        space = vars(module) if type(module) is ModuleType else {}
        if (file := str(space.get("__file__"))).endswith(".py"):
            for key in [key for key, value in list(space.items()) if value is function]:
                found[f"{name}:{key}"] = f"{Path(file).resolve()}:{key}"
    points = importlib.metadata.entry_points(group=ENTRY_POINTS) if found else ()
    plugged = (_spelled(x.name) for x in points if f"{x.module}:{x.attr}" in found)
    return tuple(dict.fromkeys([*found.values(), *(x for x in plugged if x not in REGISTERED)]))
