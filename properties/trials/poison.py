"""Memory: NaN in what the kernel has no right to use, and a watch on what it may not write."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import bytes_of, nan_byte, placed
from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.trials import allocations
from attncheck.properties.verdict.judge import Got, copied, differing
from attncheck.properties.verdict.result import Result
from attncheck.properties.verdict.waiting import read_later
from attncheck.reference.wording import count

T = TypeVar("T")

_EXEMPT = 'If its callers must keep those finite, declare @attncheck.kernel(exempt=["padding"]).'


class Snapshot:
    """A copy of all the memory that a call's tensors lie in."""

    def __init__(self, call: Call) -> None:
        self._tensors = {name: each.detach() for name, each in call.tensors().items()}
        self._before = {name: bytes_of(each).clone() for name, each in self._tensors.items()}

    def changes_later(self, *, at_once: bool, inputs: bool = True) -> Callable[[], str | None]:
        """Compare now, and return what gives `changes`. Unless `at_once`, only that waits."""
        now = [bytes_of(each) for each in self._tensors.values()]
        if at_once or [*map(len, now)] != [*map(len, self._before.values())]:
            found = self.changes(inputs=inputs)
            return lambda: found
        differs = read_later((torch.cat(now) != torch.cat([*self._before.values()])).any())
        return lambda: self.changes(inputs=inputs) if differs() else None

    def changes(self, *, inputs: bool = True) -> str | None:
        """Say what has been written beside the tensors, or with `inputs` in them too."""
        pairs = {name: (bytes_of(x), self._before[name]) for name, x in self._tensors.items()}
        for name in differing(pairs):
            tensor, (now, before) = self._tensors[name], pairs[name]
            size = tensor.element_size()
            differs = (now[: len(before)] != before).view(-1, size).any(1)
            own = differs.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if inputs and len(inside := own.nonzero()):
                first = (*inside[0].tolist(),)
                changed = count(len(inside), "element")
                return f"The kernel changed its input {name}.\n{changed} changed, from {first} on."
            own.fill_(False)
            if beside := int(differs.sum()):
                distance = int(differs.int().argmax()) - tensor.storage_offset()
                changed = f"{count(beside, 'element')} changed, the first at offset {distance}"
                return f"The kernel wrote beside its input {name}.\n{changed}."
        return None


def _padding(checked: CheckedCase) -> Result | None:
    case = checked.case
    is_ragged = isinstance(case.seq_q, tuple) or isinstance(case.seq_k, tuple)
    is_paged = case.paging != "none"
    require(is_paged or case.varlen == "strided" or (case.varlen == "padded" and is_ragged))
    where = "page tails, unused pages and any padding" if is_paged else "the padding"
    return checked.unchanged(checked.call(poisoned=True).run(), f"with NaN in {where}", _EXEMPT)


def _under_the_watch(
    checked: CheckedCase, make: Callable[[bool], T], *harmless: Callable[[], object]
) -> T:
    """Return `make(True)`, or `make(False)` if it is only our watch that makes the kernel raise.

    An error is its own if it stays without the watch, or goes in a `harmless` watched call.
    """
    while True:
        known = len(allocations.CUSTOM_OPERATORS)
        try:
            made = make(True)
        except Exception as error:
            if len(allocations.CUSTOM_OPERATORS) > known:
                continue
            if is_out_of_memory(error) or not is_from_a_call(error) or any(map(_ends, harmless)):
                raise
            made = make(False)
            checked.unchecked["its own allocations"] = f"our watch met {type(error).__name__}"
        if len(allocations.CUSTOM_OPERATORS) == known:  # or the next call would see more
            return made


def _ends(call: Callable[[], object]) -> bool:
    with contextlib.suppress(Exception):
        call()
        return True
    return False


def with_fresh_memory_of(checked: CheckedCase, byte: int) -> Got:
    def run(byte: int, watched: bool) -> Got:
        call = checked.call()
        call.around = partial(allocations.filled, checked.device, byte, watched=watched)
        return copied(call.run())

    return _under_the_watch(checked, partial(run, byte), partial(run, 0, True))


_FREED = "with NaN in newly allocated memory, so some of it is used without being written"


def _freed(checked: CheckedCase) -> Result | None:
    return checked.unchanged(with_fresh_memory_of(checked, 0xFF), _FREED)


def _blame_freed(checked: CheckedCase) -> Result | None:
    """Run a failed case again with NaN in unwritten memory, since garbage would not repeat."""

    def nans(got: Got) -> int:
        sigmas = {name: x.sigma for name, x in checked.expectation.tensors.items() if name in got}
        return sum(int((got[name].isnan() & x.isfinite()).sum()) for name, x in sigmas.items())

    checked.expectation.confirm()
    poisoned = with_fresh_memory_of(checked, 0xFF)
    require((found := nans(poisoned)) and found > nans(with_fresh_memory_of(checked, 0)))
    return checked.unchanged(poisoned, _FREED)


def _between_bands(tensor: Tensor) -> Tensor:
    """Return a copy with NaN before and after it and in any gaps. Other types get zeros."""
    byte = nan_byte(tensor.dtype) if tensor.is_floating_point() else 0
    size = tensor.untyped_storage().nbytes() + 2 * allocations.BAND
    memory = torch.full((size,), byte, dtype=torch.uint8, device=tensor.device)
    start = allocations.BAND + int(tensor.storage_offset()) * tensor.element_size()
    return placed(tensor, memory, start, tensor.stride())


def _guards(checked: CheckedCase) -> Result | None:
    def run(watched: bool) -> tuple[Got, Callable[[], Result | None]]:
        call, own = checked.call(), allocations.Guarded(checked.device)
        call.arguments |= {name: _between_bands(each) for name, each in call.tensors().items()}
        call.around, before = own.where_possible if watched else call.around, Snapshot(call)
        got = call.run()
        beside = before.changes_later(at_once=checked.pending is None, inputs=False)
        overrun = own.overrun_later()
        return (
            got,
            lambda: checked.failure("overwrite", x) if (x := beside() or overrun()) else None,
        )

    got, written = _under_the_watch(checked, run)
    if failure := checked.later(written):
        return failure
    return checked.unchanged(got, "with NaN before and after each input, and between its rows")


BLAME_FREED = Trial(_blame_freed)
TRIALS = {"padding": Trial(_padding, 2), "freed": Trial(_freed), "guards": Trial(_guards)}
