"""Inside a worker process: it loads one kernel, and checks the cases that it is sent."""

import contextlib
import ctypes
import faulthandler
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import psutil
import torch

from attncheck.properties.calling import raised
from attncheck.properties.check import CheckCase, Setup
from attncheck.properties.expectations.source import ReferenceOptions
from attncheck.properties.family import CHECKS
from attncheck.properties.observer import Observer
from attncheck.properties.selection import TrialSelection
from attncheck.properties.verdict.result import Result, with_configuration
from attncheck.reference.base_case import BaseCase
from attncheck.reference.features.functions.calling import FunctionError
from attncheck.suites.workers import kernel_transfer

# A kernel that is in one of these is compiling, or waiting for another process to.
_COMPILERS = (
    *("triton/compiler/", "triton/backends/nvidia/compiler", "triton/backends/amd/compiler"),
    *("triton/runtime/build", "torch/_dynamo/convert_frame", "torch/_inductor/compile_fx"),
    *("torch/utils/cpp_extension", "flashinfer/jit/", "aiter/jit/core", "jax/_src/compiler"),
    *("cutlass/base_dsl/compiler", "cuda/tile/_compile"),
)
NEWS = -1  # in place of a request's number, on a message that is not yet its answer
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_CACHED_BYTES = 2**31  # more would starve the other workers of a shared GPU


class Clock(ctypes.Structure):
    """A worker's state, in shared memory so that it can be read while it is stuck or dead."""

    _fields_ = (
        ("entered", ctypes.c_double),  # when the call in progress began, or 0 outside the kernel
        ("longest", ctypes.c_double),  # of the finished calls of this case, or 0 before the first
        ("compiling", ctypes.c_bool),
        ("fused", ctypes.c_bool),  # the reference's fused path is at work
        ("undefined", ctypes.c_bool),  # the case has rows that the kernel leaves undefined
        ("trial", ctypes.c_char * 512),  # the one in progress
        ("variant", ctypes.c_char * 2048),  # the case that it runs, if that is another
    )


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    kernel: Sequence[kernel_transfer.Form]
    device: str
    environment: Mapping[str, str]
    threads: int
    options: ReferenceOptions
    check_case: CheckCase | None  # None is that of the kernel's family


class Request(NamedTuple):
    case: BaseCase
    selection: TrialSelection
    is_heard: bool  # the parent listens for news of it
    waits: bool  # for the GPU after each pass


class SignatureRequest(NamedTuple):
    case: BaseCase


def serve(job: Job, connection: Connection, log: Connection, clock: Clock) -> None:
    """Answer each numbered request: a case with its result, and None with the memory held."""
    os.setsid()  # its compilers and other children share its fate
    _end_with_the_parent()
    _dump_no_core()
    _keep_freed_memory()
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    as_text = partial(io.TextIOWrapper, encoding="utf-8", errors="backslashreplace")
    logs = (_Log(each, "w", closefd=False) for each in (1, 2))
    sys.stdout, sys.stderr = (as_text(each, write_through=True) for each in logs)
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(job.environment)
    torch.set_num_threads(job.threads)
    device = torch.device(job.device)
    try:
        kernel = replace(kernel_transfer.load(job.kernel, device), name=job.name)
        torch.zeros(1, device=device)  # a device that does not work is no case's fault
    except Exception as error:
        connection.send((0, f"{type(error).__name__}: {error}".removeprefix("InputError: ")))
        return
    observer = Observer(
        around_pass=partial(_timed, clock),
        on_trial=partial(_announce, clock),
        on_fused=partial(setattr, clock, "fused"),
        on_undefined=partial(setattr, clock, "undefined", True),
    )
    setup = Setup(kernel, device, job.options, observer)
    threading.Thread(target=_watch_for_compilers, args=(clock,), daemon=True).start()
    connection.send((0, None))
    while True:
        try:
            number, request = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            if isinstance(request, SignatureRequest):
                with _without_waiting(setup, clock) as hurried:
                    found = CHECKS[kernel.op].signature(hurried, request.case)
                connection.send((number, found))
            else:
                answer = request and _answer(setup, request, job, connection, clock)
                connection.send((number, answer or _held_bytes(device)))
        except FunctionError as error:
            connection.send((number, error))
        except Exception:
            connection.send((number, traceback.format_exc()))
        if device.type == "cuda" and torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()


def _answer(
    setup: Setup, request: Request, job: Job, connection: Connection, clock: Clock
) -> Result:
    if request.is_heard:
        setup = telling(setup, lambda news: connection.send((NEWS, news)))
    if request.waits:
        return check_with_faults(setup, request.case, request.selection, job.check_case)
    with _without_waiting(setup, clock) as hurried:
        return check_with_faults(hurried, request.case, request.selection, job.check_case)


@contextlib.contextmanager
def _without_waiting(setup: Setup, clock: Clock) -> Iterator[Setup]:
    """A pass may still be running after it has returned, so its time runs until the next begins."""
    observer = setup.observer._replace(around_pass=partial(_restarted, clock), waits=False)
    with _timed(clock):
        yield setup._replace(observer=observer)


def telling(setup: Setup, tell: Callable[[Result | str], None]) -> Setup:
    """Return the setup, made to tell the verdict on the values and each trial that is begun."""

    def on_trial(trial: str | None, variant: BaseCase | None) -> None:
        setup.observer.on_trial(trial, variant)
        if trial and not variant:
            tell(trial)

    return setup._replace(observer=setup.observer._replace(on_compared=tell, on_trial=on_trial))


def _held_bytes(device: torch.device) -> int:
    gc.collect()
    on_the_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    return int(psutil.Process().memory_info().vms) + on_the_gpu


class _Log(io.FileIO):
    def write(self, data: Any) -> int:
        """Write if there is room. A full disk is not the fault of a kernel that prints."""
        with contextlib.suppress(OSError):
            super().write(data)
        return len(data)


def check_with_faults(
    setup: Setup, case: BaseCase, selection: TrialSelection, check_case: CheckCase | None = None
) -> Result:
    """Check a case, and report a fault that leaves the device unusable as a crash."""
    kernel, device = setup.kernel, setup.device
    try:
        result = (check_case or CHECKS[kernel.op].check_case)(setup, case, selection)
        is_settled = result.measurements and not selection.diagnose
        if is_settled and device.type == "cuda" and not setup.observer.waits:
            torch.cuda.synchronize(device)  # a trial may have given up on a call that still runs
        if is_settled or not (fault := raised.device_fault(device)):
            return result
    except RuntimeError:
        if not (fault := raised.device_fault(device)):
            raise
        result = Result(kernel=kernel.name, case=kernel.adopt(case), status="fail")
    # Whichever call happened to come next raised some error of its own, which says less.
    text = f"{fault}\nIt left the GPU unusable in its process."
    crash = replace(result, status="fail", kind="crash", tensor=None, measurements={}, message=text)
    return with_configuration(crash)


def _announce(clock: Clock, trial: str | None, variant: BaseCase | None) -> None:
    text = str(variant or "").encode()
    clock.trial, clock.variant = (trial or "").encode(), text * (len(text) < Clock.variant.size)


@contextlib.contextmanager
def _timed(clock: Clock) -> Iterator[None]:
    clock.entered = time.monotonic()
    try:
        yield
    finally:
        clock.longest = max(clock.longest, time.monotonic() - clock.entered)
        clock.entered, clock.compiling = 0, False


@contextlib.contextmanager
def _restarted(clock: Clock) -> Iterator[None]:
    now = time.monotonic()
    clock.longest = max(clock.longest, now - clock.entered)
    clock.entered, clock.compiling = now, False
    yield


def _watch_for_compilers(clock: Clock) -> None:
    """Mark the clock while a compiler runs. One that keeps the GIL leaves the last mark there."""
    while True:
        time.sleep(0.1)
        if clock.entered and time.monotonic() - clock.entered > 0.1:
            stacks = map(traceback.walk_stack, sys._current_frames().values())
            files = {frame.f_code.co_filename for stack in stacks for frame, _ in stack}
            clock.compiling = any(part in file for file in files for part in _COMPILERS)


def _dump_no_core() -> None:
    """Switch core dumps off, since shrinking one crash would fill the disk."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def _keep_freed_memory() -> None:
    """Stop glibc from giving large tensors back. Paging them in again takes a sixth of the time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def _end_with_the_parent() -> None:
    """Arrange to die with the parent, even after `kill -9`, which closes its end of a pipe."""
    import fcntl

    parent = multiprocessing.parent_process()
    assert parent is not None
    with contextlib.suppress(AttributeError, OSError):  # Linux can do it without the GIL
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        wait([parent.sentinel])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
