"""Starting worker processes, quickly and without the caller's state.

They are forked from a multiprocessing fork server that has imported torch and touched no device,
so replacing one does not take another import. This module does not import torch itself.
"""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

AVAILABLE = "forkserver" in multiprocessing.get_all_start_methods()

# torch imports the second on its first backward pass, which takes half a second.
_PRELOADED = ["attncheck.suites.workers.worker", "torch.fx.experimental.symbolic_shapes"]
# Starting a process polls all the others, and only one poll can read an exit status.
_LOCK = threading.RLock()


def warm_up() -> None:
    """Start the server, which imports torch while the caller does."""
    if not AVAILABLE:
        return
    from multiprocessing import forkserver, resource_tracker

    with _LOCK:
        multiprocessing.set_forkserver_preload(_PRELOADED)
        resource_tracker.ensure_running()
        # Ctrl-C is the caller's to handle, and the server inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    with _LOCK:
        warm_up()
        process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
        # multiprocessing would run the caller's script again in the worker, which needs none of it.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main
        return process


def exit_status(process: BaseProcess, seconds: float) -> int | None:
    """Return the exit status, negative for a signal, or None if it has not ended in that time."""
    wait([process.sentinel], seconds)
    with _LOCK:
        return process.exitcode
