"""Running a program in this process, from its start to its exit, as `python` would."""

import atexit
import builtins
import os
import pkgutil
import runpy
import signal
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_INTERRUPTED = 128 + signal.SIGINT


def run(words: list[str], *, is_module: bool) -> int:
    """Return its exit code, once its threads and its `atexit` functions are done too."""
    sys.argv = [*words]
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    code = _exit_code(words[0], main, is_module=is_module)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt:
        code = _INTERRUPTED
    atexit._run_exitfuncs()
    if not getattr(sys.stdout, "closed", True):
        sys.stdout.flush()
    return code


def _exit_code(name: str, main: ModuleType, *, is_module: bool) -> int:
    try:
        _execute(name, main, is_module=is_module)
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _execute(name: str, main: ModuleType, *, is_module: bool) -> None:
    """The public functions of runpy would put the old `__main__` back before those are done."""
    as_main: Any = vars(runpy)["_run_module_as_main"]
    path = str(Path(name).absolute())
    if is_module:
        sys.path[0] = os.getcwd()
        as_main(name)
    elif pkgutil.get_importer(path):  # a folder or an archive
        sys.path[0] = path
        as_main("__main__", alter_argv=False)
    else:
        sys.path[0], loader = str(Path(name).resolve().parent), SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
