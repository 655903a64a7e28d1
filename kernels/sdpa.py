"""Adapters for the four backends of `torch.nn.functional.scaled_dot_product_attention`.

Each goes through the public function with one backend enabled, and then confirms that this
backend's operator ran. That operator's second result is the LSE.
"""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.kernels.adapters.pytorch.dropout import generator_of
from attncheck.kernels.contract import Kernel, kernel
from attncheck.kernels.dispatch import Watcher
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported
from attncheck.reference.fields import MAX_HEAD_DIM
from attncheck.reference.formats import DTYPES

_ANY_DIM = range(1, MAX_HEAD_DIM + 1)
OPERATORS = {
    SDPBackend.FLASH_ATTENTION: "_scaled_dot_product_flash_attention",
    SDPBackend.EFFICIENT_ATTENTION: "_scaled_dot_product_efficient_attention",
    SDPBackend.CUDNN_ATTENTION: "_scaled_dot_product_cudnn_attention",
}
ARITHMETIC = {
    SDPBackend.MATH: Arithmetic(weights="fp32", fast_exp=False),
    SDPBackend.FLASH_ATTENTION: Arithmetic(normalised_weights=False),
    SDPBackend.EFFICIENT_ATTENTION: Arithmetic(matmul="tf32x3", normalised_weights=False),
    SDPBackend.CUDNN_ATTENTION: Arithmetic(normalised_weights=False),
}
# Errors by which a backend says that it does not do a case. Any other is a failure.
_REFUSALS = (
    "No available kernel",
    "No viable backend",
    "No execution plans support",
    "cannot produce valid seed and offset outputs when the batch size exceeds",
    ") overflows",  # of a stride
)
_STANDALONE = """\
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode


class KeepLse(TorchDispatchMode):
    '''The public function does not return the LSE that its fused operator computes.'''

    lse = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {{}}))
        if func.__name__.startswith("_scaled_dot_product") and results[1] is not None:
            self.lse = results[1] if results[1].numel() else None
        return results


def attention(q, k, v, *, scale, causal, mask, bias, dropout_p, seed):
{joined}    if bias is not None:
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    torch.manual_seed(seed)
    with sdpa_kernel(SDPBackend.{backend}), KeepLse() as kept:
        out = scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )
    return out, None if kept.lse is None else kept.lse.flatten(2)[:, :, : q.shape[2]]
"""
_JOINED = """\
    if causal and (mask is not None or bias is not None):
        lower = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool).tril()
        mask, causal = lower if mask is None else mask & lower, False
"""


def math(device: torch.device) -> Kernel:
    """Return the unfused backend, which computes 16-bit inputs in float32 and has no LSE."""
    return _adapter(
        SDPBackend.MATH,
        dtypes=DTYPES,
        head_dims=_ANY_DIM,
        value_dims=_ANY_DIM,
        strides="any",
        gradients=("q", "k", "v", "bias"),
        accepts={"bias_dtype": ("input", "fp32"), "shared_kv": (False, True)},
    )


def flash(device: torch.device) -> Kernel:
    adapter = partial(
        _adapter,
        SDPBackend.FLASH_ATTENTION,
        on_gpu=device.type == "cuda",
        gradients=("q", "k", "v"),
    )
    if device.type == "cpu":
        return adapter(dtypes=DTYPES, head_dims=_ANY_DIM, accepts={"dropout_p": 0})
    return adapter(head_dims=range(1, 257), accepts={"mask": "none", "bias": "none"})


def efficient(device: torch.device) -> Kernel:
    dims = range(8, MAX_HEAD_DIM + 1, 8)
    return _adapter(
        SDPBackend.EFFICIENT_ATTENTION,
        on_gpu=device.type == "cuda",
        dtypes=DTYPES,
        head_dims=dims,
        value_dims=dims,
        gqa=device.type == "cuda" and _efficient_takes_gqa(device),
        gradients=("q", "k", "v", "bias"),
        devices="cuda",
    )


def cudnn(device: torch.device) -> Kernel:
    dims = range(8, 257, 8)
    return _adapter(
        SDPBackend.CUDNN_ATTENTION,
        head_dims=dims,
        value_dims=dims,
        gradients=("q", "k", "v"),
        devices="cuda",
        cases_per_shape=19,  # it builds a plan for each shape, so each gets every value recipe
        deterministic=False,  # with one query, the last bit of LSE varies from call to call
    )


def _adapter(backend: SDPBackend, *, on_gpu: bool = False, **declarations: Any) -> Kernel:
    lse_base = _rocm_lse_base() if torch.version.hip and on_gpu else "e"

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        mask: Tensor | None,
        bias: Tensor | None,
        dropout_p: float,
        seed: int,
    ) -> tuple[Tensor, Tensor | None]:
        if causal and backend == SDPBackend.MATH and (mask is not None or bias is not None):
            # This backend refuses is_causal together with attn_mask.
            lower = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool).tril()
            mask, causal = lower if mask is None else mask & lower, False
        if bias is not None:
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
        with _seeded(q.device, seed if dropout_p else None), _pinned(backend) as results:
            out = scaled_dot_product_attention(
                q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
            )
        lse = results[1] if results and lse_base else None
        if lse is None or not lse.numel():  # some compute it only when a gradient is wanted
            return out, None
        # cuDNN adds an axis of size 1, and the efficient backend pads the rows.
        return out, lse.flatten(2)[:, :, : q.shape[2]]

    # For reproducers.
    vars(attention)["standalone"] = _STANDALONE.format(
        backend=backend.name, joined=_JOINED * (backend == SDPBackend.MATH)
    )
    declarations = {"deterministic": "forward", "arithmetic": ARITHMETIC[backend]} | declarations
    return kernel(
        attention, align="top_left", cuda_graphs=True, lse_base=lse_base or "e", **declarations
    )


def _rocm_lse_base() -> str | None:
    """Return the base of AOTriton's LSE, which goes by its release, or None if that is unknown."""
    try:
        from attncheck.kernels.adapters.aotriton.sdpa import attention
    except ImportError:
        return None
    return attention.lse_base


class _Watch(Watcher):
    """A dispatch mode that keeps the results of one fused operator."""

    def __init__(self, operator: str, results: list[Any]) -> None:
        super().__init__()
        self._operator, self._results = operator, results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.__name__.startswith(self._operator):
            self._results[:] = results
        return results


@contextlib.contextmanager
def _pinned(backend: SDPBackend) -> Iterator[list[Any]]:
    """Allow only one backend. Yield a list that gets its operator's results, if it is fused."""
    results: list[Any] = []
    fused = backend in OPERATORS
    watch = _Watch(OPERATORS[backend], results) if fused else contextlib.nullcontext()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with sdpa_kernel(backend), watch:
                yield results
        except RuntimeError as error:
            if not any(refusal in str(error) for refusal in _REFUSALS):
                raise
            said = (str(each.message).split(" (Triggered")[0] for each in caught)
            reasons = [
                each for each in said if "because:" not in each and "runtime disabled" not in each
            ]
            raise Unsupported(" ".join(reasons) or str(error)) from None
    if fused and not results:
        raise Unsupported(f"torch did not run {OPERATORS[backend]}")


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        generator = generator_of(device)
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore


def _efficient_takes_gqa(device: torch.device) -> bool:
    q, k = (torch.empty(1, heads, 8, 64, dtype=torch.float16, device=device) for heads in (4, 2))
    parameters = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, False, True)
    return bool(torch.backends.cuda.can_use_efficient_attention(parameters))
