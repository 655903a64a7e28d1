"""Seeing SDPA in torch's dispatcher.

Every call passes there, under whatever name it was imported, and after autocast has cast its
inputs. The Python function stays the object that tensor subclasses and compilers look for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from attncheck.kernels.adapters.entry_point import unread
from attncheck.kernels.adapters.pytorch.calls import BACKENDS, SDPA
from attncheck.kernels.adapters.pytorch.dropout import generator_of
from attncheck.kernels.sdpa import OPERATORS
from attncheck.watching import interception

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_FUSED = {operator: BACKENDS[backend] for backend, operator in OPERATORS.items()}
_FUSED["_scaled_dot_product_flash_attention_for_cpu"] = "sdpa-flash"
_FAST_PATH = torch.ops.aten._native_multi_head_attention.default
_WHOLE_LAYER = unread(
    "MultiheadAttention",
    "its fast path hides q, k and v; call torch.backends.mha.set_fastpath_enabled(False)",
    defers=True,
)
_DIRECT = "run by compiled code, or as a bare operator"


@contextmanager
def watching_sdpa() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    fused = {getattr(torch.ops.aten, name).default: backend for name, backend in _FUSED.items()}
    try:
        # Inference mode skips autograd's keys. A kernel for the CPU or CUDA key would serve there
        # too, but compilers would then stop decomposing the operator.
        for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
            library.impl(_OPERATOR, _disable_dynamo(partial(_sdpa, key)), key, with_keyset=True)
        for operator, backend in fused.items():
            counting = _disable_dynamo(partial(_fused, operator, backend))
            library.impl(operator, counting, "BackendSelect", with_keyset=True)
        library.impl(_FAST_PATH, _disable_dynamo(_fast_path), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
        # Compilers dispatch in Python, which would go on looking for these kernels.
        for operator in (_OPERATOR, _FAST_PATH, *fused):
            operator._dispatch_cache.clear()


def _as_usual(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    random_state: Tensor | None = None,
    later_keys: Any = None,
) -> Any:
    """Run torch's own SDPA, which chooses a backend. Only its reader needs `random_state`."""
    given = query, key, value, attn_mask, dropout_p, is_causal
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if later_keys is not None:
        return _OPERATOR.redispatch(later_keys, *given, **options)
    if (out := _OPERATOR.decompose(*given, **options)) is not NotImplemented:
        return out
    with torch._C._AutoDispatchBelowAutograd():  # an export has been told to keep it whole
        return _OPERATOR(*given, **options)


def _sdpa(at: str, keys: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    kind = type(query).__name__
    kwargs["later_keys"] = _after_backend_select(keys) if at == "BackendSelect" else None
    if kind == "FakeTensor":  # a compiler's later passes over the same call wrap that again
        interception.unseen(SDPA.name, interception.TRACED)
    if kind in ("FakeTensor", "FunctionalTensor") or query.is_meta:
        return _as_usual(query, *args, **kwargs)
    is_readable = query.is_cpu or (query.is_cuda and not torch.cuda.is_current_stream_capturing())
    if args[3:] and args[3] and is_readable:
        with interception.unobserved():
            kwargs["random_state"] = generator_of(query.device).get_state()
    return interception.intercepted(SDPA, _as_usual, (query, *args), kwargs)


def _fused(operator: Any, backend: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a fused operator that ran outside SDPA."""
    if not args[0].is_meta:
        interception.unseen(backend, _DIRECT)
    return operator.redispatch(_after_backend_select(keys), *args, **kwargs)


def _fast_path(keys: Any, *args: Any) -> Any:
    """Count a whole `nn.MultiheadAttention`, unless it calls SDPA, as it may on a GPU."""

    def run(query: Tensor) -> Any:
        return _FAST_PATH.redispatch(_after_backend_select(keys), *args)

    return interception.intercepted(_WHOLE_LAYER, run, args[:1], {})


def _after_backend_select(keys: Any) -> Any:
    return keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
