"""A problem's sizes, masks and scales, as the fused kernels read them."""

from collections.abc import Mapping, Sequence

import numpy
import torch
from torch import Tensor

from attncheck.reference.band import Band
from attncheck.reference.features.masks.mask import indices_to_mask
from attncheck.reference.fused.arguments import Job, Matrix, Scales, Sizes
from attncheck.reference.fused.shapes import TILE, whole
from attncheck.reference.problem import Problem

_ALIGNMENT = 16  # bytes. Triton compiles another variant for a pointer that is not aligned so
_NUMPY = {torch.int32: "i4", torch.int64: "i8", torch.float32: "f4", torch.float64: "f8"}

Table = tuple[Sequence[float], torch.dtype]


def has_extras(problem: Problem) -> bool:
    """Return whether it has a mask, bias, ALiBi, soft cap or dropout."""
    tensors = problem.mask, problem.topk_indices, problem.bias, problem.alibi_slopes
    case = problem.case
    return any(x is not None for x in tensors) or case.softcap is not None or case.has_dropout


def job_of(
    problem: Problem, operands: Mapping[str, Tensor], depth: int, *more: Table
) -> tuple[Job, list[Tensor]]:
    """Return the job for those padded operands, and any more tables, which travel with its own."""
    case, band = problem.case, Band.of(problem.case)
    mask, mask_group = problem.mask, int(problem.mask is not None)
    if problem.topk_indices is not None:
        mask, mask_group = indices_to_mask(problem.topk_indices, case.max_k), case.group
    left, right = band.bounds()
    sizes = Sizes(
        batch=case.batch,
        heads=case.heads_q,
        group=case.group,
        padded_q=whole(case.max_q, TILE),
        padded_k=whole(case.max_k, TILE),
        steps=operands["q"].shape[3] // depth,
        left=left,
        right=right,
        sinks=min(band.sinks, case.max_k),
        bottom_right=any(band.shifts),
        mask_group=mask_group,
        has_bias=problem.bias is not None,
        has_cap=case.softcap is not None,
        has_dropout=case.has_dropout,
    )
    bias = None if problem.bias is None else problem.bias.float().contiguous()
    matrices = [_aligned(each) for each in (mask, bias, problem.keep)]
    numbers, scales, lengths_q, lengths_k, slopes, *rest = tables(
        problem.q.device,
        (sizes, torch.int32),
        (Scales(case.softmax_scale, case.softcap or 1, 1 / case.keep_p), torch.float64),
        (case.lengths_q, torch.int32),
        (case.lengths_k, torch.int32),
        ((0,) * case.heads_q, torch.float64),
        *((_strides(each), torch.int64) for each in matrices),
        *more,
    )
    dtypes = torch.uint8, torch.float32, torch.uint8
    parts = zip(matrices, dtypes, rest, strict=False)
    # A matrix that is absent is never read, so any pointer of its type will do.
    laid = [Matrix((steps if x is None else x).view(dtype), steps) for x, dtype, steps in parts]
    job = Job(
        **operands,
        lengths_q=lengths_q,
        lengths_k=lengths_k,
        slopes=slopes if problem.alibi_slopes is None else problem.alibi_slopes.double(),
        mask=laid[0],
        bias=laid[1],
        keep=laid[2],
        sizes=Sizes(*numbers.unbind()),
        scales=Scales(*scales.unbind()),
    )
    return job, rest[len(matrices) :]


def tables(device: torch.device, *given: Table) -> list[Tensor]:
    """Return each table on the device. They get there in one copy, which is not awaited."""
    data, places = bytearray(), []
    for numbers, dtype in given:
        table = numpy.array(numbers, _NUMPY[dtype]).tobytes()
        places.append((slice(len(data), len(data) + len(table)), dtype))
        data += table + bytes(-len(table) % _ALIGNMENT)
    memory = torch.frombuffer(data, dtype=torch.uint8).to(device, non_blocking=True, copy=True)
    return [memory[place].view(dtype) for place, dtype in places]


def _aligned(matrix: Tensor | None) -> Tensor | None:
    return matrix.clone() if matrix is not None and matrix.data_ptr() % _ALIGNMENT else matrix


def _strides(matrix: Tensor | None) -> list[int]:
    if matrix is None:
        return [0] * 4
    return [step * (size > 1) for step, size in zip(matrix.stride(), matrix.shape, strict=True)]
