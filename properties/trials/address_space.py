"""Memory of many GiB, which on a CPU is only addresses, and a limit that keeps it so."""

import contextlib
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from attncheck.kernels.dispatch import Watcher
from attncheck.properties.checked_case import NotApplicable, require
from attncheck.properties.expectations import memory

LEAD = 2**31  # elements before a tensor, so that an offset that wraps stays inside the memory
_LEAD_BYTES = 4 * LEAD  # for float32
_BESIDE_THE_LEAD = 2**30  # bytes for small tensors, which torch keeps apart
SHARE_OF_FREE = 0.25  # of a GPU, which other workers may use too
_MOST_COPIED = 3 * 2**29  # bytes that a kernel may allocate on a CPU: less than a copy would take
_MAP_NORESERVE = 0x4000
_STRIDED = ("empty_strided.default", "new_empty_strided.default")


def reserve(size: int, device: torch.device, byte: int = 0xFF) -> Tensor:
    """Return that many bytes. On a GPU each is `byte`. On a CPU each is 0, and not yet real."""
    if device.type == "cuda":
        require(size < SHARE_OF_FREE * memory.free_bytes(device))
        return torch.full((size,), byte, dtype=torch.uint8, device=device)
    return torch.frombuffer(_mapped(size), dtype=torch.uint8)


@contextlib.contextmanager
def behind_a_lead(size: int, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Make a GPU's next large tensors, up to that many bytes, follow a lead of our own memory.

    A write whose offset wraps then lands in the lead, or in an earlier one of those tensors. What
    is yielded says whether the lead was written. A large tensor that does not fit there runs out of
    memory. Other allocators are not covered.
    """
    torch.cuda.empty_cache()
    # A block that could not be given back would take such a tensor too, and has no lead.
    require(torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) < LEAD)
    require(_LEAD_BYTES + size < 2 * SHARE_OF_FREE * memory.free_bytes(device))
    # Torch keeps this block when it is freed, and cuts later tensors from its start.
    torch.empty(_LEAD_BYTES + size, dtype=torch.uint8, device=device)
    lead = torch.full((_LEAD_BYTES // 8,), -1, device=device)
    usual, most = torch.cuda.get_per_process_memory_fraction(device), _BESIDE_THE_LEAD
    most += torch.cuda.memory_reserved(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(most / total, usual), device)
    try:
        yield lambda: any(each.item() != -1 for each in lead.aminmax())
    finally:
        torch.cuda.set_per_process_memory_fraction(usual, device)
        lead.set_(torch.UntypedStorage(device=device))  # so that the block can be given back


def _mapped(size: int) -> mmap.mmap:
    require(sys.platform == "linux")
    try:
        mapped = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError:
        raise NotApplicable from None
    with contextlib.suppress(OSError):
        mapped.madvise(mmap.MADV_NOHUGEPAGE)
    return mapped


@contextlib.contextmanager
def limited(device: torch.device) -> Iterator[None]:
    """Make a copy of the whole pool fail at once. A sound kernel may try, and fill the machine."""
    if device.type != "cpu":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + _MOST_COPIED
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def with_spread_results(device: torch.device) -> Iterator[None]:
    """Limit a CPU's memory, but let the kernel allocate tensors with the strides of its inputs."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    require(not (dynamo and dynamo.counters.get("stats")))  # it gives up under a dispatch mode
    with limited(device), _SpreadResults():
        yield


class _SpreadResults(Watcher):
    """It gives addresses alone to a new tensor that is nearly all gaps."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _STRIDED:
            *like, shape, strides = args
            dtype = (kwargs or {}).get("dtype") or (
                like[0].dtype if like else torch.get_default_dtype()
            )
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            if 0 < math.prod(shape) * dtype.itemsize < _MOST_COPIED <= span * dtype.itemsize:
                size, lead = (LEAD + span) * dtype.itemsize, LEAD * dtype.itemsize
                _raise_limit(size)
                flat = torch.frombuffer(_mapped(size), dtype=dtype, offset=lead)
                return flat.set_(flat.untyped_storage(), 0, shape, strides)
        return func(*args, **(kwargs or {}))


def _raise_limit(size: int) -> None:
    import resource

    limit, most = resource.getrlimit(resource.RLIMIT_AS)
    require(most == resource.RLIM_INFINITY or limit + size <= most)
    resource.setrlimit(resource.RLIMIT_AS, (limit + size, most))
