"""What a declared arithmetic costs on one case: the error of a rounding, a product and a sum.

Throughout the budget, a rounding counts with its largest possible error as one sigma. Its RMS
error is 0.29 to 0.58 of that, which is the margin that the verdict's limits rest on.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.attention.blocks import SMALLEST_TILE
from attncheck.reference.attention.values import over_keys
from attncheck.reference.case import Case
from attncheck.reference.formats import FORMATS, FP8_FORMATS

FP32 = FORMATS["fp32"].unit
# A score's error is taken to reach this many sigmas when asking how large a weight could become.
SCORE_REACH = 2.0
TIE = 1e-6  # scores as near as this may be equal in fp32
_FAINTEST = 100.0  # a weight under e to the minus this is 0 in every format
# One sigma of what a step of a matrix unit loses, in roundings, by truncating the sum and the
# terms. On an H100, a long sum of 16-bit terms of one sign loses 1.6 a step on average.
TRUNCATED_STEP = 3
# A cubic polynomial for exp. Torch's CPU flash kernel has one, which we measured at 1.1e-4.
FAST_EXP = 2.0**-13
FAST_TANH = 2.0**-11  # the relative error that NVIDIA's PTX manual gives for tanh.approx.f32

# For each way to multiply fp32 matrices: the relative error of an operand, and how many terms are
# added between two truncations of the accumulator. TF32 keeps 10 fraction bits and may truncate;
# its split form makes three products for every 8 terms and drops the smallest cross term.
_MATMULS = {"ieee": (0.0, 16.0), "tf32": (2.0**-10, 8.0), "tf32x3": (2.0**-21, 8 / 3)}

Contraction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Rounding:
    """One conversion to a format."""

    unit: float  # the largest relative error
    normal: float  # below this magnitude the error is absolute ...
    tiny: float  # ... and at most this
    largest: float

    @property
    def is_narrow(self) -> bool:
        return self.unit > 2 * FP32

    def underflow(self, values: Tensor, scale: float = 1.0) -> Tensor:
        """What underflow can take from each value, signed like it. `scale` widens the range."""
        lost = values.clamp(-self.tiny * scale, self.tiny * scale)
        return lost * (values.abs() < self.normal * scale)


@dataclass(frozen=True)
class Terms:
    """Sums over the terms `w * x` of a matrix product, from which its error follows."""

    squares: Tensor  # of the terms
    mass: Tensor  # their magnitudes
    noise: Tensor  # the variance that independent errors in w bring
    drift: Tensor  # the signed sum of those errors in w that may all point one way
    lost: Tensor | float = 0.0  # the most that underflow in x takes from the terms


@dataclass(frozen=True)
class SumFactors:
    """What the `Terms` of a product, and its value, are multiplied by in its variance."""

    squares: Tensor
    value: Tensor  # for its square
    mass: Tensor  # before that is squared
    floor: Tensor | float  # is added


class Roundings:
    """An arithmetic, resolved for the formats of one case."""

    def __init__(self, arithmetic: Arithmetic, case: Case) -> None:
        self.arithmetic, self.case = arithmetic, case
        fp8_products = case.format_of("q") != case.dtype
        self.result = self.to("input")
        self.scores = self.to(arithmetic.scores)
        self.partials = self.to(arithmetic.partials)
        fp8_weights = fp8_products and arithmetic.weights == "input"
        self.weights = self.to(case.fp8 if fp8_weights else arithmetic.weights)
        matmul = arithmetic.matmul if case.dtype == "fp32" else "ieee"
        self.dequantised = arithmetic.dequantised and case.fp8 != "none"
        self.prescaled = arithmetic.prescaled or self.dequantised or self.scores.is_narrow
        self.operand_unit, self._period = _MATMULS[matmul]
        self._sum_unit = 2.0 ** -(arithmetic.fp8_accumulator_bits + 1) if fp8_products else FP32
        self.weight_unit = max(self.weights.unit, self.scores.unit, 2**0.5 * self.operand_unit)
        # dS may be rounded before or after the softmax's scale and dropout's are applied.
        self.later_scale = max(1, abs(case.softmax_scale)) / (1 - case.dropout_p)

    def to(self, name: str) -> Rounding:
        """The conversion to a named format, or to "input"."""
        target = FORMATS[self.case.dtype if name == "input" else name]
        truncates = self.arithmetic.rounding == "truncate" and target.name != "fp32"
        unit = target.unit * (2 if truncates else 1)
        normal = target.smallest_normal
        if target.name in FP8_FORMATS:
            normal /= self.arithmetic.fp8_weight_scale
        # Every GPU's exp flushes fp32 subnormals, and bf16 has the same range.
        flushes = self.arithmetic.flush_subnormals or target.min_exponent == -126
        if flushes:  # a value just above the range may be computed just below it, and lost whole
            return Rounding(unit, 2 * normal, 2 * normal, target.largest)
        return Rounding(unit, normal, normal * unit, target.largest)

    def flushed(self, operand: Tensor) -> Tensor:
        """The magnitudes of the operand's subnormal elements."""
        return operand.abs() * (operand.abs() < self.result.normal)

    def dot_steps(self, dim: int) -> float:
        """The error of adding `dim` products, relative to the sum of their magnitudes."""
        return self._sum_unit * (2 + TRUNCATED_STEP * dim / self._period)

    def dot_variance(self, rowed: Tensor, keyed: Tensor, dots: Tensor) -> Tensor:
        """The variance of `dots = rowed @ keyed^T`, a product over the head dim."""
        bound = self.dot_steps(rowed.shape[-1]) * over_keys(rowed.abs(), keyed.abs().mT)
        if self.arithmetic.flush_subnormals:
            bound += over_keys(self.flushed(rowed), keyed.abs().mT)
            bound += over_keys(rowed.abs(), self.flushed(keyed).mT)
        variance = bound.square()
        if self.operand_unit:
            squares = over_keys(rowed.square(), keyed.square().mT)
            variance += self.operand_unit**2 * (2 * squares + dots.square())
        return variance

    def terms(
        self,
        contract: Contraction,
        w: Tensor,
        x: Tensor,
        *,
        copies: Tensor,
        noise: Tensor,
        drift: Tensor,
        prescale: float = 0.0,
    ) -> Terms:
        """The sums for `contract(w, x)`. `noise` is the variance of w before its own rounding.

        `copies` counts the exact duplicates of each term, whose errors add linearly. x may
        have been multiplied by `prescale` and rounded, unless that is 0.
        """
        x_squared, magnitudes = x.square(), w.abs()
        lost: Tensor | float = 0.0
        if self.arithmetic.flush_subnormals:
            lost = contract(magnitudes, self.flushed(x))
        if prescale:
            noise = noise + (self.result.unit * w).square()
            lost = lost + contract(magnitudes, self.result.underflow(x, 1 / abs(prescale)).abs())
        return Terms(
            squares=contract(copies * w.square(), x_squared),
            mass=contract(magnitudes, x.abs()),
            noise=contract(copies * noise, x_squared),
            drift=contract(drift, x),
            lost=lost,
        )

    def running_sum(self, count: Tensor, accumulator: str) -> Tensor:
        """The error of adding `count` terms, relative to the size of the running sum.

        Matrix units truncate, so their error grows with the count. A narrower accumulator is
        rounded at most once for each tile.
        """
        error = self._sum_unit * (2 + count / self._period)
        if (narrow := self.to(accumulator)).is_narrow:
            error = error + narrow.unit * (1 + count / SMALLEST_TILE).sqrt()
        return error

    def sum_factors(self, count: Tensor, accumulator: str) -> SumFactors:
        """For a product over `count` keys or queries, as it is finally stored."""
        # Terms of mixed sign keep the running sum near a random walk, far under their mass.
        running = self.running_sum(count, accumulator).square()
        if self.partials.is_narrow:
            running += self.partials.unit**2
        floor: Tensor | float = self.result.tiny**2
        if (narrow := self.to(accumulator)).is_narrow:
            floor = floor + narrow.tiny**2 * (count / SMALLEST_TILE)
        return SumFactors(
            squares=running + self.weight_unit**2,
            # Equal or truncated weights all round one way, which scales the whole result.
            value=running + max(self.result.unit, self.weight_unit) ** 2,
            mass=2 * FP32 + FP32 / 4 * count.sqrt(),
            floor=floor,
        )

    def sum_variance(self, terms: Terms, value: Tensor, count: Tensor, accumulator: str) -> Tensor:
        factors = self.sum_factors(count, accumulator)
        variance = terms.noise.addcmul(terms.squares, factors.squares)
        variance.addcmul_(value.square(), factors.value)
        one_way = (factors.mass * terms.mass).add_(terms.lost)
        variance.addcmul_(one_way, one_way).addcmul_(terms.drift, terms.drift)
        if self.case.dtype != "fp32":
            # Each term is truncated toward 0 as well. That adds up as far as their signs agree.
            one_signed = (value * value / terms.mass).nan_to_num_(0, 0, 0)
            variance += one_signed.mul_(count * (TRUNCATED_STEP * FP32 / self._period)).square_()
        return variance.add_(factors.floor)

    def with_like_weights(self, log_weights: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """The terms whose weights round, and for each the sum of those whose weights round alike.

        Such weights lie within a fraction of a rounding, as under a saturated cap or with equal
        keys. A row's largest are exactly 1 when they are rounded.
        """
        terms = terms * (log_weights < log_weights.amax(3, keepdim=True) - TIE)
        count = min(self.case.max_k, max(4096, 8 * terms.shape[3]))  # so that few share by chance
        bins = (log_weights.clamp_min(-_FAINTEST) * (-4 / self.weight_unit)).long() % count
        sums = terms.new_zeros((*terms.shape[:3], count)).scatter_add_(3, bins, terms)
        return terms, sums.gather(3, bins)
