"""vLLM's modules, from the installed package or from the folder in ATTNCHECK_VLLM_SOURCE.

From a folder only the kernels' own files run. The parts of the engine that they import get small
stand-ins, so that a checkout needs no build and a wheel none of its dependencies.
"""

import enum
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from attncheck.kernels.adapters.checkout import (
    INTERPRETED,
    bare_package,
    digest_of,
    named_folder,
    release_of,
    stand_in,
)

_PACKAGES = (
    *("utils", "v1", "v1.attention", "v1.attention.ops"),
    *("vllm_flash_attn", "third_party", "third_party.flashmla"),
)
_QUANT_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"


def vllm_module(name: str) -> Any:
    folder = named_folder("ATTNCHECK_VLLM_SOURCE", "v1/attention/ops/__init__.py", "vllm")
    if folder:
        is_first = "vllm" not in sys.modules
        bare_package("vllm", folder)
        if is_first:
            _leave_out_the_engine(folder)
    module = importlib.import_module(f"vllm.{name}")
    if type(getattr(module, "triton", None)).__name__ == "TritonPlaceholder":
        raise ImportError("vLLM has switched Triton off, as it does without a GPU")
    return module


def vllm_versions(*names: str) -> dict[str, str]:
    """Return the release, and a digest of the modules with these names."""
    folder = Path(vllm_module(names[0]).__file__).parents[names[0].count(".")]
    files = (Path(vllm_module(name).__file__) for name in names)
    return {"vllm": release_of("vllm", folder), "vllm_kernels": digest_of(*files)}


def hopper_needs(*functions: str) -> dict[str, str]:
    """Return an adapter's `NEEDS`, for kernels that are built for compute capability 9 alone."""
    is_hopper = vllm_module("platforms").current_platform.is_device_capability_family(90)
    return {} if is_hopper else dict.fromkeys(functions, "a Hopper GPU")


def _leave_out_the_engine(folder: Path) -> None:
    for name in _PACKAGES:
        bare_package(f"vllm.{name}", folder.joinpath(*name.split(".")))
    stand_in("vllm.envs", VLLM_BATCH_INVARIANT=os.environ.get("VLLM_BATCH_INVARIANT") == "1")
    silent = SimpleNamespace(debug_once=lambda *_: None)
    stand_in("vllm.logger", init_logger=lambda _: silent)
    if importlib.util.find_spec("triton"):
        triton = importlib.import_module("triton")
        stand_in("vllm.triton_utils", triton=triton, tl=triton.language)
    stand_in(
        "vllm.v1.kv_cache_interface",
        KVQuantMode=enum.IntEnum("KVQuantMode", _QUANT_MODES, start=0),
        is_quantized_kv_cache=lambda name: name.startswith("fp8"),
    )
    fp8 = _stand_in_for_the_platform()
    largest = 224.0 if fp8 == torch.float8_e4m3fnuz else 448.0
    stand_in(
        "vllm.model_executor.layers.quantization.utils.quant_utils",
        FP8_DTYPE=fp8,
        get_fp8_min_max=lambda: (-largest, largest),
    )


def _stand_in_for_the_platform() -> torch.dtype:
    """Describe the current GPU, and return its FP8 format.

    The interpreter counts as an AMD GPU of no known kind, since that gets the default launches and
    is asked nothing through `torch.cuda`.
    """
    has_gpu = torch.cuda.is_available() and not INTERPRETED
    is_cuda = has_gpu and not torch.version.hip
    major, minor = torch.cuda.get_device_capability() if has_gpu else (9, 0)
    is_amd = has_gpu and not is_cuda
    arch = torch.cuda.get_device_properties(None).gcnArchName if is_amd else ""
    fp8 = torch.float8_e4m3fnuz if arch.startswith("gfx94") else torch.float8_e4m3fn
    platform = SimpleNamespace(
        is_cuda=lambda: is_cuda,
        is_rocm=lambda: not is_cuda,
        is_xpu=lambda: False,
        fp8_dtype=lambda: fp8,
        has_device_capability=lambda least: 10 * major + minor >= least,
        is_device_capability_family=lambda family: is_cuda and major == family // 10,
    )
    stand_in("vllm.platforms", __path__=[], current_platform=platform)
    kinds = ("gfx950", "gfx1100", "gfx1201")
    stand_in("vllm.platforms.rocm", **{f"on_{x}": lambda x=x: arch.startswith(x) for x in kinds})
    return fp8
