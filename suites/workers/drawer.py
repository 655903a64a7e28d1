"""Drawing cases in processes of their own, since many workers take them faster than one thread."""

import contextlib
import dataclasses
import heapq
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Protocol

from hypothesis import configuration

from attncheck.kernels.contract import Kernel
from attncheck.suites.units import Unit
from attncheck.suites.workers import processes

_AT_ONCE = 30  # units in a message. The pipe holds a few messages, and then the drawer waits


class Draw(Protocol):
    def __call__(self, kernel: Kernel, *, done: Container[int]) -> Iterator[Unit]:
        """Yield the kernel's units in order, but for those whose numbers are done."""


@dataclass
class LeftOut:
    """The numbers that one of several drawers leaves out. They take turns by whole pages."""

    done: Collection[int]
    first: int  # the number of the first drawn unit
    turn: int  # units in one
    drawers: int
    index: int = 0
    given: int = -1  # it has given all of its own up to this one

    def __contains__(self, number: object) -> bool:
        assert isinstance(number, int)
        is_its_turn = (number - self.first) // self.turn % self.drawers == self.index
        return not is_its_turn or number <= self.given or number in self.done


@contextlib.contextmanager
def drawn_ahead(draw: Draw, kernel: Kernel, left_out: LeftOut) -> Iterator[Iterator[Unit]]:
    """Yield the units of `draw`, which must be picklable. Drawing starts at once."""
    claims = dataclasses.replace(kernel, function=print, declarations={})  # it is never called
    with contextlib.ExitStack() as stack:
        home, streams = stack.enter_context(tempfile.TemporaryDirectory(prefix="attncheck-")), []
        for index in range(left_out.drawers):
            its = dataclasses.replace(left_out, index=index)
            ours, theirs = multiprocessing.Pipe(duplex=False)
            with theirs:
                process = processes.start(_serve, draw, claims, its, home, theirs)
            stack.enter_context(ours)
            stack.callback(processes.exit_status, process, 30)
            stack.callback(process.kill)
            streams.append(_received(ours, draw, kernel, its))
        yield iter(heapq.merge(*streams, key=lambda unit: unit.number or 0))


def _received(pipe: Connection, draw: Draw, kernel: Kernel, left_out: LeftOut) -> Iterator[Unit]:
    """Yield what a drawer sends. If it ends early, go on here, where any error can be raised."""
    with contextlib.suppress(EOFError, OSError):
        while some := pipe.recv():
            left_out.given = some[-1].number
            yield from some
        return
    yield from draw(kernel, done=left_out)


def _serve(draw: Draw, kernel: Kernel, left_out: LeftOut, home: str, pipe: Connection) -> None:
    configuration.set_hypothesis_home_dir(home)  # or it leaves a cache in the user's folder
    with contextlib.suppress(Exception):
        units = draw(kernel, done=left_out)
        while some := [*itertools.islice(units, _AT_ONCE)]:
            pipe.send(some)
        pipe.send([])
    os._exit(0)
