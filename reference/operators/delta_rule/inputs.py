"""The inputs of a case, as (sequence, head, token, dim). Stored cases depend on every number."""

import torch
from torch import Tensor

from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.operators.delta_rule.case import DeltaCase
from attncheck.reference.operators.operator import Tensors

_TOTAL = -200.0  # its exp is 0 in float32


def inputs(case: DeltaCase, noise: Noise) -> Tensors:
    """Past the end of a sequence everything is 0, which leaves the state as it is."""
    target, tokens = FORMATS[case.dtype], (case.batch, case.heads_v, case.longest)
    v = noise.normal("v", (*tokens, case.value_dim))
    if case.values == "outliers":
        v = v * (1 + 19 * noise.chance("outliers", (case.value_dim,), 0.06))
    size = 2.0**-10 if case.values == "tiny" else 1
    found = {name: target.rounded(_directions(case, noise, name)) for name in "qk"}
    found |= {"v": target.rounded(v * size), "g": _gates(case, noise, tokens).float()}
    found["beta"] = target.rounded(_betas(case, noise, (*tokens, 1)))
    past = past_the_end(case, noise.device)
    found = {name: each.masked_fill(past, 0) for name, each in found.items()}
    if case.initial_state or case.pool != "none":
        state = noise.normal("state", (*tokens[:2], case.head_dim, case.value_dim)) * size
        found["initial_state"] = (target if case.pool == "input" else FORMATS["fp32"]).rounded(
            state
        )
    return found


def past_the_end(case: DeltaCase, device: torch.device) -> Tensor:
    lengths = torch.tensor(case.lengths, device=device)
    return (torch.arange(case.longest, device=device) >= lengths[:, None])[:, None, :, None]


def _directions(case: DeltaCase, noise: Noise, name: str) -> Tensor:
    shape = (case.batch, case.heads_k, case.longest, case.head_dim)
    x = noise.normal(name, shape)
    if case.values in ("alike", "repeated", "one_key"):
        few = noise.normal("few keys", (*shape[:2], 3, shape[3]))
        chosen = noise.integers("which key", shape[2:3]) % (3 if case.values == "repeated" else 1)
        is_copy = name == "k" and case.values != "alike"
        x = few[:, :, chosen] + x * (0 if is_copy else 0.5)
    x = (x * 4096).round() / 4096  # so that every device adds the squares exactly
    if case.normalise:
        lengths = noise.uniform(f"{name} lengths", (*shape[:3], 1)) * 2 + 0.25
        return x * lengths * (2.0**-13 if case.values == "tiny" else 1)  # there, eps matters
    # A key that rounded to over 1 in length would let the state grow without limit at beta = 2.
    shorter = 1 - FORMATS[case.dtype].unit * (case.beta in ("two", "mixed"))
    return x * shorter / x.square().sum(-1, keepdim=True).sqrt().clamp_min(2.0**-12)


def _gates(case: DeltaCase, noise: Noise, tokens: tuple[int, ...]) -> Tensor:
    shape = (*tokens, case.head_dim if case.gate == "channel" else 1)
    shares = noise.uniform("g", shape)
    match case.decay:
        case "usual":
            return -shares * (0.04 + 0.4 * noise.uniform("rates", (1, shape[1], 1, shape[3])))
        case "strong":
            return -2 - 8 * shares
        case "weak":
            return shares * -0.004
        case "resets":
            return (shares * -0.004).masked_fill(noise.chance("resets", shape, 0.04), _TOTAL)
    return torch.full_like(shares, _TOTAL if case.decay == "total" else 0)


def _betas(case: DeltaCase, noise: Noise, shape: tuple[int, ...]) -> Tensor:
    shares = noise.uniform("beta", shape)
    if case.beta == "mixed":  # a sixth of them are 0, and as many are 2
        return (3 * shares - 0.5).clamp(0, 2)
    constants = {"zero": 0, "one": 1, "two": 2}
    return torch.full_like(shares, constants[case.beta]) if case.beta in constants else shares
