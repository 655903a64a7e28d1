"""Each row's largest logit, as a further result. A sink logit is not among them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from attncheck.reference.budget.roundings import FP32
from attncheck.reference.features.feature import Keywords, Limits
from attncheck.reference.features.serving import Serving
from attncheck.reference.problem import Problem

if TYPE_CHECKING:
    from attncheck.reference.attention.values import Rows

_REACH = 5.0  # sigmas by which a score may rise to be the largest


class MaxLogit(Serving):
    field, name, percent, toggled, screened = "max_logit", "max-logit", 8, (True, False), False

    def keywords(self) -> Keywords:
        return {"return_max_logit": []}

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}

    def claimed(self, named: frozenset[str]) -> Limits:
        return {} if "return_max_logit" in named else {"max_logit": False}

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {"return_max_logit": problem.case.max_logit}

    def row_results(self, block: "Rows", score_sigmas: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """A row that sees no key may give anything."""
        shifted = block.shifted.amax(3, keepdim=True)
        may_lead = block.shifted + _REACH * score_sigmas >= shifted
        largest = shifted + block.top
        sigma = (score_sigmas * may_lead).amax(3, keepdim=True) + 2 * FP32 * largest.abs()
        return {"max_logit": (largest, sigma.square())}
