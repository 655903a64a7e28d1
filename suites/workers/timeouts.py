"""How long to wait for a call of a kernel, when it may be compiling in a way that we cannot see."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import psutil

DEFAULT_TIMEOUT = 30.0
TICK = 0.1  # how often a deadline is looked at
_AN_HOUR = 3600.0  # even a compiler, an import or the reference may hang
_LONGEST_IDLE = 60.0  # outside a call, where a sound worker is always computing
_GRACE_FACTOR, _LEAST_GRACE = 4, 15.0


@dataclass
class TimeoutPolicy:
    """A late call is given a grace period. If it ends in that, it is timed again, strictly.

    A kernel that has hung and has never needed the grace gets no more of it.
    """

    timeout: float
    slowest: float = 0.0  # of the calls that ended
    hangs: int = 0
    was_late_once: bool = False  # some call was late only the first time

    def limit(self, *, first_call: bool, hurried: bool) -> float:
        """Return a call's seconds. A `hurried` one, while a hang is shrunk, need only be slow."""
        hangs_needed = 1 if self.slowest else 3  # until a call ends, all may have been compiling
        if self.was_late_once or self.hangs < hangs_needed:
            return max(_GRACE_FACTOR * self.timeout, _LEAST_GRACE)
        limit = min(self.timeout, max(0.5, 5 * self.slowest)) if hurried else self.timeout
        return limit + first_call * 2 * self.slowest


class Deadline:
    """The wait for one answer. `limit` is for a call, or None while the kernel is loaded."""

    def __init__(self, pid: int, clock: Any, limit: float | None, timeout: float) -> None:
        self._longest_asleep = max(timeout, _LEAST_GRACE)
        self._pid, self._clock, self._limit = pid, clock, limit
        self._began = self._compiled = self._worked = time.monotonic()
        self._own = 0.0
        self._times: tuple[float, float] | None = None

    def has_passed(self) -> bool:
        """Return whether time is up. A call's starts again whenever a compiler is at work."""
        now, entered = time.monotonic(), self._clock.entered
        if self._limit is None or now - self._began < min(self._limit / 4, 1):
            return now - self._began > _AN_HOUR
        earlier, self._times = self._times, _cpu_times(self._pid)
        own, children = self._times
        has_busy_child = earlier is not None and children > earlier[1] + TICK / 4
        if not entered:
            if own > self._own + 1:  # its watchers alone never use a second
                self._worked, self._own = now, own
            return now - self._worked > _LONGEST_IDLE or now - self._began > _AN_HOUR + self._limit
        if own > self._own + 1 or entered > self._worked:
            self._worked, self._own = now, own
        if (self._clock.compiling or has_busy_child) and now - entered < _AN_HOUR:
            self._compiled = now
        if now - max(self._worked, self._compiled) > self._longest_asleep:
            return True  # the grace is for compiling, and that takes a processor
        return bool(now - max(entered, self._compiled) > self._limit)


def _cpu_times(pid: int) -> tuple[float, float]:
    """Return the CPU time of a process, and of its children such as nvcc, alive or ended."""
    own = children = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for each in (parent, *parent.children(recursive=True)):
            times = each.cpu_times()
            children += times.children_user + times.children_system
            if each is parent:
                own = times.user + times.system
            else:
                children += times.user + times.system
    return own, children
