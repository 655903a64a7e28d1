"""Reading a program's calls to SDPA, FlexAttention and torch's varlen attention."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attncheck.kernels import sdpa
from attncheck.kernels.adapters.entry_point import (
    Call,
    EntryPoint,
    EntryPoints,
    Operand,
    Reading,
)
from attncheck.kernels.adapters.flash_attention.calls import flash_attention
from attncheck.kernels.adapters.pytorch import dropout
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported
from attncheck.reference.problem import Functions

BACKENDS = {
    SDPBackend.MATH: "sdpa-math",
    SDPBackend.FLASH_ATTENTION: "sdpa-flash",
    SDPBackend.EFFICIENT_ATTENTION: "sdpa-efficient",
    SDPBackend.CUDNN_ATTENTION: "sdpa-cudnn",
}


# A reader runs on every call, and making an arithmetic would take most of its time.
_changed: Callable[..., Arithmetic] = functools.cache(dataclasses.replace)
_UNFUSED, _FLEX = Arithmetic(scores="input", fast_exp=False), Arithmetic(normalised_weights=False)


def unfused(q: Tensor) -> Arithmetic:
    """Return the arithmetic of attention as plain operators, each of which rounds its result."""
    return _changed(_UNFUSED, matmul=_matmul(q))


def _matmul(q: Tensor) -> str:
    """Return how torch's settings let float32 matrices be multiplied on that device."""
    backend: Any = torch.backends.cuda if q.is_cuda else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)  # torch 2.9
    precision = precision or torch.get_float32_matmul_precision()
    if precision in ("bf16", "medium") and not q.is_cuda and q.dtype == torch.float32:
        raise Unsupported("torch's settings let this CPU multiply float32 matrices in bf16")
    return "ieee" if precision in ("none", "ieee", "highest") else "tf32"


def _sdpa_arithmetic(backend: SDPBackend, q: Tensor) -> Arithmetic:
    declared = sdpa.ARITHMETIC[backend]
    if backend == SDPBackend.FLASH_ATTENTION and not q.is_cuda:  # a known gap of that kernel
        return _changed(declared, gradient_accumulator="input", matmul=_matmul(q))
    if backend != SDPBackend.MATH:
        return declared
    if q.dtype == torch.float32:
        return _changed(declared, matmul=_matmul(q))
    is_narrow = _matmul(q) != "ieee" or torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    return _changed(unfused(q), prescaled=True) if is_narrow else declared


def _read_sdpa(call: Call) -> Reading:
    q, k, v, mask, dropout_p, causal, scale, gqa, state, _ = map(
        call.given.get, call.given.parameters
    )
    given, options = (q, k, v, mask, dropout_p, causal), {"scale": scale, "enable_gqa": gqa}
    chosen = torch._fused_sdp_choice(*given, **options)
    if (backend := SDPBackend(chosen)) not in BACKENDS:
        raise Unsupported(f"the arithmetic of its backend, {backend.name}, is not known")
    if not q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        raise Unsupported("its operands are broadcast along the batch")

    def view(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -4) if tensor.ndim > 3 else tensor[(None,) * (4 - tensor.ndim)]

    def dropped() -> dict[str, Any]:
        keep = view(dropout.kept(backend, state, *given, **options))
        return {"keep": keep, "dropout_p": dropout_p}

    if mask is not None and q.ndim > 4 and mask.ndim > 3:
        mask = view(mask.expand(*q.shape[:-3], *mask.shape[-3:]))
    return Reading(
        backend=BACKENDS[backend],
        arithmetic=_sdpa_arithmetic(backend, q),
        operands={
            x: Operand(y, view) for x, y in {"q": q, "k": k, "v": v, "out": call.out}.items()
        },
        tensors={"bias" if mask is not None and mask.is_floating_point() else "mask": mask},
        settings={"scale": scale, "causal": causal, "align": "top_left"},
        details=dropped if dropout_p else dict,
    )


def mask_mod_of(block_mask: Any, *, by_blocks: bool) -> Callable[..., Tensor]:
    """Return what a `BlockMask` shows.

    The compiled kernels skip the blocks that it leaves out, and ask `mask_mod` only in partial
    ones. The eager function knows no blocks.
    """
    if not by_blocks:
        mask_mod: Callable[..., Tensor] = block_mask.mask_mod
        return mask_mod
    rows, keys = block_mask.BLOCK_SIZE
    columns = -(-block_mask.seq_lengths[1] // keys)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)

    def shown(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        block = b % partial.shape[0], h % partial.shape[1], i // rows, j // keys
        found: Tensor = full[block] | (partial[block] & block_mask.mask_mod(b, h, i, j))
        return found

    return shown


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Mark the blocks of keys that each block of rows lists."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    marks = torch.zeros(*counts.shape, columns + 1, dtype=torch.bool, device=counts.device)
    return marks.scatter_(-1, indices.long().where(is_used, columns), True)[..., :columns]


def flex_arithmetic(q: Tensor) -> Arithmetic:
    return _changed(_FLEX, matmul=_matmul(q))


def _read_flex(call: Call) -> Reading:
    given = call.given
    q, k, v, score_mod, block_mask = map(
        given.get, ("query", "key", "value", "score_mod", "block_mask")
    )
    given.ignore("enable_gqa", "return_lse", "return_aux")
    options = given.get("kernel_options") or {}
    arithmetic = flex_arithmetic(q) if call.is_compiled else unfused(q)
    mask_mod = None if block_mask is None else mask_mod_of(block_mask, by_blocks=call.is_compiled)
    return Reading(
        backend="flex" if call.is_compiled else "flex-eager",
        arithmetic=_changed(arithmetic, prescaled=bool(options.get("PRESCALE_QK"))),
        operands={x: Operand(y) for x, y in {"q": q, "k": k, "v": v, "out": call.out}.items()},
        settings={"scale": given.get("scale")},
        functions=Functions(mask_mod, score_mod),
    )


SDPA = EntryPoint("sdpa", _read_sdpa)  # it is found in torch's dispatcher, and not by a name
ENTRY_POINTS: EntryPoints = {
    "torch.nn.attention.flex_attention:flex_attention": EntryPoint("flex", _read_flex),
    "torch.nn.attention.varlen:varlen_attn": flash_attention("torch-varlen"),
}
