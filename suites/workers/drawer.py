"""Drawing cases in a process of their own, since many workers take them faster than one thread."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection

from hypothesis import configuration

from attncheck.kernels.contract import Kernel
from attncheck.suites.units import Unit
from attncheck.suites.workers import processes

_AT_ONCE = 30  # units in a message. The pipe holds a few messages, and then the drawer waits

# It gives a kernel's units, but for those whose numbers it is told are done.
Draw = Callable[[Kernel, Collection[int]], Iterator[Unit]]


@contextlib.contextmanager
def drawn_ahead(draw: Draw, kernel: Kernel, done: Collection[int]) -> Iterator[Iterator[Unit]]:
    """Yield the units of `draw`, which must be picklable. Drawing starts at once."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    claims = dataclasses.replace(kernel, function=print, declarations={})  # it is never called
    with ours, tempfile.TemporaryDirectory(prefix="attncheck-") as home:
        with theirs:
            process = processes.start(_serve, draw, claims, done, home, theirs)
        try:
            yield _received(ours, draw, kernel, done)
        finally:
            process.kill()
            processes.exit_status(process, 30)


def _received(
    pipe: Connection, draw: Draw, kernel: Kernel, done: Collection[int]
) -> Iterator[Unit]:
    """Yield what the drawer sends. If it ends early, go on here, where any error can be raised."""
    given = set(done)
    with contextlib.suppress(EOFError, OSError):
        while some := pipe.recv():
            given.update(unit.number for unit in some)
            yield from some
        return
    yield from draw(kernel, given)


def _serve(draw: Draw, kernel: Kernel, done: Collection[int], home: str, pipe: Connection) -> None:
    configuration.set_hypothesis_home_dir(home)  # or it leaves a cache in the user's folder
    with contextlib.suppress(Exception):
        units = draw(kernel, done)
        while some := [*itertools.islice(units, _AT_ONCE)]:
            pipe.send(some)
        pipe.send([])
    os._exit(0)
