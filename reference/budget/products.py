"""The budget's terms for matrix products: over the head dim, and over keys or queries."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from attncheck.reference.attention.blocks import SMALLEST_TILE
from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.budget.roundings import FP32, TRUNCATED_STEP, Rounding, Roundings

Contraction = Callable[[Tensor, Tensor], Tensor]


def dot_variance(roundings: Roundings, rowed: Tensor, keyed: Tensor, dots: Tensor) -> Tensor:
    """Return the variance of `dots = rowed @ keyed^T`, a product over the head dim."""
    bound = dot_additions(roundings, rowed.shape[-1]) * over_keys(rowed.abs(), keyed.abs().mT)
    if roundings.arithmetic.flush_subnormals:
        bound += over_keys(flushed(roundings, rowed), keyed.abs().mT)
        bound += over_keys(rowed.abs(), flushed(roundings, keyed).mT)
    variance = bound.square()
    if roundings.operand_unit:
        variance += tf32_operands(roundings, rowed, keyed, dots)
    return variance


def dot_additions(roundings: Roundings, dim: int) -> float:
    """Return the error of adding `dim` products, relative to the sum of their magnitudes."""
    return roundings.sum_unit * (2 + TRUNCATED_STEP * dim / roundings.period)


def flushed(roundings: Roundings, operand: Tensor) -> Tensor:
    """Return the magnitudes of the operand's subnormal elements, which flushing loses."""
    return operand.abs() * (operand.abs() < roundings.result.normal)


def tf32_operands(roundings: Roundings, rowed: Tensor, keyed: Tensor, dots: Tensor) -> Tensor:
    """Return the variance that rounding both operands to TF32 gives their product."""
    squares = over_keys(rowed.square(), keyed.square().mT)
    return roundings.operand_unit**2 * (2 * squares + dots.square())


@dataclass(frozen=True)
class Terms:
    """Sums over the terms `w * x` of a product over keys or queries, which give its error."""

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


def terms_of(
    roundings: Roundings,
    contract: Contraction,
    w: Tensor,
    x: Tensor,
    errors: tuple[Tensor, Tensor],
    copies: Tensor,
    prescale: float,
) -> Terms:
    """Return the sums for `contract(w, x)`. `errors` are w's variance and drift before it rounds.

    `copies` counts the exact duplicates of each term, whose errors add linearly. x may have been
    multiplied by `prescale` and rounded, unless that is 0.
    """
    (noise, drift), x_squared, magnitudes = errors, x.square(), w.abs()
    lost: Tensor | float = 0.0
    if roundings.arithmetic.flush_subnormals:
        lost = contract(magnitudes, flushed(roundings, x))
    if prescale:
        noise = noise + prescaled_summands(roundings, w)
        lost = lost + contract(magnitudes, prescaled_summand_underflow(roundings, x, prescale))
    squares, mass = contract(copies * w.square(), x_squared), contract(magnitudes, x.abs())
    return Terms(squares, mass, contract(copies * noise, x_squared), contract(drift, x), lost)


def prescaled_summands(roundings: Roundings, w: Tensor) -> Tensor:
    """Return the variance from rounding x after it is scaled, as if that error were w's."""
    return (roundings.result.unit * w).square()


def prescaled_summand_underflow(roundings: Roundings, x: Tensor, prescale: float) -> Tensor:
    """Return what x loses if it underflows when it is scaled."""
    return roundings.result.underflow(x, 1 / abs(prescale)).abs()


def running_sum(roundings: Roundings, count: Tensor, accumulator: str) -> Tensor:
    """Return the error of adding `count` terms, relative to the size of the running sum."""
    tiled = roundings.tiled_sums
    error = tiled_additions(count) if tiled else truncated_additions(roundings, count)
    if (narrow := roundings.to(accumulator)).is_narrow:
        error = error + narrow_accumulator(narrow, count)
    return error


def truncated_additions(roundings: Roundings, count: Tensor) -> Tensor:
    """Return a matrix unit's relative error. It truncates, so that grows with the count."""
    return roundings.sum_unit * (2 + count / roundings.period)


def tiled_additions(count: Tensor) -> Tensor:
    """Return the relative error of an fp32 sum that rounds to nearest and adds whole tiles."""
    return FP32 * (2 + _tiled_steps(count))


def _tiled_steps(count: Tensor) -> Tensor:
    """Return the additions that a term passes through: those of its tile, and one for each tile."""
    return (2 * count.sqrt()).minimum(count / SMALLEST_TILE)


def narrow_accumulator(narrow: Rounding, count: Tensor) -> Tensor:
    """Return the relative error of an accumulator that is rounded at most once for each tile."""
    return narrow.unit * (1 + count / SMALLEST_TILE).sqrt()


def sum_factors(roundings: Roundings, count: Tensor, accumulator: str) -> SumFactors:
    """Return the factors of a product over `count` keys or queries, as it is finally stored."""
    # Terms of mixed sign keep the running sum near a random walk, far under their mass.
    running = running_sum(roundings, count, accumulator).square()
    if roundings.partials.is_narrow:
        running += narrow_partials(roundings)
    floor: Tensor | float = result_underflow(roundings)
    if (narrow := roundings.to(accumulator)).is_narrow:
        floor = floor + accumulator_underflow(narrow, count)
    squares, value = running + rounded_weights(roundings), running + rounded_result(roundings)
    mass = cancelling_tiles(count) if roundings.tiled_sums else cancelling_additions(count)
    return SumFactors(squares, value, mass, floor)


def narrow_partials(roundings: Roundings) -> float:
    """Return the relative variance of storing the result of a split in 16 bits."""
    return roundings.partials.unit**2


def result_underflow(roundings: Roundings) -> float:
    """Return the variance of storing a result that may be subnormal, or its parts in fp16."""
    return max(roundings.result.tiny, roundings.partials.tiny) ** 2


def accumulator_underflow(narrow: Rounding, count: Tensor) -> Tensor:
    """Return the variance of an accumulator that may be subnormal after each tile."""
    return narrow.tiny**2 * (count / SMALLEST_TILE)


def rounded_weights(roundings: Roundings) -> float:
    """Return the relative variance of rounding one w before it is multiplied."""
    return roundings.weight_unit**2


def rounded_result(roundings: Roundings) -> float:
    """Return the result's relative variance. Equal or truncated weights all round one way too."""
    return max(roundings.result.unit, roundings.weight_unit) ** 2


def cancelling_additions(count: Tensor) -> Tensor:
    """Return the error that fp32 sums keep where terms cancel, relative to the terms' mass."""
    return 2 * FP32 + FP32 / 4 * count.sqrt()


def cancelling_tiles(count: Tensor) -> Tensor:
    """Return the error that sums of whole tiles keep where terms cancel, relative to their mass."""
    return cancelling_additions(_tiled_steps(count))


def one_signed_terms(roundings: Roundings, value: Tensor, mass: Tensor, count: Tensor) -> Tensor:
    """Return the variance from truncating each term toward 0, which adds up as signs agree."""
    one_signed = (value * value / mass).nan_to_num_(0, 0, 0)
    return one_signed.mul_(count * (TRUNCATED_STEP * FP32 / roundings.period)).square_()


def sum_variance(
    roundings: Roundings, terms: Terms, value: Tensor, count: Tensor, accumulator: str
) -> Tensor:
    """Return the variance of a product over `count` keys or queries."""
    factors = sum_factors(roundings, count, accumulator)
    variance = terms.noise.addcmul(terms.squares, factors.squares)
    variance.addcmul_(value.square(), factors.value)
    one_way = (factors.mass * terms.mass).add_(terms.lost)
    variance.addcmul_(one_way, one_way).addcmul_(terms.drift, terms.drift)
    if roundings.case.dtype != "fp32":
        variance += one_signed_terms(roundings, value, terms.mass, count)
    return variance.add_(factors.floor)
