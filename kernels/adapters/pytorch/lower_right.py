"""`scaled_dot_product_attention` with `causal_lower_right`, which has a dispatch of its own."""

import contextlib

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import _disable_current_modes

import attncheck

# The choice among these is what is tested. cuDNN would get only the square cases.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@attncheck.kernel(
    dtypes=["bf16", "fp16", "fp32"],
    head_dims=range(1, 1025),
    value_dims=range(1, 1025),
    gradients=["q", "k", "v"],
    accepts={"causal": True},
    empty_rows=False,  # torch warns of NaN when there are more queries than keys
    arithmetic=attncheck.Arithmetic(
        matmul="tf32x3", normalised_weights=False
    ),  # the memory-efficient backend's
    versions={"torch": torch.__version__},
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout_p: float, seed: int
) -> Tensor:
    with _disable_current_modes():  # this subclass of Tensor cannot be made under a dispatch mode
        bias = causal_lower_right(q.shape[2], k.shape[2])
    with sdpa_kernel(_BACKENDS), _seeded(q.device, seed if dropout_p else None):
        return scaled_dot_product_attention(
            q, k, v, bias, dropout_p, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore
