"""The error of rounding an operand to codes under scales that the kernel chooses."""

import torch
from torch import Tensor

from attncheck.reference.formats import FORMATS
from attncheck.reference.quantisation import codes
from attncheck.reference.quantisation.record import INTEGERS, Quantised

# A rule such as amax / 127 + 1e-7 keeps a scale from 0. vLLM's is the largest that we know.
_LEAST_SCALE = 1e-6


def rounding_sigma(record: Quantised, values: Tensor, descale: Tensor | None = None) -> Tensor:
    """Return half the step between the codes around each value, under the tightest scale allowed.

    `descale` is the whole tensor's, if it is given. Otherwise it is as small as it can be.
    """
    part, scales = codes.scaled_part(record, values), codes.tightest_scales(record, values)
    least: Tensor | float = _LEAST_SCALE
    if record.scale == "e8m0":
        scales, least = codes.in_scale_format(record, scales).double(), 0.0
    elif record.scale != "fp32":
        held = FORMATS[record.scale]
        whole: Tensor | float = 1.0
        if record.descale:
            whole = scales.amax() / held.largest if descale is None else descale[..., :1]
        scales, least = scales * (1 + 2 * held.unit), held.smallest_normal * whole
    scales = codes.by_channel(record, scales.clamp_min(least), part.shape[3])
    if record.format in INTEGERS:
        sigma = (scales / 2).expand_as(part)
    else:
        stored = codes.float_format(record)
        sigma = stored.unit * torch.maximum(part.abs(), stored.smallest_normal * scales)
    return torch.cat([sigma, FORMATS["bf16"].unit * values[..., part.shape[3] :].abs()], 3)
