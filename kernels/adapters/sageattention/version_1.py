"""SageAttention 1, whose Triton kernels round blocks of Q and K to INT8.

It takes K's mean away in place, so each call gets a copy of K.
"""

import importlib
from pathlib import Path
from typing import Any

import triton
from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import bare_package, digest_of, named_folder, release_of

if _folder := named_folder("ATTNCHECK_SAGEATTENTION_SOURCE", "core.py", "sageattention"):
    bare_package("sageattention", _folder)
core = importlib.import_module("sageattention.core")

if hasattr(core, "sageattn_qk_int8_pv_fp16_triton"):
    NEEDS = dict.fromkeys(("dense", "varlen"), "SageAttention 1: later releases round otherwise")

_PACKAGE = Path(str(core.__file__)).parent
_SHARED: dict[str, Any] = {
    "dtypes": ["bf16", "fp16", "fp32"],
    # The docstrings allow `is_causal` only where each sequence has as many queries as keys.
    "accepts": lambda case: not (case.causal and case.unequal_lengths),
    "gradients": [],
    "deterministic": True,
    "devices": "cuda",
    "compiles_for": ["dtype", "head_dim", "heads_q", "heads_kv", "causal"],
    "cases_per_configuration": 150,
    "versions": {
        "sageattention": release_of("sageattention", _PACKAGE),
        "sageattention_source": digest_of(*_PACKAGE.glob("*.py")),
        "triton": triton.__version__,
    },
}
_ROUNDINGS: dict[str, Any] = {
    "quantises": {
        "q": attncheck.Quantised("int8", tokens=128),
        "k": attncheck.Quantised("int8", tokens=64),
    },
    "smoothed": "k",
    # Whatever the dtype, the weights and V meet in fp16, in which each tile of keys is summed.
    "weights": "fp16",
    "partials": "fp16",
    "normalised_weights": False,
    "merged_splits": False,
}


@attncheck.kernel(**_SHARED, head_dims=[64, 96, 128], arithmetic=attncheck.Arithmetic(**_ROUNDINGS))
def dense(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    out: Tensor = core.sageattn(q, k.clone(), v, is_causal=causal, sm_scale=scale)
    return out


@attncheck.kernel(
    **_SHARED,
    head_dims=[64, 128],
    arithmetic=attncheck.Arithmetic(**_ROUNDINGS, smoothed_together=True),
)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Tensor:
    if len(k) != cu_seqlens_k[-1]:  # the docstring gives K that length, and its mean is over all
        raise attncheck.Unsupported("K must end with the last sequence")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out: Tensor = core.sageattn_varlen(q, k.clone(), v, *lengths, is_causal=causal, sm_scale=scale)
    return out
