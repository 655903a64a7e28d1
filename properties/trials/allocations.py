"""Reaching the memory that a kernel allocates for itself: to fill it, and to guard its end."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.dispatch import Watcher
from attncheck.properties.calling.layouts import bytes_of
from attncheck.properties.verdict.waiting import read_later

BAND = 4096  # bytes
_BAND_BYTE = 0xFB
_MOST_GUARDED = 64  # the first allocations of a pass; they are kept alive
_UNSET = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ZEROED = ("zeros", "zeros_like", "new_zeros")
_RESIZED = "resized"  # stands for any operator that may grow a tensor, as those with out= do
_M_PERTURB = -6  # glibc's option to fill what malloc returns with the complement of a byte
_SMALL_BLOCK = 2**20  # torch's GPU allocator takes a larger request from another pool
_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler")
#: The custom operators that a watch has met in this process.
CUSTOM_OPERATORS: set[str] = set()


class _Allocations(Watcher):
    """It sees what a kernel asks of torch, but not the inside of torch's own operators.

    A custom operator's arguments and results may not survive the way through Python, as a list with
    an undefined tensor does not. So once one has been met, it goes past the watch, which then sees
    what it allocates.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and func.namespace not in _OWN_NAMESPACES:
            CUSTOM_OPERATORS.add(func.name())
        result = func(*args, **(kwargs or {}))
        parameters = func._schema.arguments if hasattr(func, "_schema") else ()
        operator = func.__name__.partition(".")[0]
        if operator.startswith("resize") or any(each.is_out for each in parameters):
            operator = _RESIZED
        for each in result if isinstance(result, tuple | list) else [result]:
            is_plain = type(each) is Tensor and each.layout == torch.strided
            if is_plain and each.device == self._device and each.numel():
                self.see(operator, each)
        return result

    def see(self, operator: str, result: Tensor) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def where_possible(self) -> Iterator[None]:
        """Enter this mode, unless `torch.compile` is in use: it gives up under a dispatch mode."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        with contextlib.ExitStack() as stack:
            if not (dynamo and dynamo.counters.get("stats")):
                for name in CUSTOM_OPERATORS:
                    library = torch.library.Library(name.partition("::")[0], "IMPL")
                    stack.callback(library._destroy)
                    with contextlib.suppress(RuntimeError):  # it has such a kernel already
                        for key in ("Python", "PythonTLSSnapshot"):
                            library.impl(name, torch.library.fallthrough_kernel, key)
                stack.enter_context(self)
            yield


class Guarded(_Allocations):
    """A band follows each new tensor."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._bands: dict[int, tuple[Tensor, str]] = {}

    def see(self, operator: str, result: Tensor) -> None:
        if operator == _RESIZED and (key := result.untyped_storage()._cdata) in self._bands:
            steps = zip(result.shape, result.stride(), strict=True)
            last = result.storage_offset() + sum((size - 1) * step for size, step in steps)
            if last * result.element_size() >= self._bands[key][0].storage_offset():
                del self._bands[key]
        elif operator in _UNSET + _ZEROED and len(self._bands) < _MOST_GUARDED:
            own = bytes_of(result)
            memory = torch.cat([own, own.new_full((BAND,), _BAND_BYTE)])
            result.set_(memory.untyped_storage(), 0, result.shape, result.stride())
            what = f"{str(result.dtype).removeprefix('torch.')} tensor of shape {(*result.shape,)}"
            self._bands[memory.untyped_storage()._cdata] = memory[-BAND:], what

    def overrun_later(self) -> Callable[[], str | None]:
        """Look at the bands now, and return what waits for that and says where one was written."""
        if not self._bands:
            return lambda: None
        bands = torch.cat([band for band, _ in self._bands.values()])
        is_written = read_later((bands != _BAND_BYTE).any())
        return lambda: self._overrun() if is_written() else None

    def _overrun(self) -> str | None:
        for band, what in self._bands.values():
            if len(written := (band != _BAND_BYTE).nonzero()):
                return (
                    "The kernel wrote past the end of its own memory.\n"
                    f"It changed bytes {int(written[0])} to {int(written[-1])} after a {what}."
                )
        return None


class _Filled(_Allocations):
    def __init__(self, device: torch.device, byte: int) -> None:
        super().__init__(device)
        self._byte = byte

    def see(self, operator: str, result: Tensor) -> None:
        if operator in _UNSET and result.is_floating_point():
            bytes_of(result).fill_(self._byte)


@contextlib.contextmanager
def filled(device: torch.device, byte: int, *, watched: bool = True) -> Iterator[None]:
    """Fill the memory that is allocated in this context: all if `watched`, and else most."""
    mallopt = None
    if device.type == "cuda":
        _fill_cached_blocks(device, byte)
    elif sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_PERTURB, 0x100 | (byte ^ 0xFF))  # 0 would switch it off
    try:
        with _Filled(device, byte).where_possible() if watched else contextlib.nullcontext():
            yield
    finally:
        if mallopt:
            mallopt(_M_PERTURB, 0)


def _fill_cached_blocks(device: torch.device, byte: int) -> None:
    """Fill the allocator's free blocks. The same call ran before, so they hold those it needs."""
    if torch.cuda.get_allocator_backend() != "native":
        return
    stream, sizes = torch.cuda.current_stream(device).cuda_stream, []
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index and segment["stream"] == stream:
            for size in (x["size"] for x in segment["blocks"] if x["state"] == "inactive"):
                step = _SMALL_BLOCK if segment["segment_type"] == "small" else size
                sizes += [min(step, size - start) for start in range(0, size, step)]
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(sizes)[::-1]]
    for block in held:
        block.fill_(byte)
