"""A kernel's roundings, for a simulation in float64.

Each sample rounds on a grid of its own, which is the format's, stretched by a factor up to 2. So
equal numbers err alike and small terms are absorbed, as they are in a kernel. Independent random
errors would show neither.
"""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.formats import FORMATS

_GRIDS = 61  # after so many roundings they are used again


class _Grid(NamedTuple):
    fraction_bits: int
    truncates: bool = False
    step: float = 0.0  # between subnormal numbers, where those matter


_FEW_STEPS = _Grid(21)  # four roundings to float32
_LONG_SUM = _Grid(18)  # 32 of them, which stands for a float32 sum or matrix product
_TF32 = _Grid(10, truncates=True)


class Rounder:
    """Each method rounds a value, and its gradient in the backward pass.

    Without an arithmetic it rounds nothing.
    """

    def __init__(
        self, arithmetic: Arithmetic | None = None, dtype: str = "fp32", samples: range = range(1)
    ) -> None:
        self.arithmetic = arithmetic or Arithmetic()
        self._is_exact, self._dtype, self._samples = arithmetic is None, dtype, samples
        self._turns = itertools.count()

    def to(self, name: str, x: Tensor) -> Tensor:
        """Round to a format, or to "input". To fp32, it allows for the sum that gave the value."""
        return self._both(self._grid(name), x)

    def fp32(self, x: Tensor) -> Tensor:
        """Round as a few steps in float32 do."""
        return self._both(_FEW_STEPS, x)

    def operand(self, x: Tensor) -> Tensor:
        """Round what is stored between two steps, or goes into a matrix product."""
        return self._both(self._operand_grid, x)

    def fp32_operand(self, x: Tensor) -> Tensor:
        """Round what a kernel keeps in float32 for a matrix product, which may then be TF32's."""
        return self._both(_LONG_SUM if self._operand_grid == _LONG_SUM else _TF32, x)

    def gradient(self, x: Tensor) -> Tensor:
        """Round only the gradient, as an operand. Two uses of a value then err independently."""
        if self._is_exact or not x.requires_grad:
            return x
        return _rounded(x, None, self._rounding(self._operand_grid, x))

    @property
    def _operand_grid(self) -> _Grid:
        grid = self._grid(self.arithmetic.weights)
        return _TF32 if grid == _LONG_SUM and self.arithmetic.matmul == "tf32" else grid

    def _grid(self, name: str) -> _Grid:
        target = FORMATS[self._dtype if name == "input" else name]
        if target.name == "fp32":
            return _LONG_SUM
        step = 2 * target.smallest_normal * target.unit * (target.min_exponent > -126)
        if self.arithmetic.flush_subnormals and step:
            step = 2 * target.smallest_normal
        return _Grid(target.fraction_bits, self.arithmetic.rounding == "truncate", step)

    def _both(self, grid: _Grid, x: Tensor) -> Tensor:
        if self._is_exact:
            return x
        return _rounded(x, self._rounding(grid, x), self._rounding(grid, x))

    def _rounding(self, grid: _Grid, x: Tensor) -> Callable[[Tensor], Tensor]:
        factors = _factors(self._samples, x.device)[next(self._turns) % _GRIDS]
        return functools.partial(_on_a_grid, grid, factors.view(-1, *[1] * (x.dim() - 1)))


@functools.lru_cache(64)
def _factors(samples: range, device: torch.device) -> Tensor:
    draws = [[random.Random(f"{turn} {x}").random() for x in samples] for turn in range(_GRIDS)]
    return 0.5 ** torch.tensor(draws, dtype=torch.float64, device=device)


def _on_a_grid(grid: _Grid, factors: Tensor, x: Tensor) -> Tensor:
    lowest, stretched = 2 ** (52 - grid.fraction_bits), x * factors
    bits = stretched.view(torch.int64)
    (bits if grid.truncates else bits.add_(lowest // 2)).bitwise_and_(-lowest)
    if grid.step:
        stretched.div_(grid.step).round_().mul_(grid.step)
    return stretched.div_(factors)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, of_value: Any, of_gradient: Any) -> Tensor:
        ctx.of_gradient = of_gradient
        return x.view_as(x) if of_value is None else of_value(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(gradient), None, None


_rounded: Callable[..., Tensor] = _Rounded.apply
