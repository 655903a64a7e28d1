"""Operands that arrive as codes, with a scale for each block of tokens and channels."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import READABLE_CODE, Keywords, Limits, Slip, Tensors
from attncheck.reference.features.serving import Serving
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem
from attncheck.reference.quantisation import codes
from attncheck.reference.quantisation.record import Quantised, read_quantised

#: What is drawn where nothing says otherwise.
USUAL = tuple(
    map(
        read_quantised,
        (
            *("kv:int8:1xall", "kv:e4m3fn:1xall", "kv:int8:1x32", "kv:int8:allx1", "kv:int4:1x16"),
            *("kv:int4:1xall:zero", "kv:int4:allxall:zero8", "kv:e4m3fn:16xall", "kv:mxfp8"),
            *("kv:mxfp4", "kv:nvfp4", "kv:mla656", "qk:mxfp8+v:e4m3fn:32x1:e8m0"),
            "q:int8:128xall+k:int8:64xall",
        ),
    )
)


class QuantisedOperands(Serving):
    field, percent, favoured = "quantised", 12, USUAL

    def keywords(self) -> Keywords:
        zeros: Keywords = {f"{x}_zero_points": [(f"{x}_scales",)] for x in "qkv"}
        return {f"{x}_scales": [] for x in "qkv"} | zeros | {"quantised": []}

    def expressible(self, named: frozenset[str]) -> Limits:
        return {}  # the declaration says which keywords it needs

    def claimed(self, named: frozenset[str]) -> Limits:
        return {} if "quantised" in named else {"quantised": "none"}

    def rooms(self, case: Case) -> Iterator[Changes]:
        """Yield the case as it is, and then with whole blocks, whole bytes and room for a tail."""
        dims = [{}, *({"head_dim": x, "value_dim": y} for x, y in _roomier_dims(case))]
        pages = [{}, *({"page_size": x} for x in (16, 32, 64, 128, 256) if case.paging != "none")]
        dtypes: list[Changes] = [{}, {"dtype": "bf16"}]
        return (x | y | z for x in dims for y in pages for z in dtypes)

    def arguments(self, problem: Problem, named: frozenset[str]) -> dict[str, Any]:
        told = {name: dataclasses.asdict(each) for name, each in problem.case.records.items()}
        return dict.fromkeys(self.keywords()) | {"quantised": told or None}

    def cuts(self, case: Case) -> str:
        sides = {x.replace("v", "k") for x, each in case.records.items() if each.tokens != 1}
        return "".join(axis for axis in "bqk" if axis not in sides)

    def elements(self, case: Case) -> int:
        return 4 * case.batch * case.heads_kv * case.max_k * (case.head_dim + case.value_dim)

    def slips(self, case: Case) -> Iterator[Slip]:
        for name, record in case.records.items():
            if name != "v" or not case.shared_kv:
                fit = f"a kernel that ignores the scales of {name}"
                yield Slip(fit, "", partial(_unscaled, name))
            if record.has_zero_points:
                yield Slip(
                    f"a kernel that ignores {name}_zero_points", "", partial(_unshifted, name)
                )
        if any(each.bits == 4 for each in case.records.values()):
            yield Slip("swapped nibbles", "The even channel is the low one.", _swapped)


def _roomier_dims(case: Case) -> Iterator[tuple[int, int]]:
    yield case.head_dim + -case.head_dim % 8, case.value_dim + -case.value_dim % 8
    yield from ((576, 512), (192, 128)) if case.shared_kv else ((128, 128), (576, 576))


def quantise(name: str, record: Quantised, values: Tensor, noise: Noise) -> Tensors:
    """Return the operand as its codes leave it, with its scales and any zero points.

    The scales are all distinct, so that a wrong one shows. Some blocks saturate.
    """
    tight, length = codes.tightest_scales(record, values), values.shape[2]
    blocks = noise.positions(length) // (record.tokens or length)
    shape = (*tight.shape[:2], -(-length // (record.tokens or length)), tight.shape[3])
    headroom = 0.9 + 1.1 * noise.uniform(f"{name} scales", shape)[:, :, blocks]
    for axis in (0, 1):  # a broadcast operand has the same codes all along
        headroom = headroom if values.stride(axis) else headroom.narrow(axis, 0, 1)
    scales, zeros = codes.in_scale_format(record, torch.where(tight > 0, tight, 1) * headroom), None
    if record.has_zero_points:
        lowest = codes.largest_in_blocks(record, -values)
        zeros = codes.nearest(record, lowest / scales.double()).float()
    found = {name: codes.as_stored(record, values, scales, zeros).float(), f"{name}_scales": scales}
    return found if zeros is None else found | {f"{name}_zero_points": zeros}


def readable(problem: Problem) -> Tensors:
    """Return the scales and zero points under which V holds the read-back's codes exactly."""
    found = {}
    for name in problem.case.records.keys() & ({"k", "v"} if problem.case.shared_kv else {"v"}):
        scales, zeros = problem.blocks_of(name)
        found[f"{name}_scales"] = torch.full_like(scales, READABLE_CODE / 4)  # every format has a 4
        found |= {} if zeros is None else {f"{name}_zero_points": torch.full_like(zeros, 8)}
    return found


def _changed(problem: Problem, name: str, values: Tensor, **blocks: Tensor) -> Problem:
    changes: dict[str, Any] = {f"{name}_{x}": each for x, each in blocks.items()}
    changes[name] = values
    return dataclasses.replace(problem, **changes)


def _unscaled(name: str, problem: Problem) -> Problem:
    record, values, scales = problem.case.records[name], problem[name], problem[f"{name}_scales"]
    part = codes.scaled_part(record, values)
    part = part / codes.by_channel(record, scales, part.shape[3]).float()
    values = torch.cat([part, values[..., part.shape[3] :]], 3)
    return _changed(problem, name, values, scales=torch.ones_like(scales))


def _unshifted(name: str, problem: Problem) -> Problem:
    record, (scales, zeros) = problem.case.records[name], problem.blocks_of(name)
    found = codes.encoded(record, problem[name].double(), scales, zeros)
    values = codes.decoded(record, found, scales, none := torch.zeros_like(scales))
    return _changed(problem, name, values.float(), zero_points=none)


def _swapped(problem: Problem) -> Problem:
    for name in (x for x, record in problem.case.records.items() if record.bits == 4):
        problem = _changed(problem, name, problem[name].unflatten(3, (-1, 2)).flip(4).flatten(3))
    return problem
