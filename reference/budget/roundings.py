"""What a declared arithmetic costs on one case: the error of each kind of rounding.

Throughout the budget, a rounding counts with its largest possible error as one sigma. Its RMS
error is 0.29 to 0.58 of that, which is the margin that the verdict's limits rest on.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.case import Case
from attncheck.reference.formats import FORMATS, FP8_FORMATS
from attncheck.reference.quantisation.record import INTEGERS, records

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
        """Return what underflow can take from each value, with its sign. `scale` widens it."""
        lost = values.clamp(-self.tiny * scale, self.tiny * scale)
        return lost * (values.abs() < self.normal * scale)


class Roundings:
    """An arithmetic, resolved for the formats of one case."""

    def __init__(self, arithmetic: Arithmetic, case: Case) -> None:
        self.arithmetic, self.case = arithmetic, case
        formats = {x: case.format_of(x) for x in "qv"}
        for given in (case.records, records(str(arithmetic.quantises))):
            formats |= {name: record.format for name, record in given.items()}
        fp8_products = formats["q"] in (*FP8_FORMATS, "e2m1")
        self.result = self.to("input")
        self.scores = self.to(arithmetic.scores)
        self.partials = self.to(arithmetic.partials)
        # Weights are multiplied by V in its format, if Q has shown that the kernel has such units.
        fp8_weights = formats["q" if case.fp8 != "none" else "v"]
        has_units = fp8_products or formats["q"] in INTEGERS
        is_fp8 = has_units and fp8_weights in FP8_FORMATS and arithmetic.weights == "input"
        self.weights = self.to(fp8_weights if is_fp8 else arithmetic.weights)
        fp8_products = fp8_products or is_fp8
        matmul = arithmetic.matmul if case.dtype == "fp32" else "ieee"
        self.dequantised = arithmetic.dequantised and (case.fp8 != "none" or bool(case.records))
        self.prescaled = arithmetic.prescaled or self.dequantised or self.scores.is_narrow
        self.operand_unit, self.period = _MATMULS[matmul]
        self.sum_unit = 2.0 ** -(arithmetic.fp8_accumulator_bits + 1) if fp8_products else FP32
        by_matrix_unit = case.dtype != "fp32" or matmul != "ieee" or fp8_products
        self.tiled_sums = not (arithmetic.drifting_sums or by_matrix_unit)
        self.weight_unit = max(self.weights.unit, self.scores.unit, 2**0.5 * self.operand_unit)
        # dS may be rounded before or after the softmax's scale and dropout's are applied.
        self.later_scale = max(1, abs(case.softmax_scale)) / case.keep_p

    def to(self, name: str) -> Rounding:
        """Return the conversion to a named format, or to "input"."""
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

    def with_like_weights(self, log_weights: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms whose weights round, and for each the sum of those that round alike.

        Such weights lie within a fraction of a rounding, as under a saturated cap or with equal
        keys. A row's largest are exactly 1 when they are rounded.
        """
        terms = terms * (log_weights < log_weights.amax(3, keepdim=True) - TIE)
        count = min(self.case.max_k, max(4096, 8 * terms.shape[3]))  # so that few share by chance
        bins = (log_weights.clamp_min(-_FAINTEST) * (-4 / self.weight_unit)).long() % count
        sums = terms.new_zeros((*terms.shape[:3], count)).scatter_add_(3, bins, terms)
        return terms, sums.gather(3, bins)


def chain_error(scale: float, slopes: list[Tensor], sigmas: list[Tensor]) -> Tensor:
    """Return the sigma of the product of the scale and the score functions' slopes."""
    parts = [math.prod([*slopes[:n], *slopes[n + 1 :]], start=x) for n, x in enumerate(sigmas)]
    return scale * sum(parts[1:], parts[0])
