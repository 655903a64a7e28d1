"""Reading a program's calls to SageAttention 1, which takes K's mean away in place."""

import dataclasses
import sys
from functools import partial

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import Call, EntryPoint, EntryPoints, Reading, unread
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported
from attncheck.reference.quantisation.record import Quantised

_CORE = "sageattention.core"
_UNSMOOTHED = Arithmetic(
    quantises={"q": Quantised("int8", tokens=128), "k": Quantised("int8", tokens=64)},
    weights="fp16",
    partials="fp16",
    normalised_weights=False,
    merged_splits=False,
)
_SMOOTHED = dataclasses.replace(_UNSMOOTHED, smoothed="k")
_LATER = "it is from a release after SageAttention 1, whose arithmetic is not known"
_LATER_KERNELS = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")


def _read(backend: str, call: Call) -> Reading:
    if hasattr(sys.modules.get(_CORE), "sageattn_qk_int8_pv_fp16_triton"):
        raise Unsupported(_LATER)
    given = call.given
    given.ignore("max_seqlen_q", "max_seqlen_k")
    if given.get("dropout_p"):  # programs that put it in the place of SDPA pass 0
        raise Unsupported("it was given dropout_p, which it does not apply")
    q, k, v = (given.get(name).detach() for name in "qkv")
    ends = {name: given.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    is_packed, is_smoothed = q.ndim == 3, given.get("smooth_k", default=True)
    layout = "bshd" if is_packed or given.get("tensor_layout") == "NHD" else "bhsd"
    if causal := bool(given.get("is_causal")):
        tokens = layout.index("s")
        is_square = (
            bool((ends["cu_seqlens_q"] == ends["cu_seqlens_k"]).all())
            if is_packed
            else q.shape[tokens] == k.shape[tokens]
        )
        if not is_square:
            raise Unsupported("its causal mask is defined only for as many queries as keys")
    if is_packed and is_smoothed:
        # The mean is over all sequences, and a check may take only some. Softmax does not feel it.
        k = k - k.mean(0, keepdim=True)
    return Reading(
        backend=backend,
        arithmetic=_SMOOTHED if is_smoothed and not is_packed else _UNSMOOTHED,
        operands=served.operands(q, k, v, call.out),
        tensors=ends,
        settings={"scale": given.get("sm_scale"), "causal": causal, "layout": layout},
    )


ENTRY_POINTS: EntryPoints = {
    f"{_CORE}:{function}": EntryPoint(name, partial(_read, name), overwrites=("k",))
    for function, name in (
        ("sageattn", "sageattention"),
        ("sageattn_varlen", "sageattention-varlen"),
    )
}
ENTRY_POINTS |= {
    f"{_CORE}:sageattn_qk_int8_pv_{x}": unread("sageattention", _LATER) for x in _LATER_KERNELS
}
