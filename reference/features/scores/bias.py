"""An additive bias. Where it is -inf, it hides the key."""

import math
from collections.abc import Iterator

from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Limits, ScoreTerm, Script
from attncheck.reference.features.masks.mask import BROADCASTS
from attncheck.reference.fields import BIASES
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem


class Bias(ScoreTerm):
    field = tensor = "bias"
    percent, when_on, toggled, plainest = 28, BIASES[1:], ("none", "normal"), "normal"
    shortcut, fused, miniature = "rounded_bias", True, "normal"

    def claimed(self, named: frozenset[str]) -> Limits:
        return {"bias_dtype": "input"}

    def draw(self, pick: Picker, case: Case) -> Case:
        return case.replace(
            bias=pick.on("bias", (*BIASES, "normal", "normal")),
            bias_dims=pick.field("bias_dims", BROADCASTS),
            bias_dtype=pick.field("bias_dtype", ("input", "input", "input", "fp32", "fp32")),
        )

    def build(self, case: Case, noise: Noise) -> Tensor:
        shape, stored = case.shape_of(case.bias_dims), FORMATS[case.format_of("bias")]
        bias = stored.rounded(noise.normal("bias", shape) * (16 if case.bias == "large" else 1))
        fills = {"fill": -1e4, "lowest": -stored.largest, "neg_inf": -math.inf}
        if case.bias in fills:
            bias = bias.masked_fill(noise.chance("fill", shape, 0.3), fills[case.bias])
        return bias

    def score_axes(self, case: Case) -> dict[str, str]:
        return {"bias": case.bias_dims}

    def elements(self, case: Case) -> int:
        return math.prod(case.shape_of(case.bias_dims)) * (14 if case.has_gradients else 4)

    def with_equal_scores(self, tensor: Tensor) -> Tensor:
        return tensor.masked_fill(tensor != -math.inf, 0)

    def visible(self, problem: Problem, block: Block) -> Tensor:
        return block.of(problem["bias"]) != -math.inf

    def term(self, problem: Problem, block: Block, offsets: Tensor) -> Tensor:
        return block.of(problem["bias"]).double()

    def errors(self, roundings: Roundings, term: Tensor) -> Tensor | float:
        return rounded_bias(roundings, term) if roundings.arithmetic.rounded_bias else 0.0

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield f"scores = scores + bias{pieces.part}"


def rounded_bias(roundings: Roundings, bias: Tensor) -> Tensor:
    """Return the variance of rounding the bias to the input dtype, as it is or in base 2."""
    return (roundings.result.unit * bias).square() + roundings.result.tiny**2
