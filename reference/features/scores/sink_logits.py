"""A logit for each head that joins the softmax's denominator, and has no value."""

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.features.feature import Feature
from attncheck.reference.noise import Noise


class SinkLogits(Feature):
    field = tensor = "sink_logits"
    percent, toggled, fused, miniature = 25, (True, False), True, True

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return logits that are large enough to take real weight from the keys."""
        return (2 + 2 * noise.normal("sink logits", (case.heads_q,))).float()

    def with_equal_scores(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)
