"""RoPE and RMS norm in plain torch. Both compute in float32, and round once."""

import torch
from torch import Tensor

from attncheck.kernels.contract import kernel
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.fields import MAX_HEAD_DIM
from attncheck.reference.formats import DTYPES


@kernel(op="rope", dtypes=DTYPES, head_dims=range(2, MAX_HEAD_DIM + 1), gradients=["q", "k"])
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn the first channels of (B, H, S, D), as many as the tables have pairs for."""
    turns, width = torch.complex(cos.float(), sin.float())[:, None], rotary_dim or 2 * cos.shape[-1]
    first = slice(0, width, 2) if interleaved else slice(width // 2)
    second = slice(1, width, 2) if interleaved else slice(width // 2, width)

    def turned(x: Tensor) -> Tensor:
        pairs, out = torch.complex(x[..., first].float(), x[..., second].float()) * turns, x.clone()
        out[..., first], out[..., second] = pairs.real, pairs.imag
        return out

    return turned(q), turned(k)


@kernel(
    op="rms_norm",
    dtypes=DTYPES,
    accepts={"weight_dtype": ["input", "fp32"]},
    gradients=["x", "weight"],
    arithmetic=Arithmetic(weights="fp32"),
)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    rows = x.float()
    scales = (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (rows * scales * (weight.float() + offset)).to(x.dtype)
