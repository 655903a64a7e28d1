"""A call's signature: the paths that it takes through the kernel's own dispatch.

A path is a side of a branch in Python, a GPU kernel, or something that Triton specialises on.
The signature comes from a call of its own, whose results are not judged, so that watching a kernel
can never change a verdict.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch

from attncheck.properties import inputs
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling.call import Call
from attncheck.properties.check import Setup
from attncheck.properties.expectations import memory
from attncheck.properties.selection import TrialSelection
from attncheck.properties.signature import branches, launches
from attncheck.properties.signature.path import Signature
from attncheck.reference.case import Case
from attncheck.reference.errors import Unsupported
from attncheck.reference.noise import Noise, Shape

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
    try:
        return {} if memory.shortage(case, setup.device) else _watched_call(setup, case)
    except (Exception, SystemExit) as error:
        return {} if isinstance(error, Unsupported) or memory.is_out_of_memory(error) else None


def _watched_call(setup: Setup, case: Case) -> Signature:
    kernel, device, _, observer = setup
    # An autotuner must run as it does in a check, also in Triton's interpreter.
    observer = Tuners(observer, device, TrialSelection()).observer
    case, found = kernel.adopt(case), Signature()

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        with launches.of_triton(found), branches.watched(found):
            yield

    # The trace of branches sees one thread, and autograd has another for each GPU.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        call = Call(kernel, inputs.build(case, device, _QuickNoise), observer)
        call.around = watched
        with launches.on_the_gpu(found, device):
            call.forward()
            call.backward()
    if device.type == "cuda":  # a fault must show in this call, also if nothing was profiled
        torch.cuda.synchronize(device)
    return found
