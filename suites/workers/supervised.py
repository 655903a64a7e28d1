"""One worker process at a time: starting it, asking it, reading its output and ending it."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from typing import Any, NamedTuple

from attncheck.reference.errors import Unavailable
from attncheck.suites.workers import build_locks, exit_reports, processes, worker
from attncheck.suites.workers.timeouts import TICK, Deadline, TimeoutPolicy

_MOST_LOG_BYTES, _TAIL_BYTES = 2**24, 2**14


class Stopped(Exception):
    """The run was interrupted while this thread waited."""


class _Live(NamedTuple):
    process: BaseProcess
    connection: Connection


class Supervised:
    """Its clock and its output outlive the process, so they can be read after a crash."""

    def __init__(self, timeouts: TimeoutPolicy) -> None:
        import fcntl

        self.clock: Any = RawValue(worker.Clock)
        self._timeouts = timeouts
        self._live: _Live | None = None
        self._locks: list[Path] = []  # that it held when it was killed
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # so that emptying it leaves no hole
        self._stopped = False
        self._requests = 0  # sent to this process. An answer carries its request's number

    @property
    def is_started(self) -> bool:
        return self._live is not None

    def start(self, job: worker.Job) -> None:
        """Start a process, and wait until it has loaded the kernel."""
        self._requests = 0
        self.forget_output()
        ours, theirs = multiprocessing.Pipe()
        # As a connection, the log's descriptor is one that multiprocessing can hand over.
        with theirs, Connection(os.dup(self._log.fileno())) as log:
            self.clock.entered, self.clock.compiling = 0, False
            process = processes.start(worker.serve, job, theirs, log, self.clock)
        self._live = _Live(process, ours)
        try:
            problem = self._receive(self._live, None, None)
        except (EOFError, TimeoutError):
            how = exit_reports.described(self.end(seconds=2))
            message = self.with_output(f"its worker {how} while it loaded the kernel")
            raise Unavailable(message) from None
        if problem:
            self.end()
            raise Unavailable(f"its worker could not load it: {problem}")

    def ask(
        self, request: object, limit: float, on_news: Callable[[Any], None] | None = None
    ) -> object:
        """Return its answer. Raise EOFError if it dies, and TimeoutError if it is late."""
        assert self._live is not None
        self._requests += 1
        with contextlib.suppress(ConnectionError):  # the wait will find it dead
            self._live.connection.send((self._requests, request))
        return self._receive(self._live, limit, on_news)

    def abort(self) -> None:
        """Make the process print its stack and exit."""
        if self._live and self._live.process.pid:
            with contextlib.suppress(ProcessLookupError):
                self._locks = build_locks.held_by(self._live.process.pid)
                os.kill(self._live.process.pid, signal.SIGABRT)

    def end(self, seconds: float = 0) -> int | None:
        """End the process, and return its exit status if it ended by itself within that time."""
        if (live := self._live) is None:
            return None
        self._live = None
        status = processes.exit_status(live.process, seconds)
        if status is None:
            self._locks += build_locks.held_by(live.process.pid or 0)
        _kill_with_its_children(live.process)
        processes.exit_status(live.process, 30)  # until then it may hold the GPU's memory
        build_locks.remove(self._locks)
        self._locks = []
        live.connection.close()
        return status

    def stop(self) -> None:
        """Make its wait raise `Stopped`. Another thread calls it."""
        self._stopped = True

    def close(self) -> None:
        self.end()
        self._log.close()

    def output(self) -> str:
        """Return the end of what the process has printed since that was last forgotten."""
        size = os.fstat(self._log.fileno()).st_size
        data = os.pread(self._log.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        return data.decode(errors="replace")

    def forget_output(self) -> None:
        self._log.truncate(0)

    def with_output(self, message: str) -> str:
        return "\n".join([message, *exit_reports.last_words(self.output())])

    def _receive(
        self, live: _Live, limit: float | None, on_news: Callable[[Any], None] | None
    ) -> object:
        deadline = Deadline(live.process.pid or 0, self.clock, limit, self._timeouts.timeout)
        while not (ready := wait([live.connection, live.process.sentinel], TICK)):
            if self._stopped:
                raise Stopped
            if os.fstat(self._log.fileno()).st_size > _MOST_LOG_BYTES:
                self.forget_output()
            if deadline.has_passed():
                raise TimeoutError
        if self._stopped:
            raise Stopped
        if live.connection not in ready:
            raise EOFError
        try:
            number, answer = live.connection.recv()
        except OSError:
            raise EOFError from None
        if number == worker.NEWS and on_news:
            on_news(answer)
        return answer if number == self._requests else self._receive(live, limit, on_news)


def _kill_with_its_children(process: BaseProcess) -> None:
    assert process.pid is not None
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    if processes.exit_status(process, 0) is None:  # it may not have a group of its own yet
        process.kill()
