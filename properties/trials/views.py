"""Forms of a call that no case describes: other views of the small operands, fewer gradients."""

import dataclasses
import math
from functools import partial

import torch
from torch import Tensor

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import ALIGNMENT
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.verdict.result import Result
from attncheck.reference.features import spanning
from attncheck.reference.noise import Noise
from attncheck.reference.problem import INPUTS
from attncheck.reference.tensors import GRADIENT_NAMES, GRADIENTS


def _corner_of_a_larger_one(tensor: Tensor, filler: float) -> Tensor:
    shape = (*(n + 1 for n in tensor.shape[:-1]), tensor.shape[-1] + 2 * ALIGNMENT)
    larger = tensor.new_full(shape, filler)
    return larger[tuple(map(slice, tensor.shape))].copy_(tensor)


def _sliced(names: tuple[str, ...], checked: CheckedCase) -> Result | None:
    require(checked.kernel.choices.allows("layout_q", "sliced"))  # its strides are free
    call = checked.call()
    require(given := {name: x for name in names if (x := call.tensors().get(name)) is not None})
    for name, tensor in given.items():
        call.arguments[name] = _corner_of_a_larger_one(tensor, 0 if name == "block_table" else 2)
    return checked.unchanged(call.run(), f"with {' and '.join(given)} sliced from a larger tensor")


def _wider_table(checked: CheckedCase) -> Result | None:
    """Add spare columns, since a server sizes its table for the longest sequence it may meet."""
    case = checked.case
    require(case.paging == "block_table" and not checked.is_random)
    require(not spanning(case, "k"))  # their width would no longer be the table's
    call = checked.call()
    table = call.arguments["block_table"]
    call.arguments["block_table"] = torch.cat([table, table[:, -1:].expand(-1, 3)], 1)
    return checked.unchanged(call.run(), "with three spare columns in the block table")


def _one_gradient(checked: CheckedCase) -> Result | None:
    require(names := [name for name in "qkv" if GRADIENT_NAMES[name] in checked.got])
    require(not checked.is_random and not checked.case.fp8_backward)
    name = names[Noise(checked.case.seed, checked.device).pick("gradient", len(names))]
    kernel = dataclasses.replace(checked.kernel, gradients=(name,))
    got = Call(kernel, checked.problem, checked.observer).run()
    require(GRADIENT_NAMES[name] in got)
    return checked.unchanged(got, f"when only {name} required a gradient")


def _inference(checked: CheckedCase) -> Result | None:
    """Ask for no gradient. Libraries choose other kernels when nothing is kept for backward."""
    require(checked.got.keys() & GRADIENTS and not checked.is_random)
    case = checked.varied({"grad": False, "layout_do": "contiguous"})
    got = checked.call(dataclasses.replace(checked.problem, case=case, dout=None)).run()
    return checked.unchanged(got, "when no input required a gradient")


BY_ROW = tuple(name for name, spec in INPUTS.items() if "row" in spec.axes and not spec.side)
TRIALS = {
    "views:masks": Trial(partial(_sliced, BY_ROW), 1),
    "views:table": Trial(partial(_sliced, ("block_table",)), 0.4),
    "views:wide-table": Trial(_wider_table, 0.6),
    "one-gradient": Trial(_one_gradient, 0.4),
    "inference": Trial(_inference, math.inf),  # it costs one forward pass, and no reference
}
