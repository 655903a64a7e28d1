"""A call whose tensors lie far apart, and what its failure says about the width of integers."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch

from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import placed
from attncheck.properties.calling.raised import is_from_a_call
from attncheck.properties.checked_case import CheckedCase, NotApplicable, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.trials import address_space
from attncheck.properties.verdict.judge import Got
from attncheck.properties.verdict.result import Result
from attncheck.reference.problem import Problem

#: It moves a call's tensors so that offsets pass 2^bits, and says how. With 0 bits none is large.
Move = Callable[[int, CheckedCase, Call], str]

ALIGNMENT = 256  # bytes
MOST_STEPS = 4200  # along an axis. Each takes a page of real memory
# No real tensor has 2^31 elements within one tile of tokens, so that offset may be 32-bit.
_LARGEST_TILE = 256


def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def least_tokens(bits: int) -> int:
    """Return over how many tokens an offset of 2^31 or more must be spread."""
    return 2 + (_LARGEST_TILE << max(bits - 31, 0))


def least_blocks(bits: int) -> int:
    """Return the same for pages or a table's rows, none of which is 2^31 elements long."""
    return 3 + max(bits - 31, 0)


def stretch(
    call: Call, axes: Mapping[str, int], along: str, bits: int, *, filler: int = 0xFF
) -> str:
    """Give each of those tensors a stride at which its last index on its axis is past 2^bits.

    With 0 bits they lie in the same order, as closely as they can.
    """
    require(axes)
    # The memory is a row of equal slots. Each tensor has a lane in them, so that none collide.
    lanes, slot, tensors = {}, 0, call.tensors()
    for name, axis in axes.items():
        lanes[name] = slot
        slot += rounded_up(tensors[name].select(axis, 0).nbytes, ALIGNMENT)
    strides, end = {}, 0
    for name, axis in axes.items():
        tensor = tensors[name]
        steps, size = tensor.shape[axis] - 1, tensor.element_size()
        step = rounded_up(-(-(size << bits) // steps), slot) if bits else 2 * slot
        inner = torch.empty(tensor.select(axis, 0).shape, device="meta").stride()
        strides[name] = (*inner[:axis], step // size, *inner[axis:])
        end = max(end, step * steps + slot)
    lead = min(2**bits, address_space.LEAD) if bits else end
    lead *= max(tensors[name].element_size() for name in axes)
    arena = address_space.reserve(lead + end, call.problem.q.device, filler)
    for name, lane in lanes.items():
        call.arguments[name] = placed(tensors[name], arena, lead + lane, strides[name])
    each = ", ".join(f"{name} {strides[name]}" for name in axes)
    if not bits:
        return f"with gaps along the {along} axis, at small offsets. The strides were {each}"
    return f"with strides at which offsets pass 2^{bits} elements: {each}"


def trial(make: Callable[[CheckedCase], Result | None], weight: float, bits: int) -> Trial:
    """Return a trial that is rarer on a GPU, where the memory is real and takes a while to get."""
    return Trial(make, lambda x: weight / (1 if x.device.type == "cpu" or bits < 31 else 8))


def spread(
    move: Move,
    bits: int,
    checked: CheckedCase,
    *,
    fewer_bits: tuple[int, ...] = (0,),
    problem: Problem | None = None,
) -> Result | None:
    """Return the failure of the moved call, on the case itself or on another `problem`.

    If the case also fails with one of `fewer_bits`, the first such failure is returned instead.
    """
    with at_once(checked):
        try:
            failure = _judged(partial(move, bits), checked, problem)
        except Exception as error:
            if not is_from_a_call(error) or is_out_of_memory(error) or not is_ours(checked):
                raise
            raise NotApplicable from None
        if not failure:
            return None
        variant, checked.variant = checked.variant, None
        for fewer in (each for each in fewer_bits if each < bits):
            if near := _judged(partial(move, fewer), checked):
                return dataclasses.replace(near, alone=not fewer)  # strides alone are to blame
        checked.variant = variant
        require(not is_ours(checked))
        return failure


@contextmanager
def at_once(checked: CheckedCase) -> Iterator[None]:
    """Read each verdict without delay, since the next step depends on it. Then free the memory."""
    pending, checked.pending = checked.pending, None
    try:
        yield
    finally:
        checked.pending = pending
        if checked.device.type == "cuda":
            torch.cuda.empty_cache()


def is_ours(checked: CheckedCase) -> bool:
    """Return whether a failure may come from how the kernel is run, and if so note that.

    Triton's interpreter gives integers other widths than its compiler: it ignores annotations such
    as `stride: tl.int64`, and holds a number from 2^31 to 2^32 as unsigned 32 bits.
    """
    builder = getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)
    if builder is not None:
        builder.grid_dim = None  # each launch sets it
    call = checked.call()
    call.around = partial(address_space.limited, checked.device)
    try:
        call.run()
    except Exception:
        checked.unchecked["offsets"] = "the kernel cannot run under our limit on its memory"
        return True
    if is_interpreted := getattr(builder, "grid_dim", None) is not None:
        checked.unchecked["offsets"] = "they failed, but Triton's interpreter has narrower integers"
    return is_interpreted


def _judged(
    move: Callable[[CheckedCase, Call], str], checked: CheckedCase, problem: Problem | None = None
) -> Result | None:
    call = checked.call(problem)
    when = move(checked, call)
    if problem:
        when += f". So that there were rows enough, the case was: {problem.case}"
    call.around = partial(address_space.limited, checked.device)

    def verdict(got: Got) -> Result | None:
        return checked.right_for(problem, got, when) if problem else checked.unchanged(got, when)

    # A gradient of a huge pool would be as large as that.
    is_small = all(each.numel() < 2**31 for each in call.tensors().values())
    if call.gives_gradients and not is_small:
        call.arguments |= dict.fromkeys(call.arguments.keys() & {"dout", "dout_descale"})
    if not _fits(call.forward):
        require(_fits_with_spread_results(call, call.forward))
    if not problem and (failure := verdict(call.results())):
        return failure
    if is_small and not _fits(call.backward):
        _fits_with_spread_results(call, call.run)
    return verdict(call.results())


def _fits(work: Callable[[], object]) -> bool:
    """Do the work, and return whether the memory was enough."""
    try:
        work()
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return False
        raise
    return True


def _fits_with_spread_results(call: Call, work: Callable[[], object]) -> bool:
    """Try again, in case the kernel lacked only results with the strides of its inputs."""
    if (device := call.problem.q.device).type == "cpu":
        call.around = partial(address_space.with_spread_results, device)
        with suppress(Exception):  # our watch may be what it does not survive
            work()
            return True
    return False
