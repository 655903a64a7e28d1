"""AOTriton's Triton source, from a checkout, with its split and its fused backward pass.

Without an AMD GPU these are its algorithms on another compiler back end, and no AMD result.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.aotriton.launching import VERSIONS
from attncheck.kernels.adapters.aotriton.passes import HAS_STRIDED, Passes
from attncheck.kernels.adapters.checkout import TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.rocm_triton import compiling

_BOTTOM_RIGHT = -2147483646  # as a bound, it makes each sequence causal by its own lengths


def _is_built(case: Any) -> bool:
    has_window = case.window_left is not None or case.window_right is not None
    if case.bias != "none":
        # `is_functional_disabled` in v3python/rules/flash/_common.py leaves out a bias with a
        # window, and flash.h calls the bias of varlen reserved.
        return not (case.causal or has_window) and case.varlen == "none"
    # A window is two offsets from the top-left diagonal, which all sequences share.
    return not (has_window and case.varlen != "none" and case.align == "bottom_right")


def _declared(widest: int) -> dict[str, Any]:
    dims = range(8, widest + 1, 8)  # its signatures have strides that 8 divides
    varlens = ["none", "packed", *["padded", "strided"] * HAS_STRIDED]
    return {
        "dtypes": [*TRITON_DTYPES, "fp32"],
        "head_dims": dims,
        "value_dims": dims if HAS_STRIDED else None,
        "accepts": [{"varlen": varlens}, _is_built],
        "gradients": ["q", "k", "v", "bias"],
        "deterministic": True,
        "arithmetic": attncheck.Arithmetic(normalised_weights=False, rounded_bias=True),
        "devices": TRITON_DEVICES,
        **compiling(["dtype", "head_dim", "value_dim"], [], cases=400),
        "versions": VERSIONS,
    }


def _attention(
    is_fused: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: tuple[int | None, int | None],
    bias: Tensor | None,
    dropout_p: float,
    seed: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
    seq_starts_q: Tensor | None,
    seq_starts_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    is_packed = q.ndim == 3
    if is_packed:
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
    else:
        max_seqlen_q, max_seqlen_k = q.shape[2], k.shape[2]
    given = _sequences("q", q, cu_seqlens_q, seqlens_q, seq_starts_q)
    given |= _sequences("k", k, cu_seqlens_k, seqlens_k, seq_starts_k)
    count = len(given["cu_seqlens_q"]) - 1 if given else 0
    left, right = window[0], 0 if causal else window[1]
    shift = max_seqlen_k - max_seqlen_q if align == "bottom_right" and not count else 0
    if count and align == "bottom_right" and (left, right) == (None, 0):
        bounds = _BOTTOM_RIGHT, _BOTTOM_RIGHT
    else:
        bounds = (
            max_seqlen_q if left is None else min(left - shift, max_seqlen_q),
            max_seqlen_k if right is None else min(right + shift, max_seqlen_k),
        )
    given |= {
        "num_seqlens": count if is_packed else -count,
        "batch": count or len(q),
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "causal_type": 0 if left is None and right is None else 3,
        "window_left": bounds[0],
        "window_right": bounds[1],
        "sm_scale": float(scale),
        "enable_dropout": dropout_p > 0,
        "dropout_p": float(dropout_p),
        "seed": seed,
        "is_fused": is_fused,
    }
    if bias is not None:
        bias = bias.expand(*q.shape[:3], k.shape[2])
        bias = bias if bias.stride(3) == 1 else bias.contiguous()
    out, lse = Passes.apply(q, k, v, bias, given)  # type: ignore[no-untyped-call]
    if not is_packed:
        return out, lse
    if not HAS_STRIDED:  # the LSE is (batch, heads, longest)
        in_use = torch.arange(max_seqlen_q, device=q.device) < given["cu_seqlens_q"].diff()[:, None]
        lse = lse.transpose(0, 1)[None, :, in_use]
    elif cu_seqlens_q is not None:  # its heads lie as far apart as there are queries in use
        total = int(cu_seqlens_q[-1])
        lse = lse.flatten()[: q.shape[1] * total].view(1, q.shape[1], total)
    return out.squeeze(0).transpose(0, 1), lse[0]


def _sequences(
    side: str, tensor: Tensor, ends: Tensor | None, lengths: Tensor | None, starts: Tensor | None
) -> dict[str, Any]:
    """Return the tables that say where the queries or the keys of each sequence lie."""
    pad = torch.nn.functional.pad
    if lengths is not None:
        ends = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    if starts is not None:
        starts = pad(starts, (0, 1), value=tensor.shape[2])
    tables = {f"cu_seqlens_{side}": ends, f"seq_strides_{side}": starts}
    return {name: table for name, table in tables.items() if table is not None}


@attncheck.kernel(**_declared(512))
@functools.wraps(functools.partial(_attention, False), assigned=())
def split(*tensors: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _attention(False, *tensors, **keywords)


@attncheck.kernel(**_declared(256))  # as in v3python/rules/flash/bwd_kernel_fuse.py
@functools.wraps(functools.partial(_attention, True), assigned=())
def fused(*tensors: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _attention(True, *tensors, **keywords)
