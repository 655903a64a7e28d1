"""`jax.nn.dot_product_attention` under `jax.jit`, on tensors that cross by DLPack."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attncheck

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.expanduser("~/.cache/jax"))

import jax

# How JAX and cuDNN say that they do not do a case. Any other error is a failure.
_REFUSALS = (
    "cuDNN doesn't support right window",
    "cuDNN is not detected",
    "Sliding window attention is only supported with max_s_q <= max_s_kv",
    "The head dim must be <=",
    "Unsupported sequence length Q",
    "Bias must have same seq length as QKV",
    "No execution plans support",
    "The precision 'F16_F16_F32' is not supported by dot_general on CPU",
    "Unknown backend cuda",  # JAX is installed without its GPU plugin
)
_ALIGNMENT = 256  # bytes, of a buffer that XLA allocates
_WHOLE_MATRICES = ["bhqk", "bqk", "hqk", "qk"]
_DECLARED: dict[str, Any] = {
    "layout": "bshd",
    "align": "top_left",
    "strides": "contiguous",  # a JAX array has no strides
    "gradients": ["q", "k", "v", "bias"],
    "empty_rows": False,  # keys are hidden by a finite number, so such a row attends to them all
    "exempt": ["padding"],  # here padding is masked keys, which a kernel may read
    "cases_per_shape": 18,
    "versions": {"jax": jax.__version__},
}


class _Options(NamedTuple):
    """What is constant in the compiled code."""

    implementation: str
    scale: float
    causal: bool
    window: tuple[int, int] | None


@attncheck.kernel(
    **_DECLARED,
    dtypes=["bf16", "fp16", "fp32"],
    head_dims=range(1, 1025),
    accepts={"varlen": ["none", "padded"], "bias_dtype": ["input", "fp32"]},
)
def xla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    bias: Tensor | None,
    mask: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
) -> Any:
    options = _Options("xla", scale, causal, _both_sides(window, causal, q, k))
    inputs = q, k, v, bias, mask, seqlens_q, seqlens_k
    return _Attention.apply(options, *inputs)  # type: ignore[no-untyped-call]


@attncheck.kernel(
    **_DECLARED,
    head_dims=range(8, 257, 8),
    accepts={
        "varlen": ["none", "padded"],
        "window_right": [None, 0],
        "mask_dims": _WHOLE_MATRICES,
        "bias_dims": _WHOLE_MATRICES,
    },
    arithmetic=attncheck.Arithmetic(normalised_weights=False),
    devices="cuda",
)
def cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None],
    bias: Tensor | None,
    mask: Tensor | None,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
) -> Any:
    options = _Options("cudnn", scale, causal, _both_sides(window, causal, q, k))
    inputs = q, k, v, bias, mask, seqlens_q, seqlens_k
    return _Attention.apply(options, *inputs)  # type: ignore[no-untyped-call]


def _both_sides(
    window: tuple[int | None, int | None], causal: bool, q: Tensor, k: Tensor
) -> tuple[int, int] | None:
    """Return JAX's window. It cannot leave one side unbounded, so that side spans the sequence."""
    left, right = window
    if left is None and (causal or right is None):
        return None
    right = k.shape[1] if right is None else right
    return q.shape[1] if left is None else left, 0 if causal else right


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: _Options, *inputs: Tensor | None) -> Any:
        ctx.pullback = ctx.refusal = None
        if any(ctx.needs_input_grad):
            try:
                out, ctx.pullback, lse = _run(functools.partial(_TRAIN, options), *inputs)
            except attncheck.Unsupported as refusal:  # cuDNN takes odd lengths in inference only
                ctx.refusal = str(refusal)
        if ctx.pullback is None:
            out, lse = _run(functools.partial(_INFER, options), *inputs)
        if lse is not None:
            lse = _to_torch(lse).transpose(1, 2)
            ctx.mark_non_differentiable(lse)
        return _to_torch(out), lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pullback is None:
            raise attncheck.Unsupported(ctx.refusal)
        found = _run(functools.partial(_PULL, ctx.pullback), gradients[0])
        return None, *(None if each is None else _to_torch(each) for each in found), *[None] * 3


def _infer(options: _Options, q: Any, k: Any, v: Any, bias: Any, mask: Any, *lengths: Any) -> Any:
    # The LSE comes in the inputs' dtype, and only a float32 one can be judged.
    has_lse = q.dtype.itemsize == 4
    results = jax.nn.dot_product_attention(
        *(q, k, v, bias, mask),
        scale=options.scale,
        is_causal=options.causal,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        local_window_size=options.window,
        implementation=options.implementation,
        return_residual=has_lse,
    )
    return results if has_lse else (results, None)


def _train(options: _Options, *inputs: Any) -> Any:
    return jax.vjp(lambda *first: _infer(options, *first, *inputs[4:]), *inputs[:4], has_aux=True)


_INFER = jax.jit(_infer, static_argnums=0)
_TRAIN = jax.jit(_train, static_argnums=0)
_PULL = jax.jit(lambda pullback, dout: pullback(dout))


def _run(function: Callable[..., Any], first: Any, *rest: Tensor | None) -> Any:
    """Call a JAX function on tensors. JAX has streams of its own, so wait before and after."""
    tensors = [None if each is None else _as_a_buffer(each) for each in (first, *rest)]
    if first.is_cuda:
        torch.cuda.synchronize(first.device)
    # By default a GPU multiplies float32 matrices in TF32.
    precision = "highest" if first.dtype == torch.float32 else None
    with _declining(), jax.default_matmul_precision(precision):
        arrays = [None if each is None else jax.dlpack.from_dlpack(each) for each in tensors]
        return jax.block_until_ready(function(*arrays))


def _as_a_buffer(tensor: Tensor) -> Tensor:
    """Return the tensor dense and aligned, with the usual strides even on an axis of size 1."""
    flat = tensor.detach().contiguous().view(-1)
    return (flat.clone() if flat.data_ptr() % _ALIGNMENT else flat).view(tensor.shape)


def _to_torch(array: Any) -> Tensor:
    """Return the array as a tensor. It is a copy, since JAX's arrays must not change."""
    return torch.utils.dlpack.from_dlpack(array).clone()


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        for line in str(error).splitlines():
            if line.startswith("RESOURCE_EXHAUSTED: Out of memory"):
                raise MemoryError(line) from None
            if any(refusal in line for refusal in _REFUSALS):
                raise attncheck.Unsupported(line) from None
        raise
