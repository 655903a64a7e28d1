"""Integer width in the results. The kernel chooses their strides, so they must really be large.

One sequence is repeated with a stride of 0. That needs no more inputs and no more reference.
"""

import dataclasses
import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from attncheck.properties.calling.repeated import RepeatedCall
from attncheck.properties.checked_case import CheckedCase, require
from attncheck.properties.expectations import memory
from attncheck.properties.trials import address_space, spreading
from attncheck.properties.verdict.result import Result
from attncheck.reference.features import can_be_cut
from attncheck.reference.fields import LAYOUT_FIELDS

_MOST_HEADS = 65535  # in all copies. More would try a launch's grid, and not the offsets
_MOST_WORK = {"cpu": 2**22, "cuda": 2**35}  # scores, or elements of K and V
_MOST_UNREHEARSED = 9  # copies, which even a slow kernel gets through in time
_REHEARSAL = 256  # it has this many times fewer copies
_MOST_SECONDS = 2.0
_WRAPPED = "The kernel wrote up to 8 GiB before its own memory, as an offset does that wraps."


def _repeated(checked: CheckedCase, copies: int) -> RepeatedCall:
    checked.require_time()
    return RepeatedCall(checked.kernel, checked.problem, checked.observer, copies)


def _cost(work: Callable[[], object], device: torch.device) -> tuple[float, int]:
    """Return its seconds and its peak of GPU memory, from which no freed garbage is taken."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        held, start = torch.cuda.memory_allocated(device), time.perf_counter()
        work()
        torch.cuda.synchronize(device)
        return time.perf_counter() - start, torch.cuda.max_memory_allocated(device) - held
    finally:
        if was_collecting:
            gc.enable()


def _bytes_needed(checked: CheckedCase, copies: int, *, backward: bool) -> int:
    """Return the call's memory on a GPU, or 0 if rehearsals say that it is slow or will not fit."""
    device = checked.device
    room = address_space.SHARE_OF_FREE * memory.free_bytes(device)
    for few in (2, -(-copies // _REHEARSAL)):
        _repeated(checked, few).run(backward=backward)  # it may compile
        seconds, size = _cost(partial(_repeated(checked, few).run, backward=backward), device)
        if seconds * _REHEARSAL > _MOST_SECONDS or size * _REHEARSAL > room:
            return 0
    return size * _REHEARSAL


def _results(bits: int, checked: CheckedCase) -> Result | None:
    case, device, is_huge = checked.case, checked.device.type, bits >= 31
    require(device == "cuda" or not is_huge)
    require(case.batch == 1 and case.varlen == case.paging == case.fp8 == "none")
    require(not checked.is_random and can_be_cut(case, "b"))
    require(case.quantised == case.out_buffer == "none" and not case.append)
    # The whole of the last copy lies past 2^bits.
    copies = -(-(2**bits) // (case.heads_q * case.max_q * case.value_dim)) + 1
    key_elements = case.heads_kv * case.max_k * (case.head_dim + case.value_dim)
    require(copies * case.heads_q <= _MOST_HEADS and (is_huge or copies <= _MOST_UNREHEARSED))
    require(copies * max(case.scores, key_elements) <= _MOST_WORK[device])
    layouts = (name for name in LAYOUT_FIELDS if case.depends_on(name))
    checked.varied({"batch": copies, **dict.fromkeys(layouts, "broadcast_batch")})
    with spreading.at_once(checked):
        backward = True
        lead: AbstractContextManager[Callable[[], bool]] = nullcontext(lambda: False)
        if is_huge:
            require(size := _bytes_needed(checked, copies, backward=False))
            backward = bool(both := _bytes_needed(checked, copies, backward=True))
            lead = address_space.behind_a_lead((both or size) * 9 // 8, checked.device)
        when = f"in the last of {copies:,} copies of the sequence, past 2^{bits} elements of out"
        with lead as is_written:
            failure = checked.unchanged(_repeated(checked, copies).run(backward=backward), when)
            if is_written():
                return checked.failure("overwrite", f"{_WRAPPED}\nThat was {when}.")
        if not failure:
            return None
        few = _repeated(checked, 2).run(backward=backward)
        if near := checked.unchanged(few, "in the second of two copies, with a batch stride of 0"):
            return dataclasses.replace(near, alone=True)
        return failure


TRIALS = {
    f"offsets:results-{bits}": spreading.trial(partial(_results, bits), weight, bits)
    for bits, weight in ((16, 0.3), (31, 0.5), (32, 0.5))
}
