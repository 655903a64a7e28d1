"""The weights that one call of SDPA dropped, read back by repeating its random numbers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.reference.errors import Unsupported

_MOST_SCORES = {"cpu": 2**25, "cuda": 2**28}


def generator_of(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def kept(backend: SDPBackend, state: Tensor, *given: Any, **options: Any) -> Tensor:
    """Return True for each weight that was kept. The generator is left as it was found.

    With Q at 0 all weights are equal, and each column of a one-hot V gives those of one key.
    """
    q, k, v, mask, *rest = given
    (keys, width), generator = v.shape[-2:], generator_of(q.device)
    if math.prod(q.shape[:-1]) * keys > _MOST_SCORES[q.device.type]:
        raise Unsupported("its dropout mask is too large to read back")
    if mask is not None and mask.is_floating_point():
        mask = torch.zeros_like(mask)
    q, now, columns = torch.zeros_like(q), generator.get_state(), []
    try:
        for first in range(0, keys, width):
            one_hot = torch.zeros_like(v)
            one_hot.diagonal(-first, -2, -1).fill_(1)
            generator.set_state(state)
            with sdpa_kernel(backend):
                weights = scaled_dot_product_attention(q, k, one_hot, mask, *rest, **options)
            columns.append(weights != 0)
    finally:
        generator.set_state(now)
    return torch.cat(columns, -1)[..., :keys]
