"""Running Triton kernels that were written for ROCm, with or without an AMD GPU.

On a ROCm GPU they run as they are. Anywhere else they are the same algorithms on another compiler
back end, with the tiles that the library has for gfx950, and they show nothing about AMD's
compiler or hardware. Runs record which it was, as the version `triton-backend`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from packaging.version import Version

import attncheck
from attncheck.kernels.adapters.checkout import INTERPRETED

ON_ROCM = bool(torch.version.hip) and not INTERPRETED
ON_NVIDIA = not ON_ROCM and not INTERPRETED
BACKEND = {"triton-backend": "amd" if ON_ROCM else "nvidia" if ON_NVIDIA else "interpreter"}
ARCHITECTURE = triton.runtime.driver.active.get_current_target().arch if ON_ROCM else "gfx950"
# Triton multiplies float32 as TF32 where the GPU has that, unless it is told otherwise.
DEFAULT_MATMUL = "tf32" if ON_NVIDIA or (ON_ROCM and ARCHITECTURE == "gfx942") else "ieee"
_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint")


def compiling(fields: list[str], features: list[str], *, cases: int) -> dict[str, Any]:
    """Return the declarations of what is compiled in, which in the interpreter is nothing."""
    declared = {"compiles_for": fields, "compiles_with": features, "cases_per_configuration": cases}
    return {} if INTERPRETED else declared


@contextlib.contextmanager
def as_on_rocm() -> Iterator[None]:
    """Tell a library that asks Triton for its GPU, as it is imported, that it has a gfx950."""
    target = SimpleNamespace(backend="hip", arch=ARCHITECTURE, warp_size=64)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: target))
    autotune = triton.autotune

    def on_known_keys(configs: Any, key: list[str], **options: Any) -> Any:
        # Triton 3.6 ignores a key that is no parameter, and Triton 3.9 calls it an error.
        return lambda x: autotune(configs, [y for y in key if y in x.arg_names], **options)(x)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton, "autotune", on_known_keys))
        if not ON_ROCM:
            patches.enter_context(mock.patch.object(triton.runtime, "driver", driver))
        yield


def indexing_scalars() -> Any:
    """Return a context in which a scalar takes `[:, None]`, as it does in Triton 3.6.

    AOTriton and AITER's paged decode do that, and Triton 3.9 calls it an error.
    """
    index = triton.language.tensor.__getitem__

    @functools.wraps(index)
    def lenient(tensor: Any, slices: Any, _semantic: Any = None) -> Any:
        tensor = tensor if len(tensor.shape) else _semantic.expand_dims(tensor, 0)
        return index(tensor, slices, _semantic=_semantic)

    return mock.patch.object(triton.language.tensor, "__getitem__", lenient)


def multiprocessors() -> int:
    if INTERPRETED:
        return 4  # few, since the interpreter runs one program at a time
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


@functools.cache
def has_faulty_assembler() -> bool:
    """Return whether Triton assembles for Hopper with a ptxas before 13.4.

    From the same PTX of AITER's backward pass with unequal dims, ptxas 12.8 makes a kernel that
    faults the GPU, and 13.4 one that memcheck passes. Triton 3.9 has moved Hopper to 13.4.
    """
    if not ON_NVIDIA or torch.cuda.get_device_capability()[0] != 9:
        return False
    assembler = importlib.import_module("triton.backends.nvidia.compiler").get_ptxas(90)
    return Version(assembler.version) < Version("13.4")


def within_limits(launch: Callable[[], Any], grid: tuple[int, ...]) -> Any:
    """Make the launch, and decline it if it meets a limit that only NVIDIA's GPUs have."""
    if not ON_NVIDIA:
        return launch()
    if max(grid[1:], default=0) > 65535:
        raise attncheck.Unsupported("CUDA has at most 65,535 blocks along a grid's later axes")
    try:
        return launch()
    except triton.OutOfResources as error:
        raise attncheck.Unsupported(f"tiles for ROCm need too much {error.name} here") from None


def port(module: ModuleType) -> None:
    """Let NVIDIA's back end take the module's kernels. Elsewhere this changes nothing.

    They are also not specialised on the values of integers. That only changes the machine code,
    which is not AMD's in any case, and spares a compilation for most cases.
    """
    for found in vars(module).values() if ON_NVIDIA else ():
        jitted = found.fn if isinstance(found, triton.runtime.Autotuner) else found
        if isinstance(jitted, triton.JITFunction) and "run" not in vars(jitted):
            jitted.run = functools.partial(_run_on_nvidia, jitted)


def _run_on_nvidia(jitted: Any, *arguments: Any, grid: Any, **options: Any) -> Any:
    names = jitted.arg_names
    options = {x: options[x] for x in options if x in names or x not in _AMD_OPTIONS}
    given = dict(zip(names, arguments, strict=False)) | options
    for parameter in jitted.params:
        is_number = isinstance(given.get(parameter.name), int)
        parameter.do_not_specialize = is_number and not parameter.is_constexpr
    if "num_warps" in options:  # a wave has 64 threads, and a warp 32
        options["num_warps"] = min(2 * options["num_warps"], 8)
    grid = tuple(grid(given) if callable(grid) else grid)
    return within_limits(lambda: type(jitted).run(jitted, *arguments, grid=grid, **options), grid)
