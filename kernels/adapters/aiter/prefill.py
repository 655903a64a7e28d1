"""Composable Kernel's paged batch prefill, through AITER.

Sinks, and pages of more than one key, are claimed only in the releases that have them.

This adapter has not been run on an AMD GPU. Its declarations come from reading source.
"""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
from aiter import _version
from aiter.ops import mha
from torch import Tensor

import attncheck

if os.environ.get("ENABLE_CK") == "0":
    raise ImportError("ENABLE_CK=0 replaces Composable Kernel with Triton; unset it")

_PARAMETERS = inspect.signature(mha.mha_batch_prefill_func).parameters
_HAS_PAGES = "kv_last_page_lens" in _PARAMETERS


def _accepts() -> dict[str, Any]:
    accepts: dict[str, Any] = {"page_size": [1, 16, 1024] if _HAS_PAGES else 1}
    if "sink_size" not in _PARAMETERS:
        accepts["sink_tokens"] = 0
    if "sink_ptr" not in _PARAMETERS:
        accepts["sink_logits"] = False
    if os.environ.get("CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT") == "1":  # softsign, not tanh
        accepts["softcap"] = "none"
    return accepts


@attncheck.kernel(
    head_dims=range(8, 129, 8),
    gradients=[],
    accepts=_accepts(),
    # Every conversion to bfloat16 truncates, and so does that of the weights to float16.
    arithmetic=attncheck.Arithmetic(rounding="truncate"),
    devices="cuda",
    compiles_for=["dtype", "causal", "alibi"],
    compiles_with=["window_left", "window_right", "softcap", "dropout_p"],
    versions={"aiter": _version.__version__},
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
    alibi_slopes: Tensor | None,
    dropout_p: float,
    seed: int,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
) -> tuple[Tensor, Tensor | None]:
    if softcap and alibi_slopes is not None:
        raise attncheck.Unsupported("Composable Kernel builds no kernel with a soft cap and ALiBi")
    left, right = (-1 if side is None else side for side in window)
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "softmax_scale": scale,
        "logits_soft_cap": softcap or 0.0,
        "causal": causal,
        "window_size": (left, right),
        "alibi_slopes": alibi_slopes,
        "return_lse": True,
    }
    if sink_tokens:
        options["sink_size"] = sink_tokens
    if sink_logits is not None:
        options["sink_ptr"] = sink_logits
    if _HAS_PAGES:
        options["kv_last_page_lens"] = kv_last_page_len
    if (page_size := k.shape[1]) == 1:
        k, v = k[:, 0], v[:, 0]
    places = cu_seqlens_q, kv_indptr, kv_indices, max_seqlen_q, max_seqlen_k
    with _declining(page_size), _seeded(q.device, seed if dropout_p else None):
        out, lse = mha.mha_batch_prefill_func(q, k, v, *places, **options)
    if alibi_slopes is not None and (causal or right == 0) and not 0 <= left < max_seqlen_k:
        lse = None  # under a plain causal mask ALiBi adds slope * j, which shifts each row's LSE
    return out, lse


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


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore
