"""Composable Kernel's dense and varlen attention, through AITER.

AITER hands some bfloat16 cases to its assembly kernels instead, and has no switch for that. Sinks
are claimed only in the releases that have them.

This adapter has not been run on an AMD GPU. Its declarations come from reading source.
"""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from aiter import _version
from aiter.ops import mha
from torch import Tensor

import attncheck

if os.environ.get("ENABLE_CK") == "0":
    raise ImportError("ENABLE_CK=0 replaces Composable Kernel with Triton; unset it")

Window = tuple[int | None, int | None]


def _takes_tables() -> bool:
    """Ask the function that names the module to build. It builds nothing itself."""
    if (generator := getattr(mha, "cmdGenFunc_mha_varlen_fwd", None)) is None:
        return False  # releases before 0.1.5 have the same fault in another function
    parameters = inspect.signature(generator).parameters.values()
    given: dict[str, Any] = {x.name: 0 for x in parameters if x.default is x.empty}
    given |= dict.fromkeys(("q", "k", "v", "block_table"), torch.ones(1, dtype=torch.float16))
    try:
        generator(**given)
    except Exception as error:  # any other may come from these made-up arguments
        return not isinstance(error, UnboundLocalError)
    return True


_NO_TABLES = f"another AITER: {_version.__version__} raises UnboundLocalError on any block table"
#: What each function that cannot be used needs.
NEEDS = {} if _takes_tables() else {"paged": _NO_TABLES}


def _declarations(function: Callable[..., Any], **accepts: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if len(parameters["window_size"].default) < 3:
        accepts["sink_tokens"] = 0
    if "sink_ptr" not in parameters:
        accepts["sink_logits"] = False
    if os.environ.get("CK_TILE_ATTENTION_LOGITS_SOFT_CAP_DEFAULT") == "1":  # softsign, not tanh
        accepts["softcap"] = "none"
    return {
        "layout": "bshd",
        "head_dims": range(1, 257),
        "value_dims": range(1, 257),
        "accepts": accepts,
        # Every conversion to bfloat16 truncates, and so does that of the weights to float16.
        "arithmetic": attncheck.Arithmetic(rounding="truncate"),
        "deterministic": "forward",
        "devices": "cuda",
        "compiles_for": ["dtype", "causal", "alibi"],
        "compiles_with": ["window_left", "window_right", "bias", "softcap", "dropout_p"],
        "versions": {"aiter": _version.__version__},
    }


@attncheck.kernel(
    gradients=["q", "k", "v", "bias"], **_declarations(mha.flash_attn_func, bias_dims="qk")
)
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    sink_tokens: int,
    sink_logits: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    seed: int,
) -> tuple[Tensor, Tensor | None]:
    if bias is not None and alibi_slopes is not None:
        raise attncheck.Unsupported("AITER takes a bias or ALiBi, not both")
    options = _options(scale, causal, window, sink_tokens, sink_logits, alibi_slopes)
    with _seeded(q.device, seed if dropout_p else None):
        out, lse = mha.flash_attn_func(
            q, k, v, dropout_p=dropout_p, bias=None if bias is None else bias[0, 0], **options
        )
    return out, None if _is_shifted(alibi_slopes, causal, window, k.shape[1]) else lse


@attncheck.kernel(gradients=["q", "k", "v"], **_declarations(mha.flash_attn_varlen_func))
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    sink_tokens: int,
    sink_logits: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    seed: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seq_starts_q: Tensor | None,
    seq_starts_k: Tensor | None,
    seqlens_q: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor | None]:
    options = _options(scale, causal, window, sink_tokens, sink_logits, alibi_slopes)
    options["logits_soft_cap"] = _cap(softcap, alibi_slopes)
    if seq_starts_q is not None and seq_starts_k is not None:
        cu_seqlens_q, cu_seqlens_k = _cumulative(seqlens_q), _cumulative(seqlens_k)
        options["cu_seqlens_q_padded"] = torch.nn.functional.pad(seq_starts_q, (0, 1), value=len(q))
        options["cu_seqlens_k_padded"] = torch.nn.functional.pad(seq_starts_k, (0, 1), value=len(k))
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    with _seeded(q.device, seed if dropout_p else None):
        out, lse = mha.flash_attn_varlen_func(q, k, v, *lengths, dropout_p=dropout_p, **options)
    return out, None if _is_shifted(alibi_slopes, causal, window, max_seqlen_k) else lse


@attncheck.kernel(
    gradients=[], **_declarations(mha.flash_attn_varlen_func, page_size=range(128, 2**16 + 1, 128))
)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window,
    sink_tokens: int,
    sink_logits: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Pass the varlen function a block table, so it runs split-KV kernels, with no backward."""
    dims, has_window = (q.shape[-1], v.shape[-1]), any(window)
    is_plain = alibi_slopes is None and not (has_window or softcap)
    if is_plain and q.dtype == torch.bfloat16 and dims in ((128, 128), (192, 128)):
        raise attncheck.Unsupported("AITER would run an assembly kernel, which ignores the table")
    options = _options(scale, causal, window, sink_tokens, sink_logits, alibi_slopes)
    options["logits_soft_cap"] = _cap(softcap, alibi_slopes)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = mha.flash_attn_varlen_func(q, k, v, *lengths, block_table=block_table, **options)
    return out, None if _is_shifted(alibi_slopes, causal, window, max_seqlen_k) else lse


def _options(
    scale: float,
    causal: bool,
    window: Window,
    sink_tokens: int,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    left, right = (-1 if side is None else side for side in window)
    return {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": (left, right, sink_tokens),  # releases without sinks read the first two
        "alibi_slopes": alibi_slopes,
        "return_lse": True,
        **({} if sink_logits is None else {"sink_ptr": sink_logits}),
    }


def _cap(softcap: float | None, alibi_slopes: Tensor | None) -> float:
    if softcap and alibi_slopes is not None:
        raise attncheck.Unsupported("Composable Kernel builds no kernel with a soft cap and ALiBi")
    return softcap or 0.0


def _is_shifted(alibi_slopes: Tensor | None, causal: bool, window: Window, keys: int) -> bool:
    """Return whether each row's LSE is shifted: under a plain causal mask, ALiBi adds slope * j."""
    left, right = window
    return alibi_slopes is not None and (causal or right == 0) and (left is None or left >= keys)


def _cumulative(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore
