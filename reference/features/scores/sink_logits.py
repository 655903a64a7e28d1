"""A logit for each head that joins the softmax's denominator, and has no value."""

from typing import Any

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.features.feature import Feature, aligned
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem


class SinkLogits(Feature):
    field = tensor = "sink_logits"
    percent, toggled, fused, miniature = 25, (True, False), True, True

    def draw(self, pick: Picker, case: Case) -> Case:
        dtypes = pick.options("sink_dtype", ["fp32"])
        if not dtypes:
            raise pick.impossible("sink_dtype")
        dtype = pick.one_of(dtypes) if dtypes[1:] else dtypes[0]
        return aligned(pick, case.replace(sink_logits=True, sink_dtype=dtype))

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return logits that are large enough to take real weight from the keys."""
        logits = 2 + 2 * noise.normal("sink logits", (case.heads_q,))
        return FORMATS[case.format_of("sink_logits")].rounded(logits).float()

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        logits, dtype = problem.sink_logits, FORMATS[problem.case.format_of("sink_logits")].dtype
        return {"sink_logits": None if logits is None else logits.to(dtype)}

    def with_equal_scores(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)
