"""A user's arrays as torch tensors, and the rules for their dtypes and shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attncheck.reference.errors import InputError, brief
from attncheck.reference.formats import DTYPES, FORMATS, FP8_FORMATS

FORMAT_OF = {each.dtype: name for name, each in FORMATS.items()}
_WIDE = (torch.float32, torch.float64)
# The names that ml_dtypes gives the formats that numpy lacks.
_BEYOND_NUMPY = {FORMATS[name].torch_name: FORMATS[name].dtype for name in ("bf16", *FP8_FORMATS)}


def as_tensor(name: str, value: Any) -> Tensor:
    """Return a detached tensor. It may share the caller's memory, so never write to it."""
    if isinstance(value, Tensor):
        if value.is_nested or value.is_meta or value.layout != torch.strided:
            raise InputError(f"{name} is a nested, sparse or meta tensor; pass a dense one")
        return value.detach()
    if isinstance(value, list | tuple) and any(getattr(each, "ndim", 0) for each in value):
        raise InputError(f"{name} is a {type(value).__name__} of tensors; pass one tensor")
    try:
        array = np.asarray(value)
        # torch takes no foreign byte order, negative stride or read-only array.
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
        if dtype := _BEYOND_NUMPY.get(array.dtype.name):
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    except (TypeError, ValueError):
        what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else brief(value)
        raise InputError(f"{name} must be a tensor or an array of numbers, got {what}") from None


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtype_error(name: str, tensor: Tensor, objection: str) -> InputError:
    return InputError(f"{name} has dtype {dtype_name(tensor)}, {objection}")


def shape_error(name: str, tensor: Tensor, objection: str) -> InputError:
    return InputError(f"{name} has shape {tuple(tensor.shape)}, {objection}")


def exactly(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return the tensor in that dtype, or None if that would change a value."""
    converted = tensor.to(dtype)
    before, after = tensor.double(), converted.double()
    return converted if ((before == after) | before.isnan()).all() else None


def operand_formats(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the case's fields `dtype`, `fp8` and `fp8_operands`."""
    formats = {}
    for name in "qkv":
        if tensors[name].dtype not in FORMAT_OF:
            raise InputError(
                f"{name} has dtype {dtype_name(tensors[name])}; the budget follows from the dtype "
                f"that the kernel read, so give it in that one: {', '.join(FORMATS)}"
            )
        formats[name] = FORMAT_OF[tensors[name].dtype]
    fp8 = {name: each for name, each in formats.items() if each in FP8_FORMATS}
    plain = {each for each in formats.values() if each in DTYPES}
    listed = ", ".join(f"{name} is {each}" for name, each in formats.items())
    if len(plain) > 1 or len(set(fp8.values())) > 1:
        raise InputError(f"{listed}; they need one dtype, and at most one FP8 format beside it")
    for name in formats.keys() - fp8.keys():
        if f"{name}_descale" in tensors:
            raise InputError(f"{name}_descale goes with an FP8 {name}, but {listed}")
    fields = {"dtype": plain.pop() if plain else "bf16"}
    if fp8:
        fields |= {"fp8": next(iter(fp8.values())), "fp8_operands": "".join(fp8)}
    return fields


def require_result(name: str, result: Tensor, format_name: str) -> None:
    """Raise unless the result has that format or a wider one. The budget lacks other roundings."""
    if result.dtype in (FORMATS[format_name].dtype, *_WIDE):
        return
    remedy = "give it as it was before that rounding, or leave it out"
    if name in ("out", "dq", "dk", "dv"):
        remedy = "if the inputs were cast on the way in, as under autocast, give them as cast"
    raise dtype_error(name, result, f"expected {format_name} or wider; {remedy}")


def require_shape(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
    if tensor.shape != tuple(shape):
        raise shape_error(name, tensor, f"expected {tuple(shape)}: {meaning}")


def numbers(name: str, tensor: Tensor) -> Tensor:
    """Return a bias, slope, logit or descale in one of the three dtypes."""
    if FORMAT_OF.get(tensor.dtype) in DTYPES:
        return tensor
    if tensor.dtype == torch.bool or tensor.is_complex():
        remedy = "; a boolean one goes in mask" if name == "bias" else ""
        raise dtype_error(name, tensor, f"expected real numbers{remedy}")
    if name == "bias" and not tensor.is_floating_point():
        raise dtype_error(name, tensor, "expected floats; ones and zeros go in mask")
    wide, largest = tensor.double(), FORMATS["fp32"].largest  # a finite fill must stay finite
    return torch.where(wide.isfinite(), wide.clamp(-largest, largest), wide).float()


def truths(name: str, tensor: Tensor) -> Tensor:
    """Return a mask as bools. Floats are refused, since additive zeros would read as hiding all."""
    if tensor.dtype == torch.bool:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        remedy = "; an additive mask goes in bias" if name == "mask" else ""
        raise dtype_error(name, tensor, f"expected bool{remedy}")
    if (others := (tensor != 0) & (tensor != 1)).any():
        raise InputError(f"{name} holds {int(tensor.long()[others][0])}, expected only 0 and 1")
    return tensor != 0


def whole_numbers(name: str, tensor: Tensor, axes: int) -> Tensor:
    """Return lengths or page ids, as int64 on the CPU."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise dtype_error(name, tensor, "expected integers")
    if tensor.ndim != axes:
        raise shape_error(name, tensor, f"expected a {axes}-D tensor")
    return tensor.cpu().long()
