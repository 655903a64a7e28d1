"""vLLM's kernels: the installed ones, or with ATTNCHECK_VLLM_SOURCE those of an unpacked wheel."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

PACKAGES = "v1 v1.attention v1.attention.ops vllm_flash_attn third_party third_party.flashmla"


def without_the_engine(folder):
    import triton

    for name in ("vllm", *(f"vllm.{each}" for each in PACKAGES.split())):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    platform = MagicMock()
    platform.fp8_dtype.return_value = torch.float8_e4m3fn
    platform.is_rocm.return_value = platform.is_xpu.return_value = False
    platform.is_device_capability_family = lambda family: family == 90
    modes = MagicMock(NONE=0, INT8_PER_TOKEN_HEAD=2)
    sys.modules["vllm"].envs = MagicMock(VLLM_BATCH_INVARIANT=False)
    sys.modules |= {
        "vllm.envs": sys.modules["vllm"].envs,
        "vllm.logger": MagicMock(),
        "vllm.platforms": MagicMock(current_platform=platform),
        "vllm.triton_utils": MagicMock(triton=triton, tl=triton.language),
        "vllm.v1.kv_cache_interface": MagicMock(KVQuantMode=modes),
    }


def module(name):
    return importlib.import_module(f"vllm.{name}")


if source := os.environ.get("ATTNCHECK_VLLM_SOURCE"):
    without_the_engine(Path(source))
VERSIONS = f"vLLM {module('version').__version__}, torch {torch.__version__}"
