"""FlashInfer's functions for one request, and its merge of two attention states."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

import attncheck

Window = tuple[int | None, int | None]

_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "head_dims": [64, 128, 256],
    "gradients": [],
    "lse_base": 2,
    "devices": "cuda",
    "compiles_for": ["dtype", "head_dim"],
    "cases_per_configuration": 600,
    "versions": {"flashinfer": flashinfer.__version__},
}
# The library splits long keys of its own accord, and stores each part's output in the input dtype.
_PREFILL = attncheck.Arithmetic(rounded_sum=True, partials="input", normalised_weights=False)
_MASKS = {
    "mask": ["none", "random", "document", "block"],
    "mask_dims": ["bqk", "qk", "bk", "bq", "k", "q"],
}


@attncheck.kernel(
    **_SHARED,
    accepts={"batch": 1, "window_right": "none", **_MASKS},
    arithmetic=_PREFILL,
    compiles_with=["window_left", "softcap"],
)
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    custom_mask = None if mask is None else _custom_mask(q, k, mask, causal)
    options = _options(scale, window, softcap)
    try:
        out, lse = flashinfer.single_prefill_with_kv_cache(
            q[0], k[0], v[0], custom_mask=custom_mask, causal=causal, backend="fa2", **options
        )
    except RuntimeError as error:
        if "kv_len must be greater than or equal to qo_len" in str(error):
            why = "a causal call may not have more queries than keys"
            raise attncheck.Unsupported(why) from None
        raise
    return out[None], lse.T[None]


@attncheck.kernel(
    **_SHARED,
    strides="contiguous",
    accepts={"batch": 1, "seq_q": 1, "group": [1, 2, 3, 4, 8], "window_right": "none"},
    arithmetic=attncheck.Arithmetic(weights="fp32", partials="input"),
    compiles_with=["window_left", "softcap"],
)
def decode(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, window: Window, softcap: float | None
) -> tuple[Tensor, Tensor]:
    out, lse = flashinfer.single_decode_with_kv_cache(
        q[0, 0], k[0], v[0], use_tensor_cores=False, **_options(scale, window, softcap)
    )
    return out[None, None], lse[None, :, None]


@attncheck.kernel(
    **_SHARED, accepts={"batch": 1, "seq_k": range(2, 2**24 + 1), **_MASKS}, arithmetic=_PREFILL
)
def merge_state(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attend to each half of the keys, and merge. A mask leaves some of the states empty."""
    if not hasattr(flashinfer, "merge_state"):
        raise attncheck.Unsupported("this build of FlashInfer has no merge_state")
    visible = _custom_mask(q, k, mask, causal) if causal or mask is not None else None
    middle, states = k.shape[1] // 2, []
    for half in (slice(middle), slice(middle, None)):
        states += flashinfer.single_prefill_with_kv_cache(
            q[0],
            k[0, half],
            v[0, half],
            custom_mask=None if visible is None else visible[:, half],
            sm_scale=scale,
            backend="fa2",
            return_lse=True,
        )
    out, lse = flashinfer.merge_state(*states)
    return out[None], lse.T[None]


def _options(scale: float, window: Window, softcap: float | None) -> dict[str, Any]:
    left = -1 if window[0] is None else window[0]
    return {"sm_scale": scale, "window_left": left, "logits_soft_cap": softcap, "return_lse": True}


def _custom_mask(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Return the one mask that serves every head and takes the place of `causal`."""
    rows, keys = q.shape[1], k.shape[1]
    visible = torch.ones(rows, keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(keys - rows)
    return visible if mask is None else visible & mask.expand(1, 1, rows, keys)[0, 0]
