"""Where the screen and the inputs come from fused kernels, and how the plain ones watch those."""

import dataclasses
from collections import Counter
from functools import cache, partial

import torch
from torch import Tensor

from attncheck.properties import inputs
from attncheck.properties.expectations import fused_path
from attncheck.properties.verdict.error_sums import error_sums
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention import heads
from attncheck.reference.budget import screen
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import Case
from attncheck.reference.errors import Disagreement
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.features import features_in
from attncheck.reference.features.masks.mask import Mask
from attncheck.reference.features.scores.alibi import Alibi
from attncheck.reference.features.scores.dropout import Dropout
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem

AUDITED = 256  # one small case in so many is computed by the plain path too
# A program walks a whole axis, and short axes are padded. Past these, plain torch is the quicker.
_LONGEST, _MOST_PADDED, _TILE = 4200, 2**24, 64
_PART_ELEMENTS = 2**24
_LEAN = Case.parse(
    "batch=2 heads_q=2 heads_kv=1 seq_q=70,33 seq_k=90,120 head_dim=56 varlen=packed causal=true "
    "window_left=40 sink_tokens=2 sink_logits=true"
)

#: The small problems that this process has screened on each device.
SCREENED: Counter[torch.device] = Counter()


def computes(problem: Problem, roundings: Roundings) -> bool:
    """Return whether the kernels have the problem's features, and the terms that count in it."""
    arithmetic, case = roundings.arithmetic, problem.case
    accumulators = arithmetic.accumulator, arithmetic.gradient_accumulator
    has_dbias = problem.bias is not None and problem.dout is not None
    if case.dtype == "fp32" or screen.needs_score_errors(roundings) or case.is_sampled or has_dbias:
        return False
    is_narrow = any(roundings.to(each).is_narrow for each in accumulators)
    return not is_narrow and all(each.fused for each in features_in(problem))


def is_due(case: Case, device: torch.device, after: int) -> bool:
    """Count a small problem, and return whether the general kernels are the quicker for it."""
    SCREENED[device] += 1
    longest, widest = max(case.max_q, case.max_k), max(case.head_dim, case.value_dim)
    padded = case.batch * case.heads_q * (longest + _TILE) * (widest + 2 * _TILE)
    return SCREENED[device] > after and longest <= _LONGEST and padded <= _MOST_PADDED


def small(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    device = problem.q.device
    for miniature in _miniatures(problem.case.dtype):
        _probe(miniature, arithmetic, device, is_general=True)
    found = _fused(problem, arithmetic, is_general=True)
    if SCREENED[device] % AUDITED == 0:
        _audit(found, expect(problem, arithmetic), problem.q.dtype)
    return found


@cache
def _miniatures(dtype: str) -> tuple[Case, Case]:
    """Return a case for each of the two sets of general kernels, with every branch in it."""
    lean = _LEAN.replace(dtype=dtype)
    extras = {x.field: x.miniature for x in (Alibi(), Mask(), Dropout())}
    return lean, lean.replace(head_dim=136, value_dim=136, **extras)


def large(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    """Return the screen. Some rows of one head come from plain torch too."""
    case, device = problem.case, problem.q.device
    _probe(fused_path.miniature(problem), arithmetic, device, is_general=False)
    head = Noise(case.seed, device).pick("checked head", case.heads_kv)
    one = heads.part(problem, head, head + 1)
    one = dataclasses.replace(
        one, case=one.case.replace(sample_rows=fused_path.SPOT_ROWS), dout=None
    )
    spot = cache(lambda: screen.screen(one, arithmetic).tensors["out"])
    if one.k.numel() > _PART_ELEMENTS:  # while memory is free. Otherwise, while the GPU is busy
        spot()
    compute = partial(_fused, arithmetic=arithmetic, is_general=False)
    found = heads.by_heads(compute, problem, _PART_ELEMENTS)
    out = found.tensors["out"].mapped(lambda x: heads.share(x, head, head + 1, case.heads_kv))
    _require_bound("out", out.mapped(spot().chosen), spot(), slack=1.5)
    return found


@cache
def noise_type(device: torch.device) -> type[Noise]:
    """Return the fused noise, once it has given the plain one's bits."""
    from attncheck.reference.fused.noise import FusedNoise

    for method in ("bits", "normal"):
        fast, plain = (
            getattr(x(7, device), method)("q", (2, 3, 37, 5)) for x in (FusedNoise, Noise)
        )
        if not torch.equal(fast, plain):
            raise Disagreement("in the inputs")
    return FusedNoise


def _fused(problem: Problem, arithmetic: Arithmetic, *, is_general: bool) -> Expectation:
    from attncheck.reference.fused import screen  # it needs Triton

    return screen.screen(problem, arithmetic, is_general=is_general)


@cache
def _probe(case: Case, arithmetic: Arithmetic, device: torch.device, *, is_general: bool) -> None:
    problem = fused_path.with_some_keep(inputs.build(case, device))
    found = _fused(problem, arithmetic, is_general=is_general)
    _audit(found, expect(problem, arithmetic), problem.q.dtype)


def _audit(found: Expectation, plain: Expectation, dtype: torch.dtype) -> None:
    """Raise unless the screen is under the plain budget, and both ways measure errors alike."""
    from attncheck.properties.verdict import fused_sums

    if found.tensors["out"].value.isnan().any():  # it passes nothing
        return
    pairs: list[tuple[Tensor, Expected]] = []
    for name, each in found.tensors.items():
        _require_bound(name, each, plain.tensors[name], slack=1.01)
        got = each.value.nan_to_num(0, 0, 0).clamp(-6e4, 6e4) * 0.99
        pairs.append((got if name == "lse" else got.to(dtype), each))
    for fast, right in zip(fused_sums.error_sums(pairs), error_sums(pairs), strict=True):
        figures = torch.tensor([[x.worst, x.z_norm, x.error_norm, x.live] for x in (fast, right)])
        if right.worst < 1e30 and not torch.allclose(figures[0], figures[1], rtol=1e-4):
            raise Disagreement("in the measure of errors")


def _require_bound(name: str, fast: Expected, right: Expected, *, slack: float) -> None:
    room, allowed = fused_path.tolerances(right)
    is_near = ~((fast.value - right.value).abs() > room)  # a NaN passes nothing, so it may stay
    values, sigmas = torch.stack([is_near.all(), (fast.sigma <= slack * allowed).all()]).tolist()
    if not (values and sigmas):
        raise Disagreement(f"in the screen's {'sigmas' if values else 'values'} of {name}")
