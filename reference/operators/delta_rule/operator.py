"""The gated delta rule as an operator: its two forms, and how its kernels store their tensors."""

import itertools
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.operators.delta_rule import drawing, inputs
from attncheck.reference.operators.delta_rule.case import CHUNKS, CONTRACT, DeltaCase
from attncheck.reference.operators.delta_rule.chunked import chunked
from attncheck.reference.operators.delta_rule.recurrence import recurrence
from attncheck.reference.operators.operator import Operator, Overwritten, Tensors
from attncheck.reference.operators.rounder import Rounder
from attncheck.reference.picker import Picker

_EPS = 1e-6  # under the root, where the kernel normalises
_SPARE_SLOTS = 3
_STATES = ("initial_state", "final_state", "dstate")


class DeltaRule(Operator):
    strided = ("q", "k", "v", "g", "beta", "initial_state")
    shortcuts: ClassVar = {"weights": "input", "matmul": "tf32"}
    # A pivoting solver gets each zero of a triangle as a float32 sum that cancels. Like every such
    # sum in the simulation, that is allowed 32 roundings.
    least_error = 32 * FORMATS["fp32"].unit
    optional = ("final_state",)
    updated = ("state_pool",)

    def draw(self, pick: Picker) -> DeltaCase:
        return drawing.draw_case(pick)

    def inputs(self, case: DeltaCase, noise: Noise) -> Tensors:
        return inputs.inputs(case, noise)

    def shapes(self, case: DeltaCase) -> dict[str, tuple[int, ...]]:
        rows = {"out": case.longest, "final_state": case.head_dim}
        return {name: (case.batch, case.heads_v, n, case.value_dim) for name, n in rows.items()}

    def compute(self, case: DeltaCase, x: Tensors, rounded: Rounder) -> Tensors:
        operands, state = _operands(case, x, rounded)
        out, state = chunked(operands, state, case.chunk_size, rounded)
        return {"out": out, "final_state": state}

    def variants(self, case: DeltaCase) -> list[DeltaCase]:
        """Under equal keys the errors peak at the ends of chunks, wherever those lie."""
        is_known = case.chunk or case.longest <= min(CHUNKS[:3])
        return [case] if is_known else [case.replace(chunk=each) for each in CHUNKS[:3]]

    def authority(self, case: DeltaCase, x: Tensors) -> Tensors:
        (q, k, v, g, beta), state = _operands(case, x, Rounder())
        out, state = recurrence(q, k, v, g, beta, state)
        return {"out": out, "final_state": state}

    def differentiated(self, case: DeltaCase) -> tuple[str, ...]:
        return ("out", "final_state")[: case.has_gradients + case.final_grad]

    def dtype_of(self, case: DeltaCase, result: str) -> torch.dtype:
        is_fp32 = result == "final_state" and case.pool != "input"
        return torch.float32 if is_fp32 else super().dtype_of(case, result)

    def undefined(self, case: DeltaCase, result: str, device: torch.device) -> Tensor | None:
        padded = torch.tensor(case.padded, device=device).view(-1, 1, 1, 1)
        return padded if result in _STATES else padded | inputs.past_the_end(case, device)

    def arguments(self, case: DeltaCase, x: Tensors) -> dict[str, Any]:
        found = dict.fromkeys(CONTRACT.keywords) | super().arguments(case, x)
        found |= {"scale": case.output_scale, "chunk_size": case.chunk_size}
        found |= {"normalise": case.normalise, "state_layout": case.state_layout}
        device, starts = x["q"].device, [0, *itertools.accumulate(case.lengths)]
        if case.varlen == "packed":
            found["cu_seqlens"] = torch.tensor(starts, dtype=torch.int32, device=device)
        if case.pool != "none":
            states, noise = (
                self.stored(case, "initial_state", x["initial_state"]),
                Noise(case.seed, device),
            )
            slots = noise.permutation("slots", case.batch + _SPARE_SLOTS)[: case.batch]
            pool = noise.normal("pool", (case.batch + _SPARE_SLOTS, *states.shape[1:]))
            pool = pool.to(states.dtype).index_copy_(0, slots, states)
            indices = slots.masked_fill(torch.tensor(case.padded, device=device), -1).int()
            found |= {"initial_state": None, "state_pool": pool, "state_indices": indices}
        return found

    def collected(self, case: DeltaCase, before: dict[str, Any], after: dict[str, Any]) -> Tensors:
        if case.pool == "none":
            return {}
        pool, indices = after["state_pool"], before["state_indices"].long()
        is_changed = (pool != before["state_pool"]).flatten(1).any(1)
        if stray := {*is_changed.nonzero().flatten().tolist()} - {*indices.tolist()}:
            message = f"slot {min(stray)} of state_pool was written, and no sequence has it"
            raise Overwritten("final_state", message)
        return {"final_state": pool[indices]}

    def stored(self, case: DeltaCase, name: str, tensor: Tensor) -> Tensor:
        if name in _STATES:
            return tensor.mT if case.state_layout == "vk" else tensor
        tensor = tensor.transpose(1, 2)
        if case.varlen == "packed":
            tensor = torch.cat([x[:n] for x, n in zip(tensor, case.lengths, strict=True)])[None]
        return tensor[..., 0] if _has_no_dim(case, name) else tensor

    def gathered(self, case: DeltaCase, name: str, tensor: Tensor) -> Tensor:
        if name in _STATES:
            return self.stored(case, name, tensor)
        tensor = tensor[..., None] if _has_no_dim(case, name) else tensor
        if case.varlen == "packed":
            tensor = pad_sequence([*tensor[0].split(case.lengths)], batch_first=True)
        return tensor.transpose(1, 2)


def _has_no_dim(case: DeltaCase, name: str) -> bool:
    return name == "beta" or (name == "g" and case.gate == "head")


def _operands(case: DeltaCase, x: Tensors, rounded: Rounder) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the scaled q and the other operands, for each value head, and the initial state."""
    q, k, v, g, beta = (x[name] for name in CONTRACT.operands)
    if case.normalise:
        q, k = (_normalised(each, rounded) for each in (q, k))
    q, k = (_for_each_value_head(each, case.group, rounded) for each in (q, k))
    state = x.get("initial_state", v.new_zeros(*v.shape[:-2], case.head_dim, case.value_dim))
    return (q * case.output_scale, k, v, g, beta), state


def _for_each_value_head(x: Tensor, group: int, rounded: Rounder) -> Tensor:
    """Each head of a group rounds its gradient on a grid of its own.

    On one grid, nearly opposite gradients would err oppositely in all but a few samples, and their
    sum would look exact. In a kernel it is now and then a whole step off.
    """
    places = torch.arange(x.shape[-3] * group, dtype=x.dtype, device=x.device) % group
    stretch = (2 ** ((places + 0.5) / group - 0.5))[:, None, None]
    return rounded.gradient(x.repeat_interleave(group, -3) * stretch) / stretch


def _normalised(x: Tensor, rounded: Rounder) -> Tensor:
    squares = rounded.gradient(x).square().sum(-1, keepdim=True)
    return rounded.operand(rounded.gradient(x) * rounded.to("fp32", (squares + _EPS).rsqrt()))
