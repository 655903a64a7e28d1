"""Loading AITER's Triton kernels, from a checkout or the installed package."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from attncheck.kernels.adapters.checkout import bare_package, digest_of, named_folder, release_of
from attncheck.kernels.adapters.rocm_triton import (
    BACKEND,
    ON_ROCM,
    as_on_rocm,
    multiprocessors,
    port,
)

_NAMED = named_folder("ATTNCHECK_AITER_SOURCE", "ops/triton/attention/mha.py", "aiter")
_PACKAGE = "aiter.ops.triton"


def _home() -> Path:
    if _NAMED:
        return _NAMED
    if loaded := sys.modules.get("aiter"):
        return Path(loaded.__path__[0])
    spec = importlib.util.find_spec("aiter")
    if not (spec and spec.origin):
        raise ImportError("AITER is not installed, and ATTNCHECK_AITER_SOURCE is not set")
    return Path(spec.origin).parent


_HOME = _home()


def load(file: str) -> ModuleType:
    """Return a module of `aiter/ops/triton/attention/`."""
    if _NAMED or not ON_ROCM:  # the packages' own files would load the HIP side
        for name in ("aiter", "aiter.ops", _PACKAGE):
            bare_package(name, _HOME.joinpath(*name.split(".")[1:]))
    # Tuning compiles every configuration again for each shape. The variable can turn it on.
    os.environ.setdefault("FLASH_ATTENTION_TRITON_AMD_AUTOTUNE", "0")
    with as_on_rocm():
        if not ON_ROCM:
            device = importlib.import_module(f"{_PACKAGE}.utils.device_info")
            vars(device)["get_num_sms"] = multiprocessors
        module = importlib.import_module(f"{_PACKAGE}.attention.{file}")
        flash = f"{_PACKAGE}._triton_kernels.flash_attn_triton_amd.utils"
        importlib.import_module(flash).get_arch()  # which keeps its first answer
    for name in [each for each in sys.modules if each.startswith(f"{_PACKAGE}._triton_kernels.")]:
        port(sys.modules[name])
    return module


def versions_of(*patterns: str) -> dict[str, str]:
    """Return the versions of the kernels in these files."""
    files = [x for pattern in patterns for x in (_HOME / "ops/triton").rglob(pattern)]
    release = release_of("amd-aiter", _HOME)
    return {"aiter-triton": release, "aiter-triton-digest": digest_of(*files), **BACKEND}
