"""SGLang's kernel files, from its installed package or from a folder."""

import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import triton

from attncheck.kernels.adapters.checkout import (
    bare_package,
    digest_of,
    named_folder,
    release_of,
    stand_in,
)

_KERNELS = "sglang.kernels.ops.attention"
_SHOWS_THE_PACKAGE = "kernels/ops/attention/extend_attention.py"


def amd_architecture() -> str:
    is_there = torch.version.hip and torch.cuda.is_available()
    return str(torch.cuda.get_device_properties(0).gcnArchName) if is_there else ""


def kernel_file(name: str) -> ModuleType:
    inside = "sglang", "python/sglang"  # an unpacked wheel, and a checkout
    if folder := named_folder("ATTNCHECK_SGLANG_SOURCE", _SHOWS_THE_PACKAGE, *inside):
        _leave_the_server_out(folder)
    return importlib.import_module(f"{_KERNELS}.{name}")


def versions_of(module: ModuleType) -> dict[str, str]:
    file = Path(str(module.__file__))
    return {
        "sglang": release_of("sglang", file.parents[_KERNELS.count(".")]),
        "sglang_source": digest_of(file),
        "triton": triton.__version__,
    }


def _leave_the_server_out(folder: Path) -> None:
    """Replace the two modules from which the kernels ask only what the device is."""
    for package in ("", "srt", "kernels", "kernels/ops", "kernels/ops/attention"):
        bare_package(".".join(["sglang", *Path(package).parts]), folder / package)
    if "sglang.srt.utils" in sys.modules:
        return
    has_gpu, is_amd = torch.cuda.is_available(), bool(torch.version.hip)
    platform = SimpleNamespace(is_cuda=has_gpu and not is_amd, is_hip=has_gpu and is_amd)
    stand_in("sglang.kernels.spec", PlatformInfo=SimpleNamespace(detect=lambda: platform))
    stand_in(
        "sglang.srt.utils",
        is_hip=lambda: is_amd,
        is_gfx95_supported=lambda: "gfx95" in amd_architecture(),
        is_gfx1250_supported=lambda: "gfx1250" in amd_architecture(),
        get_device_core_count=lambda index=0: (
            torch.cuda.get_device_properties(index).multi_processor_count if has_gpu else 0
        ),
    )
