"""The soft cap, which turns a score into cap * tanh(score / cap)."""

from collections.abc import Iterator

from torch import Tensor

from attncheck.reference.budget.roundings import FAST_TANH, FP32, SCORE_REACH, Roundings
from attncheck.reference.case import Case
from attncheck.reference.features.feature import ScoreFunction, Script


class Softcap(ScoreFunction):
    field, percent, toggled, roomy = "softcap", 20, (5.0, None, 30.0), 1.0
    favoured = when_on = (30.0, 50.0, 5.0, 1.0)
    shortcut, fused, miniature = "fast_tanh", True, 5.0

    def apply(self, case: Case, scores: Tensor) -> Tensor:
        return self.value(case) * (scores / self.value(case)).tanh()

    def slope(self, case: Case, before: Tensor, after: Tensor) -> Tensor:
        return 1 - (after / self.value(case)).square()

    def errors(
        self, roundings: Roundings, before: Tensor, after: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        cap = self.value(roundings.case)
        value = (after / cap).abs()
        argument = (variance + (roundings.scores.unit * before).square()).sqrt() / cap
        sigma = moved_tanh(value, argument) + inexact_tanh(roundings, value)
        return (cap * sigma).square(), cancelling_slope(value, sigma)

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield f"scores = {case.softcap!r} * torch.tanh(scores / {case.softcap!r})"


def moved_tanh(value: Tensor, argument: Tensor) -> Tensor:
    """Return the sigma that its argument's sigma gives a tanh.

    The slope is taken where that error could bring it, at most a factor e^2 for each unit.
    """
    slope = (1 - value.square()) * (2 * SCORE_REACH * argument).clamp_max(50).exp()
    return slope.clamp_max(1) * argument


def inexact_tanh(roundings: Roundings, value: Tensor) -> Tensor:
    """Return a tanh's own sigma. One made from exp has an absolute error of a few roundings."""
    relative = 2 * roundings.scores.unit + (FAST_TANH if roundings.arithmetic.fast_tanh else 0)
    return relative * value + 2 * FP32


def cancelling_slope(value: Tensor, sigma: Tensor) -> Tensor:
    """Return the sigma of the slope 1 - tanh^2, which cancels when the cap is saturated."""
    return 2 * sigma * (value + sigma)
