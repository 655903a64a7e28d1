"""Loading AOTriton's Triton kernels from a checkout, and launching them as its library would.

AOTriton compiles them ahead of time, with 64-bit strides and no specialisation on lengths. Triton's
own launcher would give them other types, and so faults that the library does not have.
"""

import functools
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from attncheck.kernels.adapters.checkout import INTERPRETED, digest_of, named_folder
from attncheck.kernels.adapters.rocm_triton import BACKEND, indexing_scalars, within_limits

_VARIABLE = "ATTNCHECK_AOTRITON_SOURCE"


def _load() -> tuple[Path, dict[str, ModuleType]]:
    """Import the kernels' files, whose plain names such as `dropout` must not stay taken."""
    folder = named_folder(_VARIABLE, "fwd_kernel.py", "tritonsrc", "modules/flash/kernel")
    if folder is None:
        raise ImportError(f"{_VARIABLE} names no checkout of AOTriton")
    names = {each.stem for each in folder.glob("*.py")}
    others = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    sys.path.insert(0, str(folder))
    try:
        importlib.import_module("flash")
    finally:
        sys.path.remove(str(folder))
        modules = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
        sys.modules.update(others)
    for module in modules.values() if INTERPRETED else ():
        _give_what_the_interpreter_lacks(vars(module))
    return folder, modules


def _give_what_the_interpreter_lacks(names: dict[str, Any]) -> None:
    """It has no `num_stages` for `range`, no libdevice, and no remainder by a `constexpr`."""
    names["range"] = lambda *bounds, **_: range(*bounds)
    names["libdevice"] = SimpleNamespace(isnan=lambda x: x != x)
    names |= {x: y.value for x, y in names.items() if isinstance(y, triton.language.constexpr)}


def _release_above(folder: Path) -> str:
    for file in (each / "CMakeLists.txt" for each in folder.parents[:3]):
        text = file.read_text(errors="replace") if file.is_file() else ""
        if numbers := re.findall(r"set\(AOTRITON_VERSION_(?:MAJOR|MINOR|PATCH)_INT (\d+)", text):
            return ".".join(numbers).removesuffix(".0") + "b"
    return "unknown"


_FOLDER, _MODULES = _load()
KERNELS = _MODULES["flash"]
if "Window_left" not in KERNELS.attn_fwd.arg_names or _release_above(_FOLDER) == "0.10b":
    raise ImportError(f"{_VARIABLE} must hold AOTriton 0.11b or later")
# The name `aotriton` is the built library's, whose lists of known problems do not apply here.
VERSIONS = {
    "aotriton-source": _release_above(_FOLDER),
    "aotriton-source-digest": digest_of(*(_FOLDER / f"{name}.py" for name in _MODULES)),
    **BACKEND,
}
_TYPES = {"philox_offset2": "u64", "sm_scale": "fp32", "dropout_p": "fp32"}


def launch(kernel: Any, grid: tuple[int, int, int], values: dict[str, Any]) -> None:
    """Launch a kernel with its parameters, which `values` has by their names in lower case."""
    arguments: dict[str, Any] = {}
    types: list[str] = []  # as in AOTriton's signatures, where `:8` says that 8 divides the value
    axes: dict[str, int] = {}
    for name in kernel.arg_names:
        if name.startswith("stride_"):  # a tensor's name and a letter, in the order of its axes
            owner = name.removeprefix("stride_")[:-1]
            axis = axes[owner] = axes.get(owner, -1) + 1
            tensor = values["out" if owner == "o" else owner]
            value = 1 if axis == 3 else tensor.stride(axis) if tensor.numel() else 0
            is_aligned = value % 8 == 0 and owner not in ("b", "db")
            kind = "constexpr" if axis == 3 else "u64" + ":8" * is_aligned
        elif isinstance(value := values[name.lower()], Tensor):
            is_aligned = value.data_ptr() % 16 == 0 and name not in ("B", "DB")
            kind = triton.runtime.jit.mangle_type(value) + ":16" * is_aligned
        else:
            kind = "constexpr" if name.isupper() or value is None else "i32"
        arguments[name] = value
        types.append(_TYPES.get(name.lower(), kind))
    if not all(grid):
        return
    if INTERPRETED:  # which would leave floats as Python's, without the methods of a tensor
        from triton.runtime.interpreter import interpreter_semantic

        floats = {name: x for name, x in arguments.items() if isinstance(x, float)}
        arguments |= {name: interpreter_semantic.to_tensor(x) for name, x in floats.items()}
        with indexing_scalars():
            kernel[grid](**arguments)
        return
    pairs = zip(arguments.items(), types, strict=True)
    constants = tuple(each for each, kind in pairs if kind == "constexpr")
    compiled = _compiled(kernel, tuple(types), constants, torch.cuda.current_device())
    within_limits(lambda: compiled[grid](*arguments.values()), grid)


@functools.cache
def _compiled(kernel: Any, types: tuple[str, ...], constants: Any, device: int) -> Any:
    parts = [each.partition(":") for each in types]
    signature = {name: each[0] for name, each in zip(kernel.arg_names, parts, strict=True)}
    hints = {(n,): [["tt.divisibility", int(each[2])]] for n, each in enumerate(parts) if each[2]}
    source = triton.compiler.ASTSource(kernel, signature, dict(constants), hints)
    with indexing_scalars(), mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"):  # as its build
        return triton.compile(source, options={"num_warps": 4, "num_stages": 1})
