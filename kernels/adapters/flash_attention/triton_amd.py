"""The Triton kernels for AMD in FlashAttention 2.8, from a checkout or the installed package.

Without an AMD GPU these are its algorithms on another compiler back end, and no AMD result.
It claims no window, soft cap or dropout, since it ignores the first two and has a constant seed.
"""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import (
    INTERPRETED,
    TRITON_DEVICES,
    TRITON_DTYPES,
    bare_package,
    digest_of,
    named_folder,
)
from attncheck.kernels.adapters.rocm_triton import (
    BACKEND,
    DEFAULT_MATMUL,
    as_on_rocm,
    compiling,
    port,
)

_BACKEND_FOLDER = "flash_attn_triton_amd"


def _home() -> Path:
    file = f"{_BACKEND_FOLDER}/interface_fa.py"
    if folder := named_folder("ATTNCHECK_FLASH_ATTN_SOURCE", file, "flash_attn"):
        return folder
    spec = importlib.util.find_spec("flash_attn")
    if not (spec and spec.origin):
        raise ImportError("flash-attn is not installed, and ATTNCHECK_FLASH_ATTN_SOURCE is not set")
    return Path(spec.origin).parent


def _load(home: Path) -> ModuleType:
    """Import the kernels as a package of their own, since `flash_attn` may be another build."""
    bare_package(_BACKEND_FOLDER, home / _BACKEND_FOLDER)
    rotary = "flash_attn.layers.rotary"  # which only the KV-cache function uses
    absent: Any = SimpleNamespace(apply_rotary_emb=None)
    sys.modules.setdefault(rotary, absent)
    try:
        with as_on_rocm():
            interface = importlib.import_module(f"{_BACKEND_FOLDER}.interface_fa")
    finally:
        if sys.modules[rotary] is absent:
            del sys.modules[rotary]
    for name in [each for each in sys.modules if each.startswith(f"{_BACKEND_FOLDER}.")]:
        port(sys.modules[name])
    return interface


def _versions(home: Path) -> dict[str, str]:
    init = home / "__init__.py"
    release = re.search(r'__version__ = "(.+)"', init.read_text() if init.exists() else "")
    files = [home / _BACKEND_FOLDER / f"{x}.py" for x in ("fwd_prefill", "bwd_prefill_split")]
    return {
        "flash-attn-triton-amd": release[1] if release else "unknown",
        "flash-attn-triton-amd-digest": digest_of(*files),
        **BACKEND,
    }


_INTERFACE = _load(_home())


@attncheck.kernel(
    layout="bshd",
    dtypes=[*TRITON_DTYPES, "fp32"],
    head_dims=range(8, 257, 8),  # `flash_attn_func` pads the others
    gradients=["q", "k", "v"],
    # `need_alibi` asserts that the slopes are on a GPU.
    accepts={"varlen": ["none", "packed"], "alibi": [False] if INTERPRETED else [False, True]},
    deterministic=True,
    arithmetic=attncheck.Arithmetic(matmul=DEFAULT_MATMUL, normalised_weights=False),
    devices=TRITON_DEVICES,
    cases_per_shape=1 if INTERPRETED else 6,  # its forward kernel is compiled for each shape
    **compiling(
        ["dtype", "head_dim", "heads_q", "heads_kv", "causal", "varlen", "alibi"], [], cases=48
    ),
    versions=_versions(_home()),
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    options = {
        "alibi_slopes": None if alibi_slopes is None else alibi_slopes.expand(batch, -1),
        "softmax_scale": scale,
        "causal": causal,
        "dropout_p": 0.0,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": 0.0,
    }
    if cu_seqlens_q is not None:
        options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        options["zero_tensors"] = False
    out, lse = _Passes.apply(q, k, v, options)  # type: ignore[no-untyped-call]
    return out, lse if cu_seqlens_q is None else lse.T


class _Passes(torch.autograd.Function):
    """The calls that `flash_attn_interface.py` makes."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Any) -> tuple[Tensor, Tensor]:
        unused = dict.fromkeys(("seqused_k", "leftpad_k", "block_table_") if q.ndim == 3 else ())
        forward = _INTERFACE.varlen_fwd if q.ndim == 3 else _INTERFACE.fwd
        out, lse, *_ = forward(q, k, v, None, **options, **unused, return_softmax=False)
        ctx.options = options
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        backward = _INTERFACE.varlen_bwd if dout.ndim == 3 else _INTERFACE.bwd
        tensors = dout if dout.stride(-1) == 1 else dout.contiguous(), *ctx.saved_tensors
        return *backward(*tensors, None, None, None, **ctx.options, deterministic=True)[:3], None
