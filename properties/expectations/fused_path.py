"""The fused path, under the watch of the plain one. The compiler may be what is under test."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from attncheck.properties import inputs
from attncheck.properties.calling.raised import device_fault, headline
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.observer import Observer
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention import heads
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.base_case import features_of
from attncheck.reference.case import Case
from attncheck.reference.errors import Disagreement, Unavailable
from attncheck.reference.expected import Expectation, Expected, expect
from attncheck.reference.features import BY_FIELD
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem

T = TypeVar("T")

SPOT_ROWS = 32
AGREEMENT = 1e-12  # of a tensor's largest element
# Where terms cancel, or scores are huge, two sound sums in float64 differ by more than that.
OF_A_SIGMA = 1e-6
# The fused sigma leaves out terms, which may have cancelled others. And it may put a weight on the
# other side of a format's smallest number. So this share of its elements may be this much larger:
_LARGER_SIGMAS = {1.5: 0.02, 16.0: 0.0}

_MINIATURE = Case.parse(
    "batch=2 heads_q=2 heads_kv=1 seq_q=70 seq_k=120 causal=true window_left=40 sink_tokens=2"
)

#: Why this process has given up the fused path on a device.
DISTRUSTED: dict[torch.device, str] = {}


def expectation(problem: Problem, arithmetic: Arithmetic, observer: Observer) -> Expectation | None:
    """Return the fused expectation, or None if it cannot be trusted. `DISTRUSTED` says why."""
    return guarded(lambda: _watched(problem, arithmetic), problem.q.device, observer)


def guarded(work: Callable[[], T], device: torch.device, observer: Observer) -> T | None:
    """Return what fused kernels compute, or None if they cannot be trusted or give up now."""
    if device in DISTRUSTED:
        return None
    _wait(device, observer)  # any later fault is not the kernel's
    found = None
    observer.on_fused(True)
    try:
        found = work()
        _wait(device, observer)
    except Disagreement as error:
        distrust(device, error)
    except Exception as error:  # whatever a compiler raises
        if device_fault(device):
            advice = "the fused reference left the GPU unusable; try --reference plain"
            raise Unavailable(advice) from error
        if is_out_of_memory(error):
            observer.on_fused(False)
            raise
        DISTRUSTED[device] = f"the fused path did not run: {headline(error)}"
    observer.on_fused(False)
    return found


def _wait(device: torch.device, observer: Observer) -> None:
    if device.type == "cuda" and observer.waits:
        torch.cuda.synchronize(device)


def distrust(device: torch.device, error: Disagreement) -> None:
    DISTRUSTED[device] = f"the fused path disagreed with the plain one: {error}"


def _fused(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    from attncheck.reference.fused import expected  # it needs Triton

    return expected.expect(problem, arithmetic)


@cache
def _probe(case: Case, arithmetic: Arithmetic, device: torch.device) -> None:
    problem = with_some_keep(inputs.build(case, device))
    require_agreement(_fused(problem, arithmetic).tensors, expect(problem, arithmetic).tensors)


def _watched(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    case, device = problem.case, problem.q.device
    _probe(miniature(problem), arithmetic, device)

    head = Noise(case.seed, device).pick("checked head", case.heads_kv)
    rows = list(sampled_rows(case.replace(sample_rows=SPOT_ROWS)))
    sample = _sample(heads.part(problem, head, head + 1), rows, arithmetic)  # while memory is free
    found = heads.by_heads(partial(_fused, arithmetic=arithmetic), problem)

    def chosen(tensor: Tensor) -> Tensor:
        return heads.share(tensor, head, head + 1, case.heads_kv)[:, :, rows]

    require_agreement({name: found.tensors[name].mapped(chosen) for name in sample}, sample)
    return found


def tolerances(plain: Expected) -> tuple[Tensor, Tensor]:
    """Return how far a fused value may be from each plain one, and the sigmas with NaN as inf."""
    scale = plain.value.nan_to_num(0, 0, 0).abs_().amax()
    sigma = plain.sigma.nan_to_num(torch.inf, torch.inf)
    return AGREEMENT * scale + OF_A_SIGMA * sigma, sigma


def require_agreement(fast: dict[str, Expected], plain: dict[str, Expected]) -> None:
    for name, right in plain.items():
        value, sigma = fast[name].value, fast[name].sigma
        room, allowed = tolerances(right)
        near = (value - right.value).abs_() <= room
        if not (near | (value == right.value)).all():
            raise Disagreement(f"in the values of {name}")
        for ratio, share in _LARGER_SIGMAS.items():
            if (~(sigma <= ratio * allowed)).sum() > share * sigma.numel():
                raise Disagreement(f"in the budget of {name}")


def _sample(problem: Problem, rows: list[int], arithmetic: Arithmetic) -> dict[str, Expected]:
    """Return the plain path's results for a few queries."""
    case, dout = problem.case.replace(sample_rows=SPOT_ROWS), problem.dout
    if dout is not None:
        dout, whole = torch.zeros_like(dout), dout
        dout[:, :, rows] = whole[:, :, rows]
    found = expect(dataclasses.replace(problem, case=case, dout=dout), arithmetic).tensors
    by_query = (name for name in found if name in ("out", "lse", "dq"))
    return {name: found[name].mapped(lambda tensor: tensor[:, :, rows]) for name in by_query}


def miniature(problem: Problem) -> Case:
    """Return a small case that runs the same compiled code, and takes the same branches in it."""
    case = problem.case
    # What is compiled in is whether an operand is at most 64 wide, at most 128, or wider.
    dim = next((x for x in (64, 128) if max(case.head_dim, case.value_dim) <= x), 192)
    features = {x: BY_FIELD[x].miniature for x in features_of(case) if BY_FIELD[x].miniature}
    features |= {x: getattr(case, x) for x in ("dtype", "bias_dims", "fp8", "fp8_operands")}
    return _MINIATURE.replace(**features, head_dim=dim, grad=problem.dout is not None)


def with_some_keep(problem: Problem) -> Problem:
    """Return the problem with some dropout mask, if it needs one."""
    case = problem.case
    if not case.has_dropout:
        return problem
    keep = Noise(0, problem.q.device).chance("keep", case.shape_of("bhqk"), case.keep_p)
    return dataclasses.replace(problem, keep=keep)
