"""RoPE's inputs and mathematics."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.operators.drawing import Drawing, around
from attncheck.reference.operators.operator import Operator, Tensors
from attncheck.reference.operators.rope.case import VALUES, RopeCase
from attncheck.reference.operators.rounder import Rounder
from attncheck.reference.picker import Picker


class Rope(Operator):
    strided = ("q", "k")
    shortcuts: ClassVar = {"rotation": "input"}

    def draw(self, pick: Picker) -> RopeCase:
        drawing = Drawing(pick, RopeCase(seq=1, head_dim=2))
        drawing.size("head_dim", (64, 128, 32, 80, 96, 256, 8, 20, 192))
        if pick.wants("partial", 35):
            dim = drawing.case.head_dim
            some = (max(2, each - each % 2) for each in (dim // 2, dim // 4, dim - 2, 2))
            drawing.field("rotary_dim", some)
        drawing.heads("heads_kv", "heads_q", drawing.groups("heads_q"))
        drawing.size("batch", (1, 2, 3, 8))
        drawing.size("seq", (1, 2, 7, *around(16, 64, 128, 512, 2048), 65537))
        drawing.feature("interleaved", 50)
        drawing.feature("batched_tables", 40)
        drawing.feature("table_dtype", 50, ["input"])
        drawing.field("values", ("normal", *VALUES))
        drawing.field("grad", (True, True, False))
        return drawing.finished()

    def inputs(self, case: RopeCase, noise: Noise) -> Tensors:
        found = {}
        for name, shape in zip("qk", self.shapes(case).values(), strict=True):
            x = noise.normal(name, shape) * (2.0**-12 if case.values == "tiny" else 1)
            if case.values == "outliers":
                x = x * (1 + 99 * noise.chance(f"{name} outliers", shape[-1:], 0.1))
            found[name] = FORMATS[case.dtype].rounded(x)
        # The tangent of half an angle gives the same bits on every device, which cos would not.
        shape = (case.batch if case.batched_tables else 1, case.seq, case.turned // 2)
        t = noise.normal("angles", shape)
        table = FORMATS[case.dtype if case.table_dtype == "input" else "fp32"]
        cos, sin = (table.rounded(each / (1 + t * t)) for each in (1 - t * t, 2 * t))
        return found | {"cos": cos, "sin": sin}

    def shapes(self, case: RopeCase) -> dict[str, tuple[int, ...]]:
        heads = {"out": case.heads_q, "out_k": case.heads_kv}
        return {name: (case.batch, n, case.seq, case.head_dim) for name, n in heads.items()}

    def compute(self, case: RopeCase, x: Tensors, rounded: Rounder) -> Tensors:
        def stepped(value: Tensor) -> Tensor:
            return rounded.to(rounded.arithmetic.rotation, value)

        cos, sin = (stepped(x[name]).unsqueeze(-3) for name in ("cos", "sin"))

        def turned(heads: Tensor) -> Tensor:
            front, rest = heads[..., : case.turned], heads[..., case.turned :]
            shape, axis = ((-1, 2), -1) if case.interleaved else ((2, -1), -2)
            a, b = front.unflatten(-1, shape).unbind(axis)
            first = stepped(stepped(a) * cos) - stepped(stepped(b) * sin)
            second = stepped(stepped(b) * cos) + stepped(stepped(a) * sin)
            return torch.cat([torch.stack([first, second], axis).flatten(-2), rest], -1)

        return {"out": turned(x["q"]), "out_k": turned(x["k"])}

    def arguments(self, case: RopeCase, x: Tensors) -> dict[str, Any]:
        return {**x, "interleaved": case.interleaved, "rotary_dim": case.turned}
