"""Where cases run: in a supervised worker process, or in this one."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling import raised
from attncheck.properties.check import CheckCase, Setup, declined_for_empty_rows
from attncheck.properties.expectations.source import AUTO, LONG_WAIT, ReferenceOptions
from attncheck.properties.family import CHECKS
from attncheck.properties.selection import VALUES_ONLY, TrialSelection
from attncheck.properties.signature.path import Signature
from attncheck.properties.verdict.result import FATAL, Result, with_configuration
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, Unavailable
from attncheck.reference.family import stored_case
from attncheck.suites.workers import (
    build_locks,
    devices,
    exit_reports,
    kernel_transfer,
    slowness,
    worker,
)
from attncheck.suites.workers.supervised import Supervised
from attncheck.suites.workers.timeouts import TimeoutPolicy

_MOST_REMEMBERED = 1000
# No fault raises these signals: a scheduler or a person sends them.
_FROM_OUTSIDE = {signal.SIGTERM, *(getattr(signal, x, None) for x in ("SIGKILL", "SIGHUP"))}
_MOST_EXCUSED_KILLS = 3  # more are no accident: the system may be ending a leak
_FUSED_FAILED = "the fused path crashed or hung"
KILLED = "its worker was killed from outside"
_BUILD_KILLED = "another worker was killed in a build that it may have waited for"


# It hears the result of values that passed, and then the name of each trial that is begun.
Listener = Callable[[Result | str], None]


class InProcess:
    """A runner for debuggers and sanitizers. Nothing is timed, and a crash is the caller's."""

    def __init__(
        self, kernel: Kernel, device: torch.device, options: ReferenceOptions = AUTO
    ) -> None:
        self.kernel, self.device = kernel, device
        self._setup = Setup(kernel, device, options)
        #: Called with each case before it is launched.
        self.note: Callable[[BaseCase], None] = lambda _: None
        self.listener: Listener | None = None

    def start(self) -> None:
        if raised.device_fault(self.device):
            raise Unavailable("an earlier case left the GPU unusable in this process")

    def check(self, case: BaseCase, selection: TrialSelection = VALUES_ONLY) -> Result:
        self.note(case)
        setup = worker.telling(self._setup, self.listener) if self.listener else self._setup
        with devices.current(self.device):
            return worker.check_with_faults(setup, case, selection)

    def signature(self, case: BaseCase) -> Signature | None:
        self.note(case)
        with devices.current(self.device):
            return CHECKS[self.kernel.op].signature(self._setup, case)

    def close(self) -> None:
        pass


class Worker:
    """One process at a time. If it dies or hangs, that is the case's result; another starts."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        timeouts: TimeoutPolicy,
        threads: int,
        check_case: CheckCase | None = None,
        options: ReferenceOptions = AUTO,
    ) -> None:
        gpus = [x for x in dict.fromkeys((device, options.device)) if x and x.type == "cuda"]
        if options.device in gpus:
            options = replace(options, device=torch.device("cuda", len(gpus) - 1))
        self.kernel, self.device, self._timeouts = kernel, device, timeouts
        self.note: Callable[[BaseCase], None] = lambda _: None
        self.listener: Listener | None = None
        #: The cases that the last process has been sent, the latest last.
        self.history: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self.hurried = False
        #: The last case failed, and its process lives on.
        self.may_be_spoiled = False
        self._job = worker.Job(
            name=kernel.name,
            kernel=kernel_transfer.forms_of(kernel),
            device="cuda:0" if device.type == "cuda" else "cpu",
            environment={**os.environ, **devices.pinning(gpus, os.environ)},
            threads=threads,
            options=options,
            check_case=check_case,
        )
        self._process = Supervised(timeouts)
        self._clock = self._process.clock
        self._was_killed = self._must_wait = False
        self._excused_kills = 0
        self._kills, self._kills_read = 0, -math.inf  # the system's, for want of memory, and when

    def start(self) -> None:
        if not self._process.is_started:
            self.history.clear()
            self._process.start(self._job)

    def check(self, case: BaseCase, selection: TrialSelection = VALUES_ONLY) -> Result:
        timeouts = self._timeouts
        self.start()
        limit = timeouts.limit(first_call=not self.history, hurried=self.hurried)
        waits = not self._may_skip_waits(case)
        result = self._undisturbed(case, selection, limit, waits=waits)
        if not waits and (result.kind in FATAL or self._clock.longest > timeouts.timeout):
            return self._with_waits(case, selection, result)
        if self._clock.fused and result.kind in FATAL and not self._job.options.obstacle:
            options = replace(self._job.options, obstacle=_FUSED_FAILED)
            self._job = replace(self._job, options=options)
            return self.check(case, selection)
        if (took := self._clock.longest) > timeouts.timeout and not result.failed:
            result = self._undisturbed(case, selection, timeouts.timeout)
            timeouts.was_late_once |= result.kind not in FATAL
        if result.kind in FATAL and self._clock.undefined:
            self.retire()
            return declined_for_empty_rows(result)
        if result.kind == "hang" and not timeouts.hangs:  # after one that is real, the run is red
            result, took = slowness.as_slow(self.kernel, result, self._seconds, timeouts.timeout), 0
        self.may_be_spoiled = result.failed and self._process.is_started
        if result.kind == "hang":
            timeouts.hangs += 1
        elif waits:
            timeouts.slowest = max(timeouts.slowest, took)
        return result

    def _may_skip_waits(self, case: BaseCase) -> bool:
        """Return whether the host need wait for the GPU only when it reads a result.

        A kernel that can be captured in a graph leaves no work on streams of its own.
        """
        is_ordered = self.device.type == "cuda" and self.kernel.cuda_graphs
        return is_ordered and not (self._must_wait or self.listener) and case.size < LONG_WAIT

    def _with_waits(self, case: BaseCase, selection: TrialSelection, first: Result) -> Result:
        """Run the case again, and all from now on, so that a crash or hang is laid to its call."""
        self._must_wait, history, usual = True, self.history.copy(), self._job.options
        if first.kind not in FATAL:  # it was only slow
            return first if first.failed else self.check(case, selection)
        is_undefined, was_fused = self._clock.undefined, self._clock.fused
        # A fresh process would not yet use the fused screen, which may be what crashed.
        self._job = replace(self._job, options=replace(usual, fuses_after=0))
        again = self.check(case, selection)
        obstacle = self._job.options.obstacle
        self._job = replace(self._job, options=replace(usual, obstacle=obstacle))
        if (
            is_undefined
            or again.status not in ("pass", "uninformative")
            or obstacle != usual.obstacle
        ):
            return again
        self.retire()
        if (
            was_fused
        ):  # if the kernel did it, and does it again, that will be without the fused path
            self._job = replace(self._job, options=replace(usual, obstacle=_FUSED_FAILED))
            return replace(again, retried="it crashed or hung once, beside the fused reference")
        self.history = history  # it does not come back in a fresh process; confirming asks why
        return first

    def _seconds(self, case: BaseCase) -> float | None:
        """Return how long the kernel takes for the case, or None if it is late or does not run."""
        result = self._attempt(case, VALUES_ONLY, self._timeouts.timeout)
        return self._clock.longest if result.kind not in FATAL and result.measurements else None

    def signature(self, case: BaseCase) -> Signature | None:
        """Return the case's signature, or None if the kernel fails, in whatever way."""
        self.start()
        limit = self._timeouts.limit(first_call=not self.history, hurried=False)
        self.note(case)
        self.history.append(str(case))
        try:
            found = self._process.ask(worker.SignatureRequest(case), limit)
        except (EOFError, TimeoutError):
            found = None
        except BaseException:
            self.retire()
            raise
        if isinstance(found, dict):
            return found
        self.retire()  # it may have left the device or its library unusable
        return None

    def held_bytes(self) -> int:
        """Return how much memory the process holds between cases, or 0 if it does not say."""
        self.start()
        try:
            return cast(int, self._process.ask(None, self._timeouts.timeout))
        except (EOFError, TimeoutError):
            self.retire()
            return 0

    def retire(self, seconds: float = 0) -> int | None:
        """End the process, and return its exit status if it ended by itself within that time."""
        self.may_be_spoiled = False
        return self._process.end(seconds)

    def stop(self) -> None:
        """Make this worker's wait raise `Stopped`. Another thread calls it."""
        self._process.stop()

    def close(self) -> None:
        self._process.close()

    def output(self) -> str:
        """Return the end of what the process has printed during the last case."""
        return self._process.output()

    def _undisturbed(
        self, case: BaseCase, selection: TrialSelection, limit: float, *, waits: bool = True
    ) -> Result:
        """Run the case, again if its worker is killed. If that keeps happening, it is a crash."""
        removals = build_locks.removals()
        result = self._attempt(case, selection, limit, waits=waits)
        if result.kind == "error" and build_locks.removals() > removals:
            self.retire()
            limit = self._timeouts.limit(first_call=True, hurried=False)
            result = replace(self._attempt(case, selection, limit), retried=_BUILD_KILLED)
        while self._was_killed and self._excused_kills < _MOST_EXCUSED_KILLS:
            self._excused_kills += 1
            again = self._attempt(
                case, selection, self._timeouts.limit(first_call=True, hurried=False)
            )
            result = again if self._was_killed else replace(again, retried=KILLED)
        return with_configuration(result)

    def _attempt(
        self, case: BaseCase, selection: TrialSelection, limit: float, *, waits: bool = True
    ) -> Result:
        self.start()
        self._was_killed = False
        if time.monotonic() > self._kills_read + 1:  # reading it takes as long as all else here
            self._kills, self._kills_read = exit_reports.kills_for_memory(), time.monotonic()
        self.note(case)
        self.history.append(str(case))
        self._process.forget_output()
        self._clock.longest, self._clock.trial, self._clock.variant = 0, b"", b""
        self._clock.fused = self._clock.undefined = False
        request = worker.Request(case, selection, bool(self.listener), waits)
        try:
            result = self._process.ask(request, limit, self.listener)
        except TimeoutError:
            inside, failure = bool(self._clock.entered), self._unanswered(case)
            self._process.abort()
            self.retire(seconds=1)
            late = f"A call did not return in {self._timeouts.timeout:g} s."
            stalled = "The worker stalled outside the call."
            message = self._process.with_output(late if inside else stalled)
            return replace(failure, kind="hang", message=message.replace(exit_reports.ABORTED, ""))
        except EOFError:
            status, inside = self.retire(seconds=5), bool(self._clock.entered)
            failure = self._unanswered(case)
            kills, self._kills_read = self._kills, -math.inf
            if status == -signal.SIGKILL and exit_reports.kills_for_memory() > kills:
                who = "kernel" if inside else "harness"
                message = f"the {who} ran out of memory, and the system killed its worker"
                return replace(failure, status="oom", ran_out=who, message=message)
            self._was_killed = status is not None and -status in _FROM_OUTSIDE
            side = "after" if self._clock.longest else "before"
            how = exit_reports.described(status) + ("" if inside else f" {side} the call")
            message = self._process.with_output(f"The worker {how}.")
            return replace(failure, kind="crash", message=message)
        except BaseException:  # or its late answer would be taken for the next case's
            self.retire()
            raise
        if self._clock.fused:  # it left the GPU unusable
            result = replace(self._unanswered(case), kind="crash")
        if isinstance(result, InputError):
            raise result
        if not isinstance(result, Result):
            raise RuntimeError(f"in a worker, on {case}:\n{result}")
        if result.kind == "crash":
            self.retire()
            return replace(result, message=self._process.with_output(result.message))
        return result

    def _unanswered(self, case: BaseCase) -> Result:
        trial, variant = self._clock.trial.decode(), self._clock.variant.decode()
        return Result(
            kernel=self.kernel.name,
            case=self.kernel.adopt(case),
            status="fail",
            trials=(trial,) if trial else (),
            trial=trial or None,
            variant=stored_case(variant) if variant else None,
        )


Runner = InProcess | Worker
