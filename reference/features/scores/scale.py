"""A softmax scale other than 1/sqrt(head dim)."""

from typing import Any

from attncheck.reference.features.feature import Feature
from attncheck.reference.problem import Problem


class Scale(Feature):
    field, percent, favoured = "scale", 30, (1.0, 0.3, 0.1, 0.0625, 0.02)
    toggled, roomy, fused = (0.3, None, 0.1), 0.3, True

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        return {"scale": problem.case.softmax_scale}
