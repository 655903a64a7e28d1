"""FlexAttention under `torch.compile`, with the features written as a score_mod and a mask_mod."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attncheck

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool

import torch._dynamo.config
from torch.fx.experimental import _config as shapes_config
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

Window = tuple[int | None, int | None]

_UNBOUNDED = 2**30  # a window's side. A position plus this still fits int32
_DECLARED: dict[str, Any] = {
    "dtypes": ["bf16", "fp16", "fp32"],
    "head_dims": range(16, 257),
    "value_dims": range(16, 257),
    "strides": "any",
    "gradients": ["q", "k", "v", "bias"],
    "accepts": {
        "varlen": ["none", "packed", "padded"],
        "bias_dtype": ["input", "fp32"],
        "shared_kv": [False, True],
    },
    "arithmetic": attncheck.Arithmetic(normalised_weights=False),
    "exempt": ["padding"],  # here padding is masked keys, which a kernel may read
    "devices": "cuda",  # on a CPU it has no backward pass and no LSE
    "versions": {"torch": torch.__version__},
}
_HEADS, _REACH = 8, 64  # later heads use the table again, and farther keys take its ends
_TABLE = (torch.arange(_HEADS * (2 * _REACH + 1)) * 37 % 101 - 50).float().view(_HEADS, -1) / 32


@attncheck.kernel(
    **_DECLARED,
    # Torch compiles again for a length of 1, for a single block, and for under 128 queries.
    compiles_for=[
        *("dtype", "head_dim", "value_dim", "batch", "heads_q", "heads_kv", "scale", "grad"),
        *("varlen", "shared_kv", "mask", "mask_dims", "bias_dims", "bias_dtype"),
        *("layout_q", "layout_k", "layout_v"),
    ],
    compiles_with=["bias"],
    cases_per_configuration=1500,
)
def dynamic(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    align: str,
    sink_tokens: int,
    softcap: float | None,
    bias: Tensor | None,
    mask: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows = _Rows(q, k, align, cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k)
    score_mod = _score_mod(rows, softcap, bias, alibi_slopes)
    mask_mod = _mask_mod(rows, causal, window, sink_tokens, mask)
    return _attend(q, k, v, scale, score_mod, mask_mod, rows.block_axes(mask), is_dynamic=True)


@attncheck.kernel(**_DECLARED, cases_per_shape=18)
def static(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    align: str,
    sink_tokens: int,
    softcap: float | None,
    bias: Tensor | None,
    mask: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Compile for each shape. Only known sizes reach the whole-tile and batch decode kernels."""
    rows = _Rows(q, k, align, cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k)
    score_mod = _score_mod(rows, softcap, bias, alibi_slopes)
    mask_mod = _mask_mod(rows, causal, window, sink_tokens, mask)
    return _attend(q, k, v, scale, score_mod, mask_mod, rows.block_axes(mask), is_dynamic=False)


def _bent(table: Tensor, score: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Add a bias for the head and the distance, and bend the sum. Its slope stays above 1/2."""
    shifted = score + table[h % _HEADS, (i - j).clamp(-_REACH, _REACH) + _REACH]
    return shifted / 2 + 2 * torch.tanh(shifted / 2)


def bent(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """This is the declared score_mod. A fused kernel cannot move the table, so it calls `_bent`."""
    return _bent(_TABLE.to(score.device), score, h, i, j)


def banded(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Show a band and every third block of keys, so that blocks are full, partial and empty."""
    return ((i - j).abs() <= 5 + 70 * (h % 3)) | ((j // 128 + b) % 3 == 1)


@attncheck.kernel(
    **_DECLARED | {"gradients": ["q", "k", "v"], "accepts": {"shared_kv": [False, True]}},
    score_mod=bent,
    mask_mod=banded,
    compiles_for=[
        *("dtype", "head_dim", "value_dim", "batch", "heads_q", "heads_kv", "scale", "grad"),
        *("shared_kv", "layout_q", "layout_k", "layout_v"),
    ],
    cases_per_configuration=1500,
)
def mods(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    align: str,
    sink_tokens: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Run `bent` and `banded` on top of the features that need no compilation of their own."""
    rows, table = _Rows(q, k, align, None, None, None, None), _TABLE.to(q.device)
    before = _score_mod(rows, softcap, None, alibi_slopes)
    shown = _mask_mod(rows, causal, window, sink_tokens, None)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _bent(table, before(score, b, h, i, j), h, i, j)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return shown(b, h, i, j) & banded(b, h, i, j)

    return _attend(q, k, v, scale, score_mod, mask_mod, (len(q), rows.heads), is_dynamic=True)


class _Rows:
    """For each query, the keys of its sequence and its diagonal among them.

    Packed sequences are documents in a batch of one. The tensors are int32 `(B or 1, 1, Sq, 1)`.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        align: str,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        seqlens_q: Tensor | None,
        seqlens_k: Tensor | None,
    ) -> None:
        self.is_packed, self.heads, self.device = q.ndim == 3, q.shape[1], q.device
        index = torch.arange(q.shape[0 if self.is_packed else 2], device=q.device)
        sequence = first = torch.zeros_like(index)
        if cu_seqlens_q is not None and cu_seqlens_k is not None:
            # Spare queries lie past the end of the last sequence, so they see no key.
            sequence = torch.searchsorted(cu_seqlens_q[1:-1].long(), index, right=True)
            index, first = index - cu_seqlens_q[sequence], cu_seqlens_k[sequence]
            queries, keys = cu_seqlens_q.diff()[sequence], cu_seqlens_k.diff()[sequence]
        elif seqlens_q is not None and seqlens_k is not None:
            queries, keys = seqlens_q[:, None], seqlens_k[:, None]
        else:
            queries, keys = first + q.shape[2], first + k.shape[2]
        position = index * (index < queries) if self.is_packed else index  # in a mask or a bias
        self.sequence, self.position, self.first = map(_per_row, (sequence, position, first))
        self.end = _per_row(first + keys * (index < queries))
        self.diagonal = _per_row(first + index + (keys - queries) * (align == "bottom_right"))

    def reader(self, tensor: Tensor) -> Callable[..., Tensor]:
        """Return a reader of a mask or a bias that counts positions within each sequence."""
        read = _reader(tensor)
        if not self.is_packed:
            return read
        sequence, position, first = map(_reader, (self.sequence, self.position, self.first))
        last = _reader(torch.full_like(self.first, tensor.shape[3] - 1))

        def within(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            # Keys of other sequences are hidden, but are looked up all the same.
            key = torch.minimum((j - first(b, h, i, j)).clamp(min=0), last(b, h, i, j))
            return read(sequence(b, h, i, j), h, position(b, h, i, j), key)

        return within

    def block_axes(self, mask: Tensor | None) -> tuple[int, int]:
        """Return the numbers of sequences and heads for which the blocks differ."""
        batch, heads = (1, 1) if mask is None else mask.shape[:2]
        return 1 if self.is_packed else max(batch, len(self.end)), heads


def _per_row(values: Tensor) -> Tensor:
    return values.int().view(values.shape[:-1].numel(), 1, values.shape[-1], 1)


def _reader(tensor: Tensor) -> Callable[..., Tensor]:
    """Return a reader that skips broadcast axes, so that the kernel itself sums a gradient."""
    varies = tuple(size > 1 for size in tensor.shape)
    tensor = torch.atleast_1d(tensor.squeeze())

    def read(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        indices = [each for axis, each in enumerate((b, h, i, j)) if varies[axis]]
        return tensor[tuple(indices or [h * 0])]

    return read


def _score_mod(
    rows: _Rows, softcap: float | None, bias: Tensor | None, slopes: Tensor | None
) -> Callable[..., Tensor]:
    """Return the score_mod. Cap and slopes are tensors even when off, so neither recompiles it."""
    cap = torch.full((rows.heads,), softcap or 1.0, dtype=torch.float32, device=rows.device)
    is_capped = torch.full_like(cap, softcap is not None, dtype=torch.bool)
    slope = torch.zeros_like(cap) if slopes is None else slopes
    diagonal, added = _reader(rows.diagonal), None if bias is None else rows.reader(bias)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = torch.where(is_capped[h], cap[h] * torch.tanh(score / cap[h]), score)
        if added is not None:
            score = score + added(b, h, i, j)
        return score - slope[h] * (j - diagonal(b, h, i, j)).abs()

    return score_mod


def _mask_mod(
    rows: _Rows, causal: bool, window: Window, sink_tokens: int, mask: Tensor | None
) -> Callable[..., Tensor]:
    """Return a mask_mod that shows the keys from `start` up to `end`, and sinks before `end`."""
    left, right = (_UNBOUNDED if side is None else min(side, _UNBOUNDED) for side in window)
    first, sinks_end = _reader(rows.first), _reader(rows.first + min(sink_tokens, _UNBOUNDED))
    start = _reader(rows.diagonal - left)
    end = _reader(torch.minimum(rows.end, rows.diagonal + (0 if causal else right) + 1))
    shown = None if mask is None else rows.reader(mask)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_near = (j >= start(b, h, i, j)) | (j < sinks_end(b, h, i, j))
        visible = is_near & (j >= first(b, h, i, j)) & (j < end(b, h, i, j))
        return visible if shown is None else visible & shown(b, h, i, j)

    return mask_mod


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    block_axes: tuple[int, int],
    *,
    is_dynamic: bool,
) -> tuple[Tensor, Tensor]:
    if is_packed := q.ndim == 3:
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
    if not (q.shape[2] and k.shape[2]):
        raise attncheck.Unsupported("FlexAttention needs a query and a key")
    blocks = create_block_mask(mask_mod, *block_axes, q.shape[2], k.shape[2], device=q.device)
    dynamo = {
        "recompile_limit": 2**30,
        "accumulated_recompile_limit": 2**30,
        "suppress_errors": False,
        "specialize_float": True,  # the kernel needs a constant scale, so do not trace twice
    }
    # Sizes that happen to be equal in one case would otherwise be compiled as one.
    distinct_sizes = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    # Under that setting dynamo cannot guard a view's base, as when V is part of K. These have none.
    q, k, v = (_without_a_base(each) for each in (q, k, v))
    with torch._dynamo.config.patch(dynamo), distinct_sizes:
        out, lse = _compiled(is_dynamic)(q, k, v, score_mod, blocks, scale)
    return (out[0].transpose(0, 1), lse[0]) if is_packed else (out, lse)


def _without_a_base(tensor: Tensor) -> Tensor:
    alias: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return tensor if tensor._base is None else alias


@functools.cache
def _compiled(is_dynamic: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"triton.autotune_pointwise": False}
    return torch.compile(_fused, fullgraph=True, dynamic=is_dynamic, options=options)


def _fused(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, blocks: Any, scale: float) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise attncheck.Unsupported("torch.compile is off, so the fused kernel would not run")
    out, aux = flex_attention(
        q, k, v, score_mod, blocks, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return out, None if aux.lse is None else aux.lse.detach()
