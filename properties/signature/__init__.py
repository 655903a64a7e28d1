"""A call's signature: the paths that it takes through the kernel's own dispatch.

A path is a side of a branch in Python, a GPU kernel, or something that Triton specialises on.
The signature comes from a call of its own, whose results are not judged, so that watching a kernel
can never change a verdict.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from attncheck.properties import inputs
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling.call import Call
from attncheck.properties.check import Setup
from attncheck.properties.expectations import memory
from attncheck.properties.observer import Observer
from attncheck.properties.operators.call import Call as OperatorCall
from attncheck.properties.selection import TrialSelection
from attncheck.properties.signature import branches, launches
from attncheck.properties.signature.path import Signature
from attncheck.reference.case import Case
from attncheck.reference.errors import Unsupported
from attncheck.reference.noise import Noise, Shape

AnyCall = TypeVar("AnyCall", Call, OperatorCall)

_PERIOD = 1021


class _QuickNoise(Noise):
    """It repeats a few normal numbers. Making the case's own takes longer than most kernels do."""

    def normal(self, label: str, shape: Shape) -> torch.Tensor:
        count, start = math.prod(shape), self.pick(label, _PERIOD)
        some = _normal_numbers(self.device)[start : start + _PERIOD]
        return some.repeat(-(-count // _PERIOD))[:count].view(*shape)


@functools.cache
def _normal_numbers(device: torch.device) -> torch.Tensor:
    return Noise(0, device).normal("signature", (2 * _PERIOD,))


def signature_of(setup: Setup, case: Case) -> Signature | None:
    """Call the kernel. The signature is empty if it declines the case, and None if it fails."""

    def call(observer: Observer) -> Call:
        if shortage := memory.shortage(case, setup.device):
            raise Unsupported(shortage)
        problem = inputs.build(setup.kernel.adopt(case), setup.device, _QuickNoise)
        return Call(setup.kernel, problem, observer)

    return watched_call(setup, call, _both_passes)


def _both_passes(call: Call) -> None:
    call.forward()
    call.backward()


def watched_call(
    setup: Setup, prepare: Callable[[Observer], AnyCall], run: Callable[[AnyCall], object]
) -> Signature | None:
    """Return the signature of a call of any family, as `signature_of` does."""
    device, found = setup.device, Signature()

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        with launches.of_triton(found), branches.watched(found):
            yield

    try:
        # The trace of branches sees one thread, and autograd has another for each GPU.
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            # An autotuner must run as it does in a check, also in Triton's interpreter.
            call = prepare(Tuners(setup.observer, device, TrialSelection()).observer)
            call.around = watched
            with launches.on_the_gpu(found, device):
                run(call)
        if device.type == "cuda":  # a fault must show in this call, also if nothing was profiled
            torch.cuda.synchronize(device)
    except (Exception, SystemExit) as error:
        return {} if isinstance(error, Unsupported) or memory.is_out_of_memory(error) else None
    return found
