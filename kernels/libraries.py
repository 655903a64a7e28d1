"""Which library each adapter needs, and finding out whether it is there without importing it."""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import sys
from dataclasses import dataclass

import torch

from attncheck.kernels.contract import Kernel
from attncheck.reference.errors import Unavailable

NOT_YET_RUN = "adapter not yet run on hardware"


@dataclass(frozen=True)
class Library:
    module: str  # that shows that it is installed
    install: str  # what to do if it is not
    gpu: str | None  # NVIDIA, AMD or any; None if a CPU will do
    has_run: bool = True  # its adapters have been run on hardware
    hint: str = ""  # what may help if it is there and cannot be imported
    on_rocm: "Library | None" = None  # if it differs there

    def require(self, device: torch.device) -> None:
        vendor = "AMD" if torch.version.hip else "NVIDIA"
        lacks = [] if _is_installed(self.module) else [self.install]
        if self.gpu and (device.type != "cuda" or self.gpu not in ("any", vendor)):
            lacks.append("a GPU" if self.gpu == "any" else f"an {self.gpu} GPU")
        if lacks:
            raise Unavailable(f"needs {', and '.join(lacks)}")


@dataclass(frozen=True)
class Adapter:
    description: str
    library: Library
    place: str  # file:function, in `adapters/`

    def __call__(self, device: torch.device) -> Kernel:
        library = (torch.version.hip and self.library.on_rocm) or self.library
        library.require(device)
        file, _, function = self.place.partition(":")
        try:
            module = importlib.import_module(f"attncheck.kernels.adapters.{file}")
        except Exception as error:
            why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            why = "; ".join(filter(None, [why, library.hint]))
            raise Unavailable(f"cannot import {library.module}: {why}") from None
        if needs := getattr(module, "NEEDS", {}).get(function):
            raise Unavailable(f"needs {needs}")
        found: Kernel = getattr(module, function)
        return dataclasses.replace(found, source=f"{module.__file__}:{function}")


def _is_installed(module: str) -> bool:
    """Return whether the module exists, without importing its parents as `find_spec` would."""
    if sys.modules.get(module):
        return True
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return False
    for name in rest:
        places = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, list(places)) if places else None
    return spec is not None


FLASHINFER_CUDA = Library("flashinfer", "pip install flashinfer-python", "NVIDIA")
FLASHINFER = dataclasses.replace(
    FLASHINFER_CUDA,
    gpu="any",
    on_rocm=Library("flashinfer", "amd-flashinfer, from github.com/ROCm/flashinfer", "AMD"),
)
_FLASH_ATTENTION_2 = "pip install flash-attn --no-build-isolation"
FLASH_ATTENTION_2 = Library(
    "flash_attn_2_cuda",
    _FLASH_ATTENTION_2,
    "any",
    has_run=False,
    on_rocm=Library(
        "flash_attn.flash_attn_interface",  # the Triton build has no extension
        _FLASH_ATTENTION_2,
        "AMD",
        hint="for its Triton build, set FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE",
    ),
)
FLASH_ATTENTION_3 = Library(
    "flash_attn_interface", "a build of hopper/ in FlashAttention's source", "NVIDIA", has_run=False
)
# FlashAttention 2 ships an early `flash_attn.cute`, which lacks this module.
FLASH_ATTENTION_4 = Library(
    "flash_attn.cute.cache_utils", "pip install --pre flash-attn-4", "NVIDIA"
)
TILEGYM = Library("tilegym", "pip install 'tilegym[tileiras]'", "NVIDIA")
AOTRITON = Library("torch", "torch for ROCm", "AMD", has_run=False)
# The name `aiter` on PyPI is another project's.
AITER = Library("aiter.ops.mha", "AITER, from github.com/ROCm/aiter", "AMD", has_run=False)
TORCH_ON_A_GPU = Library(
    "torch.nn.attention.flex_attention",
    "torch 2.9 or later",
    "any",
    hint="it needs torch 2.9 or later",
)
FLEX_MODS = dataclasses.replace(TORCH_ON_A_GPU, has_run=False)
TORCH_VARLEN = Library("torch.nn.attention.varlen", "torch 2.11 or later", "any")
TORCH = Library("torch", "torch", None)
JAX = Library("jax", "pip install jax", None)
JAX_CUDA = Library("jax", "pip install 'jax[cuda13]'", "NVIDIA")

_TABLE = {
    TORCH: [
        ("sdpa-lower-right", "sdpa_lower_right:attention", "PyTorch SDPA, bottom-right causal")
    ],
    TORCH_VARLEN: [("torch-varlen", "torch_varlen:attention", "PyTorch's varlen_attn")],
    TORCH_ON_A_GPU: [
        ("flex", "flex:dynamic", "FlexAttention, compiled for any length"),
        ("flex-static", "flex:static", "FlexAttention, compiled for each shape"),
    ],
    FLEX_MODS: [("flex-mods", "flex:mods", "FlexAttention, with a score_mod and a mask_mod")],
    JAX: [("jax-xla", "jax_attention:xla", "JAX's dot_product_attention, XLA")],
    JAX_CUDA: [("jax-cudnn", "jax_attention:cudnn", "JAX's dot_product_attention, cuDNN")],
    FLASHINFER: [
        ("flashinfer-prefill", "flashinfer_single:prefill", "FlashInfer, prefill of one request"),
        ("flashinfer-decode", "flashinfer_single:decode", "FlashInfer, decode of one request"),
        ("flashinfer-merge", "flashinfer_single:merge_state", "FlashInfer, two halves merged"),
        ("flashinfer-ragged", "flashinfer_batch_prefill:ragged", "FlashInfer, packed prefill"),
        ("flashinfer-paged", "flashinfer_batch_prefill:paged", "FlashInfer, paged prefill"),
        ("flashinfer-batch-decode", "flashinfer_batch_decode:decode", "FlashInfer, paged decode"),
        (
            "flashinfer-batch-decode-tc",
            "flashinfer_batch_decode:tensor_cores",
            "The same, on tensor cores",
        ),
        ("flashinfer-batch-decode-fp8", "flashinfer_batch_decode:fp8", "The same, with FP8 KV"),
    ],
    FLASHINFER_CUDA: [
        (
            "flashinfer-ragged-fp8",
            "flashinfer_batch_prefill:ragged_fp8",
            "FlashInfer, packed prefill, FP8 KV",
        ),
        (
            "flashinfer-paged-fp8",
            "flashinfer_batch_prefill:paged_fp8",
            "FlashInfer, paged prefill, FP8 KV",
        ),
        ("flashinfer-sinks", "flashinfer_batch_prefill:sinks", "FlashInfer, paged prefill, sinks"),
    ],
    TILEGYM: [
        ("tilegym-fmha", "tilegym_attention:fmha", "TileGym, inference"),
        ("tilegym-fmha-backward", "tilegym_attention:fmha_backward", "TileGym, training"),
        ("tilegym-decode", "tilegym_attention:decode", "TileGym, split-KV decode"),
        ("tilegym-sink", "tilegym_attention:sink", "TileGym, sink logits"),
        ("tilegym-sink-decode", "tilegym_attention:sink_decode", "The same, decode"),
        ("tilegym-gemma", "tilegym_attention:gemma", "TileGym, soft cap and window"),
        ("tilegym-gemma-decode", "tilegym_attention:gemma_decode", "The same, decode"),
        ("tilegym-mla", "tilegym_mla:prefill", "TileGym, MLA prefill"),
        ("tilegym-sparse-mla", "tilegym_mla:sparse", "The same, with top-k indices"),
        ("tilegym-mla-decode", "tilegym_mla:decode", "TileGym, MLA decode"),
        ("tilegym-mla-decode-split", "tilegym_mla:decode_split", "The same, split-KV"),
    ],
    AOTRITON: [
        ("aotriton", "aotriton_sdpa:attention", "AOTriton, through SDPA"),
        ("aotriton-varlen", "aotriton_sdpa:varlen", "AOTriton, packed"),
    ],
    AITER: [
        ("aiter-dense", "aiter_attention:dense", "Composable Kernel, dense"),
        ("aiter-varlen", "aiter_attention:varlen", "Composable Kernel, packed or strided"),
        ("aiter-paged", "aiter_attention:paged", "Composable Kernel, block table"),
        ("aiter-prefill", "aiter_prefill:prefill", "Composable Kernel, batch prefill"),
        ("aiter-fp8", "aiter_fp8:dense", "Composable Kernel, dense, FP8"),
        ("aiter-prefill-fp8", "aiter_fp8:prefill", "Composable Kernel, batch prefill, FP8"),
    ],
    FLASH_ATTENTION_2: [("flash-attn-2", "flash_attention_2:attention", "FlashAttention 2")],
    FLASH_ATTENTION_3: [("flash-attn-3", "flash_attention_3:attention", "FlashAttention 3")],
    FLASH_ATTENTION_4: [("flash-attn-4", "flash_attention_4:attention", "FlashAttention 4")],
}
ADAPTERS = {
    name: Adapter(description, library, place)
    for library, rows in _TABLE.items()
    for name, place, description in rows
}
