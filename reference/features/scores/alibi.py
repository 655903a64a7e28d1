"""ALiBi, which takes a head's slope times the key's distance from each score."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block
from attncheck.reference.case import Case
from attncheck.reference.features.feature import ScoreTerm, Script
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem


class Alibi(ScoreTerm):
    field, tensor, percent, toggled = "alibi", "alibi_slopes", 15, (True, False)
    fused = miniature = True

    def build(self, case: Case, noise: Noise) -> Tensor:
        """Return slopes from 1/2 to 1/256 as in the ALiBi paper, linear between powers of 2."""
        heads = case.heads_q
        steps = (divmod(8 * (head + 1), heads) for head in range(heads))
        slopes = [(1 - part / heads / 2) / (1 << whole) for whole, part in steps]
        return torch.tensor(slopes, dtype=torch.float32).to(noise.device, non_blocking=True)

    def with_equal_scores(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def term(self, problem: Problem, block: Block, offsets: Tensor) -> Tensor:
        return -problem["alibi_slopes"].double()[:, None, None] * offsets.abs()

    def script(self, case: Case, pieces: Script) -> Iterator[str]:
        yield 'scores = scores - given["alibi_slopes"].double()[:, None, None] * (i - j).abs()'
