"""A kernel with a `score_mod` and a `mask_mod` built in."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.sound.catalogue import sound
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import dense

_SLOPES = (0.0, 0.03, 0.11, 0.005, 0.4)


def leaning(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Squash the score, and take from it a head's slope times a distance."""
    slope = torch.tensor(_SLOPES, device=score.device)[(h + b) % len(_SLOPES)]
    return 8 * score / (8 + score.abs()) - slope * ((i - j).abs() % 29)


def dilated(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i + 2 * j + h) % 5 != 4


FUNCTIONS: dict[str, Any] = {"score_mod": leaning, "mask_mod": dilated}


def indices(q: Tensor, k: Tensor) -> list[Tensor]:
    sizes = (*q.shape[:3], k.shape[2])
    axes = (torch.arange(size, device=q.device) for size in sizes)
    return [each.view(-1, *[1] * (3 - axis)) for axis, each in enumerate(axes)]


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


@sound(**FUNCTIONS)
def built_in_functions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    softcap: float | None,
    bias: Tensor | None,
) -> Results:
    """It applies its functions to the whole matrix, with gradients from autograd."""
    scores, visible = capped(dense.scores_of(q, k, scale), softcap), dilated(*indices(q, k))
    if bias is not None:
        visible = visible & (bias != -torch.inf)
        scores = scores + bias.float().where(visible, 0).clamp_min(-1e30)
    visible = visible & diagonals(q, k, causal, (None, None))
    return dense.attend(leaning(scores, *indices(q, k)), visible, v, q.dtype)
