"""Integer width: a small problem, spread over more memory than 32 bits can count.

The memory begins 2^31 elements before the tensors, so that an offset that wraps stays inside it.
"""

import contextlib
import dataclasses
import mmap
import sys
from collections.abc import Callable, Iterator
from functools import partial

import psutil
import torch
from torch import Tensor

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import placed
from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, Trial, require
from attncheck.properties.expectations import memory
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.verdict.result import Result

_LEAD = 2**31  # elements
_ALIGNMENT = 256  # bytes
# No real tensor has 2^31 elements within one tile of tokens, so that offset may be 32-bit.
_LARGEST_TILE = 256
_MOST_STEPS = 4200  # each takes a page of real memory
_SHARE_OF_FREE = 0.25  # of a GPU, which other workers may use too
_MOST_COPIED = 3 * 2**29  # bytes that a kernel may allocate on a CPU: less than a copy would take
_MAP_NORESERVE = 0x4000


def _reserve(size: int, device: torch.device) -> Tensor:
    """Return that many bytes. On a CPU they are only addresses until they are written."""
    if device.type == "cuda":
        require(size < _SHARE_OF_FREE * memory.free_bytes(device))
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    require(sys.platform == "linux")
    try:
        mapped = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError:
        raise NotApplicable from None
    with contextlib.suppress(OSError):
        mapped.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(mapped, dtype=torch.uint8)


@contextlib.contextmanager
def _no_copy_of_it(device: torch.device) -> Iterator[None]:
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


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _stretch(along: str, bits: int, checked: CheckedCase, call: Call) -> str:
    """Give each operand that can have one a stride at which its last index is past 2^bits.

    With 0 bits the operands lie in the same order, as closely as they can.
    """
    axes, tensors = {}, call.tensors()
    for name in (x for x in ("q", "k", "v", "dout") if x in tensors):
        storage = call.translation.keys if name in "kv" else call.translation.queries
        axis = {"batch": 0, "heads": storage.head_axis, "tokens": storage.token_axis}[along]
        least = 2
        if axis == storage.token_axis:
            least = 2 + _LARGEST_TILE * 2 ** (max(bits, 31) - 31)
        elif storage.paged and not axis:
            least = 3 + max(bits, 31) - 31  # no page is 2^31 elements long
        is_free = checked.kernel.choices.allows(f"layout_{name[:2]}", "sliced")
        exists = not (along == "batch" and storage.flat)
        if exists and is_free and least <= tensors[name].shape[axis] <= _MOST_STEPS:
            axes[name] = axis
    require(axes)

    # The memory is a row of equal slots. Each operand has a lane in them, so that none collide.
    lanes, slot = {}, 0
    for name, axis in axes.items():
        lanes[name] = slot
        slot += _rounded_up(tensors[name].select(axis, 0).nbytes, _ALIGNMENT)
    strides, end = {}, 0
    for name, axis in axes.items():
        tensor = tensors[name]
        steps, size = tensor.shape[axis] - 1, tensor.element_size()
        step = _rounded_up(-(-(size << bits) // steps), slot) if bits else 2 * slot
        inner = torch.empty(tensor.select(axis, 0).shape, device="meta").stride()
        strides[name] = (*inner[:axis], step // size, *inner[axis:])
        end = max(end, step * steps + slot)
    lead = (_LEAD if bits else end) * max(tensors[name].element_size() for name in axes)
    arena = _reserve(lead + end, checked.device)
    for name, lane in lanes.items():
        call.arguments[name] = placed(tensors[name], arena, lead + lane, strides[name])
    each = ", ".join(f"{name} {strides[name]}" for name in axes)
    if not bits:
        return f"with gaps along the {along} axis, at small offsets. The strides were {each}"
    return f"with strides at which offsets pass 2^{bits} elements: {each}"


def _raise_pages(bits: int, checked: CheckedCase, call: Call) -> str:
    """Put the pages at the end of a contiguous pool."""
    tensors = call.tensors()
    require(checked.case.paging != "none")
    require(checked.kernel.choices.allows("layout_k", "contiguous"))
    pools = {name: tensors[name] for name in "kv" if name in tensors}
    shift = _rounded_up(2**bits // max(x[0].numel() for x in pools.values()) + 1, _ALIGNMENT)
    by_page = [name for name in tensors if name.endswith("_page_descale")]
    require(shift < 2**30 and not (by_page and shift * checked.case.heads_kv > 2**24))

    start = max(_LEAD * x.element_size() + shift * x[0].nbytes for x in pools.values())
    sizes = [_rounded_up(pool.nbytes, _ALIGNMENT) for pool in pools.values()]
    arena = _reserve(start + sum(sizes), checked.device)
    for (name, pool), size in zip(pools.items(), sizes, strict=True):
        strides = torch.empty(pool.shape, device="meta").stride()
        used = placed(pool, arena, start, strides)
        shape, first = (shift + len(pool), *pool.shape[1:]), used.storage_offset()
        call.arguments[name] = used.as_strided(shape, strides, first - shift * strides[0])
        start += size
    for name in by_page:
        call.arguments[name] = torch.nn.functional.pad(tensors[name], (0, 0, shift, 0))
    for name in tensors.keys() & {"block_table", "kv_indices"}:
        call.arguments[name] = tensors[name] + shift
    return f"with page numbers from {shift:,}, at which offsets pass 2^{bits} elements"


def _spread(move: partial[str], checked: CheckedCase) -> Result | None:
    pending, checked.pending = checked.pending, None  # what it does next depends on each verdict
    try:
        return _spread_at_once(move, checked)
    finally:
        checked.pending = pending


def _spread_at_once(move: partial[str], checked: CheckedCase) -> Result | None:
    try:
        failure = _judged(move, checked)
    except Exception as error:
        if not is_from_a_call(error) or is_out_of_memory(error) or not _is_ours(checked):
            raise
        raise NotApplicable from None
    finally:
        if checked.device.type == "cuda":
            torch.cuda.empty_cache()
    if failure and move.func is _stretch and (near := _at_small_offsets(move.args[0], checked)):
        return near
    require(not (failure and _is_ours(checked)))
    return failure


def _at_small_offsets(along: str, checked: CheckedCase) -> Result | None:
    """Return the failure with such strides alone, for which no integer's width is to blame."""
    failure = _judged(partial(_stretch, along, 0), checked)
    return failure and dataclasses.replace(failure, alone=True)


def _is_ours(checked: CheckedCase) -> bool:
    """Return whether a failure may come from how the kernel is run, and if so note that.

    Triton's interpreter gives integers other widths than its compiler: it ignores annotations such
    as `stride: tl.int64`, and holds a number from 2^31 to 2^32 as unsigned 32 bits.
    """
    builder = getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)
    if builder is not None:
        builder.grid_dim = None  # each launch sets it
    call = checked.call()
    call.around = partial(_no_copy_of_it, checked.device)
    try:
        call.run()
    except Exception:
        checked.unchecked["offsets"] = "the kernel cannot run under our limit on its memory"
        return True
    if is_interpreted := getattr(builder, "grid_dim", None) is not None:
        checked.unchecked["offsets"] = "they failed, but Triton's interpreter has narrower integers"
    return is_interpreted


def _judged(move: Callable[[CheckedCase, Call], str], checked: CheckedCase) -> Result | None:
    call = checked.call()
    when = move(checked, call)
    call.around = partial(_no_copy_of_it, checked.device)
    if failure := checked.unchanged(call.run(backward=False), when):
        return failure
    if any(each.numel() >= 2**31 for each in call.tensors().values()):
        return None  # a gradient would be as large as the pool
    try:
        call.backward()
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return None
        raise
    return checked.unchanged(call.results(), when)


def _trial(move: partial[str], weight: float) -> Trial:
    """Return a trial that is rarer on a GPU, where the memory is real and takes a while to get."""
    return Trial(partial(_spread, move), lambda x: weight / (1 if x.device.type == "cpu" else 8))


TRIALS = {
    f"offsets:{name}-{bits}": _trial(partial(move, bits), weight)
    for name, move, weight in (
        ("batch", partial(_stretch, "batch"), 0.3),
        ("heads", partial(_stretch, "heads"), 0.25),
        ("tokens", partial(_stretch, "tokens"), 1.0),
        ("pages", _raise_pages, 0.5),
    )
    for bits in (31, 32)
}
