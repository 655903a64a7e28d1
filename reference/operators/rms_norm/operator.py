"""RMS norm's inputs and mathematics."""

from typing import Any

from torch import Tensor

from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.operators.drawing import Drawing, around
from attncheck.reference.operators.operator import Operator, Tensors
from attncheck.reference.operators.rms_norm.case import VALUES, RmsNormCase
from attncheck.reference.operators.rounder import Rounder
from attncheck.reference.picker import Picker

# With `tiny`, eps outweighs the squares. With `large`, they overflow fp16.
_SCALES = {"tiny": 2.0**-11, "large": 2.0**9}


class RmsNorm(Operator):
    strided = ("x",)

    def draw(self, pick: Picker) -> RmsNormCase:
        drawing = Drawing(pick, RmsNormCase(seq=1, dim=1))
        drawing.size("dim", (64, 1, 8, 100, 576, *around(128, 1024, 4096), 5120, 7168, 16384))
        drawing.size("batch", (1, 2, 3))
        drawing.size("seq", (1, 2, 7, *around(16, 64, 256, 1024, 8192), 65537))
        drawing.field("eps", (1e-6, 1e-5, 1e-6, 1e-12, 0.01))
        drawing.feature("offset", 35, [1.0])
        drawing.feature("weight_dtype", 35, ["fp32"])
        drawing.field("values", ("normal", *VALUES))
        drawing.field("grad", (True, True, False))
        return drawing.finished()

    def inputs(self, case: RmsNormCase, noise: Noise) -> Tensors:
        shape = self.shapes(case)["out"]
        x = noise.normal("x", shape) * _SCALES.get(case.values, 1) + 8 * (case.values == "offset")
        if case.values == "outliers":
            x = x * (1 + 99 * noise.chance("outliers", shape[-1:], 0.02))
        if case.values == "zero_rows":  # under a small eps, their gradient overflows fp16
            x = x * noise.chance("rows", (*shape[:2], 1), 0.7)
        weight = noise.normal("weight", (1, case.dim)) * 0.5 + (1 - case.offset)
        of_weight = case.dtype if case.weight_dtype == "input" else "fp32"
        return {"x": FORMATS[case.dtype].rounded(x), "weight": FORMATS[of_weight].rounded(weight)}

    def shapes(self, case: RmsNormCase) -> dict[str, tuple[int, ...]]:
        return {"out": (case.batch, case.seq, case.dim)}

    def compute(self, case: RmsNormCase, x: Tensors, rounded: Rounder) -> Tensors:
        """Llama's code rounds the normalised row before it is weighted, so that is allowed."""
        rows, weights = x["x"], rounded.arithmetic.weights
        mean = rounded.to("fp32", rounded.to("fp32", rows).square().mean(-1, keepdim=True))
        scales = rounded.to("fp32", (mean + case.eps).rsqrt().expand_as(rows))
        normalised = rounded.to(weights, rounded.to("fp32", rows) * scales)
        weight = (x["weight"] + case.offset).unsqueeze(-3).expand_as(rows)
        return {"out": normalised * rounded.to(weights, weight)}

    def arguments(self, case: RmsNormCase, x: Tensors) -> dict[str, Any]:
        return super().arguments(case, x) | {"eps": case.eps, "offset": case.offset}

    def stored(self, case: RmsNormCase, name: str, tensor: Tensor) -> Tensor:
        return tensor[0] if name == "weight" else tensor

    def gathered(self, case: RmsNormCase, name: str, tensor: Tensor) -> Tensor:
        return tensor[None] if name == "weight" else tensor
