"""An operator's float64 values, with sigmas from a simulation of the declared roundings."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.expected import Expectation, Expected
from attncheck.reference.family import FAMILIES
from attncheck.reference.formats import FORMATS, format_name
from attncheck.reference.noise import Noise
from attncheck.reference.operators.operator import Operator, Tensors
from attncheck.reference.operators.rounder import Rounder

SAMPLES = 12
_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}  # elements, over the samples that are computed together
BYTES_FOR_AN_ELEMENT = 700  # of a case's size, in one sample with its backward pass
_NARROW, _NEIGHBOURS = 8, 16  # columns, under which an element is pooled with so many rows each way
_FLOOR = 1e-35  # under this, float32 and bf16 products underflow on their way


@dataclass(frozen=True)
class Problem:
    """A case with its inputs, and the gradients that the loss gives its results."""

    operator: Operator
    case: Any
    inputs: Tensors
    upstream: Tensors

    @classmethod
    def of(cls, operator: Operator, case: Any, device: torch.device) -> "Problem":
        noise, shapes, upstream = Noise(case.seed, device), operator.shapes(case), {}
        for name in operator.differentiated(case):
            target = FORMATS[format_name(operator.dtype_of(case, name))]
            upstream[name] = target.rounded(noise.normal(f"d{name}", shapes[name]))
            if (unused := operator.undefined(case, name, device)) is not None:
                upstream[name].masked_fill_(unused, 0)
        return cls(operator, case, operator.inputs(case, noise), upstream)

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device

    @property
    def gradients(self) -> dict[str, str]:
        """The gradients that it has, each with its input."""
        results = FAMILIES[self.case.schema.op].results if self.upstream else {}
        return {x: y.gradient_of for x, y in results.items() if y.gradient_of in self.inputs}

    def through(self, results: Collection[str]) -> "Problem":
        """Return the problem whose loss depends on those results alone."""
        upstream = {name: each for name, each in self.upstream.items() if name in results}
        return dataclasses.replace(self, upstream=upstream)


def needed_bytes(size: int, device: torch.device) -> int:
    return BYTES_FOR_AN_ELEMENT * size * _together(size, device)


def _together(size: int, device: torch.device, samples: int = SAMPLES) -> int:
    fitting = (n for n in range(samples, 1, -1) if n * size <= _AT_ONCE[device.type])
    return next((n for n in fitting if samples % n == 0), 1)


def expect(problem: Problem, arithmetic: Arithmetic) -> Expectation:
    operator, case, device = problem.operator, problem.case, problem.device
    values = _results(problem, partial(operator.compute, case, rounded=Rounder()), 1)
    assert values is not None
    variants = operator.variants(case)
    share = SAMPLES // len(variants)
    variances = [
        _variances(problem, each, arithmetic, values, range(n * share, (n + 1) * share))
        for n, each in enumerate(variants)
    ]
    tensors = {
        name: Expected(x[0], _sigma(problem, arithmetic, name, x[0], [y[name] for y in variances]))
        for name, x in values.items()
    }
    no_rows = torch.zeros((), dtype=torch.bool, device=device)

    def confirmed() -> Expectation:
        plain = _results(problem, partial(operator.authority, case), 1) or values
        exact = {name: Expected(plain[name][0], each.sigma) for name, each in tensors.items()}
        return Expectation(exact, no_rows)

    return Expectation(tensors, no_rows, confirmed)


def _variances(
    problem: Problem, variant: Any, arithmetic: Arithmetic, values: Tensors, samples: range
) -> Tensors:
    found = {name: torch.zeros_like(each[0]) for name, each in values.items()}
    count = _together(problem.case.size, problem.device, len(samples))
    for first in samples[::count]:
        rounder = Rounder(arithmetic, variant.dtype, range(first, first + count))
        compute = partial(problem.operator.compute, variant, rounded=rounder)
        for name, each in (_results(problem, compute, count) or {}).items():
            found[name] += each.sub_(values[name]).square_().sum(0) / len(samples)
    return found


@torch.enable_grad()
def _results(
    problem: Problem, compute: Callable[[Tensors], Tensors | None], samples: int
) -> Tensors | None:
    given = {x: y.double().expand(samples, *y.shape) for x, y in problem.inputs.items()}
    leaves = {x: given[y].requires_grad_() for x, y in problem.gradients.items()}
    if (found := compute(given)) is None:
        return None
    if leaves:
        loss = sum((found[name] * each).sum() for name, each in problem.upstream.items())
        assert isinstance(loss, Tensor)
        gradients = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        found |= dict(zip(leaves, gradients, strict=True))
    return {name: each.detach().contiguous().clone() for name, each in found.items()}


def _sigma(
    problem: Problem, arithmetic: Arithmetic, name: str, value: Tensor, variances: list[Tensor]
) -> Tensor:
    """Return the largest error of a rounding with those variances, and of storing the result."""
    operator, case, of = problem.operator, problem.case, problem.gradients.get(name)
    stored = FORMATS[format_name(problem.inputs[of].dtype if of else operator.dtype_of(case, name))]
    unit = stored.unit * (1 + (arithmetic.rounding == "truncate"))
    tiny = stored.smallest_normal * (2 if arithmetic.flush_subnormals else unit)
    undefined = operator.undefined(case, name, value.device)
    by_variant = torch.stack(variances)
    by_variant = by_variant if undefined is None else by_variant.masked_fill(undefined, 0)
    variance = by_variant.mean(0).maximum(_pooled(by_variant).amax(0))
    variance += operator.least_error**2 * value.square().mean((-2, -1), keepdim=True)
    sigma = (3 * variance + (unit * value).square() + max(tiny, _FLOOR) ** 2).sqrt()
    is_free = ~(value.abs() + 5 * sigma < stored.largest)  # it may overflow, or the samples have
    return sigma.masked_fill(is_free if undefined is None else is_free | undefined, torch.inf)


def _pooled(variance: Tensor) -> Tensor:
    """Return each element's estimate from its neighbours, since few samples may all be small."""
    rows, columns = variance.mean(-1, keepdim=True), variance.mean(-2, keepdim=True)
    if variance.shape[-1] < _NARROW:
        flat, width = rows.reshape(-1, 1, rows.shape[-2]), 2 * _NEIGHBOURS + 1
        near = avg_pool1d(flat, width, 1, _NEIGHBOURS, count_include_pad=False)
        rows = rows.maximum(near.view_as(rows))
    standing_out = (columns / columns.mean(-1, keepdim=True).clamp_min(1e-300)).clamp_min(1)
    return rows * standing_out
