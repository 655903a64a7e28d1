"""A backward pass for FP8 operands. It is explicit, since autograd would give FP8 gradients."""

from typing import Any

import torch
from torch import Tensor

from attncheck.reference.case import Case
from attncheck.reference.features.feature import Keywords
from attncheck.reference.features.serving import Serving
from attncheck.reference.formats import FORMATS
from attncheck.reference.picker import Picker
from attncheck.reference.problem import Problem

#: dO lies on the FP8 format's grid times this, whether or not the kernel takes it in FP8.
DOUT_DESCALE = 2.0**-6


class Fp8Backward(Serving):
    field, percent, screened = "fp8_backward", 40, False

    def keywords(self) -> Keywords:
        return {"dout": [("q_descale", "k_descale", "v_descale")], "dout_descale": [("dout",)]}

    def suits(self, pick: Picker, case: Case) -> bool:
        return case.fp8 != "none" and pick.choices.allows("grad", True)

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        is_on = self.is_on(problem.case) and problem.dout is not None
        descale = torch.full((1,), DOUT_DESCALE, device=problem.q.device) if is_on else None
        return {"dout_descale": descale}


def in_fp8(case: Case, dout: Tensor) -> Tensor:
    return FORMATS[case.fp8].rounded(dout.double() / DOUT_DESCALE)
