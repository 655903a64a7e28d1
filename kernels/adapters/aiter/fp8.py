"""Composable Kernel's dense attention and paged batch prefill in FP8, through AITER.

The format is the architecture's: e4m3fnuz on gfx942, and e4m3fn on gfx950.

This adapter has not been run on an AMD GPU. Its declarations come from reading source.
"""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
from aiter import _version, dtypes
from aiter.ops import mha
from torch import Tensor

import attncheck

_PARAMETERS = inspect.signature(mha.mha_batch_prefill_func).parameters

if os.environ.get("ENABLE_CK") == "0":
    raise ImportError("ENABLE_CK=0 replaces Composable Kernel with Triton; unset it")
if not dtypes.fp8.is_floating_point:
    raise ImportError("AITER has no FP8 format for this GPU")
if not {"q_descale", "kv_last_page_lens"} <= _PARAMETERS.keys():
    raise ImportError(f"AITER {_version.__version__} takes no FP8 descales; use a later release")


def _declarations() -> dict[str, Any]:
    return {
        "dtypes": ["bf16", dtypes.fp8],
        "head_dims": [128],
        "gradients": [],
        "arithmetic": attncheck.Arithmetic(
            rounding="truncate",  # of the output to bfloat16
            fp8_weight_scale=128 if dtypes.fp8 == torch.float8_e4m3fnuz else 256,
        ),
        "devices": "cuda",
        "compiles_with": ["window_left", "window_right", "softcap"],
        "versions": {"aiter": _version.__version__},
    }


def _prefill_accepts() -> dict[str, Any]:
    accepts: dict[str, Any] = {
        "page_size": [1, 16, 1024],
        "fp8_scale": ["tensor", "page"] if "kv_block_descale" in _PARAMETERS else "tensor",
    }
    if "sink_size" not in _PARAMETERS:
        accepts["sink_tokens"] = 0
    if "sink_ptr" not in _PARAMETERS:
        accepts["sink_logits"] = False
    if os.environ.get("CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT") == "1":  # softsign, not tanh
        accepts["softcap"] = "none"
    return accepts


@attncheck.kernel(
    layout="bshd", accepts={"fp8_scale": "tensor"}, compiles_for=["causal"], **_declarations()
)
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
) -> Tensor:
    left, right = (-1 if side is None else side for side in window)
    descales = map(_single, (q_descale, k_descale, v_descale))
    out: Tensor = mha.flash_attn_fp8_pertensor_func(
        q, k, v, *descales, causal=causal, window_size=(left, right, 0), softmax_scale=scale
    )
    return out


@attncheck.kernel(
    accepts=_prefill_accepts(), compiles_for=["causal", "fp8_scale"], **_declarations()
)
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    sink_tokens: int,
    sink_logits: Tensor | None,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    k_page_descale: Tensor | None,
    v_page_descale: Tensor | None,
) -> Tensor:
    options: dict[str, Any] = {
        "softmax_scale": scale,
        "logits_soft_cap": softcap or 0.0,
        "causal": causal,
        "window_size": tuple(-1 if side is None else side for side in window),
        "kv_last_page_lens": kv_last_page_len,
    }
    if k_page_descale is None or v_page_descale is None:
        descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
        options |= {name: _single(each) for name, each in descales.items()}
    else:
        # Q has a descale for each sequence and head here. What one number leaves over goes to K.
        options["q_descale"] = q_descale[0, :1]
        rest = q_descale / q_descale[0, 0]
        k_page_descale = k_page_descale * _by_page(rest, kv_indptr, kv_indices, len(k))
        options["kv_block_descale"] = torch.stack([k_page_descale, v_page_descale], -1)
    if sink_tokens:
        options["sink_size"] = sink_tokens
    if sink_logits is not None:
        options["sink_ptr"] = sink_logits
    if (page_size := k.shape[1]) == 1:
        k, v = k[:, 0], v[:, 0]
    places = cu_seqlens_q, kv_indptr, kv_indices, max_seqlen_q, max_seqlen_k
    with _declining(page_size):
        out: Tensor = mha.mha_batch_prefill_func(q, k, v, *places, **options)
    return out


def _single(descale: Tensor) -> Tensor:
    """Return the one descale that AITER takes, where the contract has one for each head."""
    if bool((descale != descale[0, 0]).any()):
        raise attncheck.Unsupported("AITER has no descales by sequence or by head")
    return descale[0, :1]


def _by_page(factors: Tensor, indptr: Tensor, indices: Tensor, pages: int) -> Tensor:
    """Turn (sequences, heads) into (pages, heads), with 1 for a page that no sequence uses."""
    wanted = factors.repeat_interleave(indptr.diff(), 0)
    used = indices[: len(wanted)].long()
    found = factors.new_ones(pages, factors.shape[1]).index_put((used,), wanted)
    if not torch.equal(found[used], wanted):
        raise attncheck.Unsupported("sequences that share a page need the same descale for Q")
    return found


@contextlib.contextmanager
def _declining(page_size: int) -> Iterator[None]:
    """Decline strides that AITER refuses, and a larger page for which it has no kernel."""
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith(("K ", "V ")) and "stride must be" in str(error):
            raise attncheck.Unsupported(str(error).partition("\n")[0]) from None
        if page_size > 1 and str(error).startswith("invalid argument for"):
            why = f"Composable Kernel built no such kernel for pages of {page_size}"
            raise attncheck.Unsupported(why) from None
        raise
