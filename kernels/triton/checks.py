"""Checks on the public function's arguments. A kernel would read past a tensor that is short."""

import functools

import torch
from torch import Tensor

from attncheck.kernels.triton import hardware
from attncheck.kernels.triton.arguments import Matrix, aligned, matrix
from attncheck.kernels.triton.variants import MAX_BACKWARD_DIM, MAX_HEAD_DIM, MAX_VALUE_DIM
from attncheck.reference.errors import Unsupported
from attncheck.reference.formats import FORMATS


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_operands(
    q: Tensor, k: Tensor, v: Tensor, device: hardware.Hardware, *, has_scales: bool
) -> None:
    require(k.shape[:-1] == v.shape[:-1], "k and v may differ only in their last dim")
    require(q.shape[-1] == k.shape[-1], "q and k must have the same head dim")
    require(k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, "q's heads must be a multiple of k's")
    require(k.dtype == v.dtype, "k and v must have the same dtype")
    halves = (torch.bfloat16, torch.float16)
    if k.element_size() == 1:
        if k.dtype == torch.int8:
            if not has_scales:
                raise Unsupported("INT8 keys and values need k_scales and v_scales")
        elif k.dtype not in (FORMATS[name].dtype for name in device.fp8_formats):
            raise Unsupported(f"{device.architecture} has no {k.dtype}")
        if has_scales and q.dtype not in halves:
            raise Unsupported("keys with scales by token need a q of 16 bits")
        if q.dtype not in (*halves, k.dtype):
            raise Unsupported("FP8 keys need a q of 16 bits or of the same format")
    else:
        require(not has_scales, "k_scales and v_scales are for INT8 or FP8 keys and values")
        require(
            q.dtype == k.dtype and q.dtype in (*halves, torch.float32),
            "q, k and v must all be bfloat16, float16 or float32, unless k and v are FP8",
        )
    if q.shape[-1] > MAX_HEAD_DIM or v.shape[-1] > MAX_VALUE_DIM:
        raise Unsupported(f"head dims end at {MAX_HEAD_DIM}, and value dims at {MAX_VALUE_DIM}")
    if q.dtype == torch.float32 and max(q.shape[-1], v.shape[-1]) > MAX_BACKWARD_DIM:
        raise Unsupported(f"in float32, head dims end at {MAX_BACKWARD_DIM}")


class Optionals:
    """Checks and converts the tensors that a call may lack."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def require_here(self, name: str, tensor: object) -> None:
        here = isinstance(tensor, Tensor) and tensor.device == self._device
        require(here, f"{name} must be a tensor on {self._device}")

    def fitted(self, name: str, tensor: Tensor, shape: tuple[int | None, ...]) -> Tensor:
        """Return the tensor with as many axes as `shape`. Raise unless it broadcasts to that.

        None in `shape` stands for any size.
        """
        self.require_here(name, tensor)
        tensor = tensor[(None,) * (len(shape) - tensor.dim())]
        sizes = zip(tensor.shape, shape, strict=False)
        broadcasts = all(full is None or n in (1, full) for n, full in sizes)
        fits = tensor.dim() == len(shape) and broadcasts
        require(fits, f"{name} of shape {tuple(tensor.shape)} does not broadcast to {shape}")
        return tensor

    def descales(
        self, wanted: bool, shape: tuple[int, int], **given: Tensor | None
    ) -> dict[str, Tensor]:
        """Return each descale as float32, or 1 if it is missing. Allow none unless `wanted`."""
        if not wanted:
            require(all(each is None for each in given.values()), "descales are for FP8 operands")
            return {}
        return {
            name: torch.ones((1, 1), dtype=torch.float32, device=self._device)
            if each is None
            else self.fitted(f"{name}_descale", each, shape).float()
            for name, each in given.items()
        }

    def vector(
        self, name: str, tensor: Tensor | None, dtype: torch.dtype, length: int | None = None
    ) -> Tensor:
        if tensor is None:
            return _absent(self._device, dtype).pointer  # type: ignore[no-any-return]
        self.require_here(name, tensor)
        require(length is None or tensor.shape == (length,), f"{name} must have shape ({length},)")
        return aligned(tensor.to(dtype).contiguous())

    def matrix(self, tensor: Tensor | None, dtype: torch.dtype) -> Matrix:
        return _absent(self._device, dtype) if tensor is None else matrix(tensor)


@functools.cache
def _absent(device: torch.device, dtype: torch.dtype) -> Matrix:
    with torch.inference_mode(False):  # a later call may save it for backward
        return matrix(torch.empty(0, dtype=dtype, device=device))
