"""Inputs near the limits of their format. They are no failure, but often come before one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.properties.captured.values import FORMAT_OF
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.formats import FORMATS
from attncheck.watching.sample import Sample

NEAR = 0.25  # of the largest number
_FP16 = FORMATS["fp16"]
_SATURATED = 0.01  # the share of an FP8 operand that lies at its largest value
_ROWS_AT_ONCE = 256
_COARSE = 0.5  # a step between scores, which is a factor of 1.6 between weights

#: What is near its limit, as a sentence with a place for the figure; and that figure.
Nearness = tuple[str, float]


def of_inputs(sample: Sample, arithmetic: Arithmetic) -> Iterator[Nearness]:
    q, k, v = (sample.tensors[name] for name in "qkv")
    for name, each in zip("qkv", (q, k, v), strict=True):
        target = FORMATS[FORMAT_OF[each.dtype]]
        if each.element_size() == 1:
            share = float((each.float().abs() == target.largest).float().mean())
            if share >= _SATURATED:
                yield f"{{:.0%}} of {name} lies at the largest value of {target.name}", share
        elif target is _FP16 and (largest := _largest(each)) >= NEAR * target.largest:
            yield f"{name} reaches {{:,.0f}}, and fp16 overflows at 65,504", largest
    scale = sample.settings["scale"]
    scale = abs(q.shape[-1] ** -0.5 if scale is None else float(scale))
    if q.dtype == torch.float16:
        sentence = "q·k reaches {:,.0f}, and scores that are kept in fp16 overflow at 65,504"
        least, factor = NEAR * _FP16.largest, max(scale, 1)
    elif q.dtype == torch.bfloat16 and arithmetic.scores == "input" and scale:
        sentence = "scores reach {:,.0f}, where this backend rounds them to steps of 0.5 or more"
        least, factor = _COARSE / (2 * FORMATS["bf16"].unit), scale
    else:
        return
    if product := _largest_product(q, k, least / factor):
        yield sentence, product * factor


def of_gradients(sample: Sample) -> Iterator[Nearness]:
    dout = sample.tensors["dout"]
    if dout.dtype == torch.float16 and (used := int(dout.count_nonzero())):
        share = int(((dout != 0) & (dout.abs() < _FP16.smallest_normal)).sum()) / used
        if share > 0.9:
            yield "{:.0%} of dout is subnormal in fp16, as happens without loss scaling", share


def may_overflow(sample: Sample, largest_gradient: float) -> bool:
    """Return whether a sound backward pass may overflow fp16, as a loss scaler lets it."""
    dout, v = sample.tensors["dout"], sample.tensors["v"]
    largest = max(largest_gradient, _longest(dout) * _longest(v))
    return v.dtype == torch.float16 and largest >= NEAR * _FP16.largest


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0).max())


def _longest(rows: Tensor) -> float:
    return _largest(rows.float().norm(dim=-1))


def _largest_product(q: Tensor, k: Tensor, least: float) -> float:
    """Return the largest q·k in size, hidden keys included, if it reaches `least`. Else 0."""
    if k.dtype != q.dtype or _longest(q) * _longest(k) < least:
        return 0
    rows, keys = q.float().unflatten(1, (k.shape[1], -1)).flatten(2, 3), k.float().mT
    largest = max(_largest(each @ keys) for each in rows.split(_ROWS_AT_ONCE, 2))
    return largest if largest >= least else 0
