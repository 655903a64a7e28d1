"""The values of Q, K and V for each `values` of a case. `docs/cases.md` says what each is for.

Sizes are chosen for the default scale, under which normal inputs give logits of variance 1.
"""

import math

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.noise import Noise


def operands(case: Case, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q, K and V in float64, before rounding, shaped (batch, heads, longest length, dim)."""
    dim, keys = case.head_dim, case.max_k
    shapes = {
        "q": (case.batch, case.heads_q, case.max_q, dim),
        "k": (case.batch, case.heads_kv, keys, dim),
        "v": (case.batch, case.heads_kv, keys, case.value_dim),
    }
    draw = {"uniform": noise.uniform, "signs": noise.signs}.get(case.values, noise.normal)
    q, k, v = (draw(name, shape) for name, shape in shapes.items())
    root = math.sqrt(dim)

    match case.values:
        case "peaked":
            q *= 4
        case "outliers":
            channels = 1 + 3 * (noise.positions(dim) % 32 == noise.pick("channel", min(dim, 32)))
            q, k = q * channels, k * channels
            v *= 1 + 9 * noise.chance("outliers", shapes["v"], 0.01)
        case "offset":
            q += noise.normal("q offset", (dim,))
            k += 3 * noise.normal("k offset", (dim,))
            v += 2
        case "first_key":
            direction = noise.signs("direction", (dim,))
            q += direction
            k[:, :, 0] = direction * (8 / root)
            v[:, :, 0] *= 0.125
        case "rising":
            q = q * 0.5 + 1
            k = k * 0.5 + noise.positions(keys).double()[:, None] * (12 / (keys * root))
        case "flat":
            q *= 0.03125
        case "negative":
            q, k = q + 4, k - 4
        case "sunken":
            size = math.sqrt(96 * root)  # one channel moves whole rows past the range of exp
            q[..., 0] = noise.signs("rows", shapes["q"][:3]) * size
            k[..., 0] = size
        case "abyss":
            size = math.sqrt(80_000 * root)  # below the finite numbers that some kernels mask with
            q[..., 0], k[..., 0] = -size, size
        case "huge_equal":
            q, k = q + 8, torch.full_like(k, 16)
        case "sharp":
            q, k = q * 8, k * 4
        case "spikes":
            k *= 1 + 63 * noise.chance("spikes", (*shapes["k"][:3], 1), 0.05)
        case "ties":
            k = k[:, :, noise.positions(keys) % 3]
            q, k, v = q.round(), k.round(), v.round()
        case "tiny":
            q, k, v = q * 2.0**-8, k * 2.0**-8, v * 2.0**-13
        case "large":
            v *= 64
        case "large_flat":  # from 171 keys, the sum passes fp16's range before it is divided
            q, v = q * 0.03125, v * 64 + 384
    return q, k, v
