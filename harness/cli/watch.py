"""The `watch` command. It leaves importing torch to the program, which may first set variables."""

import os
import runpy
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from attncheck.cli.options import INTERRUPTED, NOT_TESTED, exit_code
from attncheck.cli.terminal import say
from attncheck.reference.errors import InputError
from attncheck.watching.options import EVERY, MAX_DISK, Options

if TYPE_CHECKING:
    from attncheck.watching.record import Failure
    from attncheck.watching.watch import Watch

SETTINGS = {"allow_interspersed_args": False}  # what follows the script is its own


def watch(
    program: Annotated[
        list[str], Argument(metavar="SCRIPT [ARG]...", help="A Python file, and its arguments.")
    ],
    is_module: Annotated[bool, Option("-m", help="SCRIPT is a module, as with python -m.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new folder in attncheck-runs/.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Only these modules, such as layers.7. Repeatable."),
    ] = None,
    function: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NAME", help="Watch a function of your own too. Repeatable."),
    ] = None,
    every: Annotated[
        int | None,
        Option(metavar="N", help=f"Check each layer's every n-th call. Default: {EVERY}."),
    ] = None,
    rows: Annotated[
        str | None,
        Option(
            metavar="N|all", help="Queries of a head to check. Default: a huge call is sampled."
        ),
    ] = None,
    max_disk: Annotated[
        int | None, Option(metavar="MIB", help=f"For the log and saved calls. Default: {MAX_DISK}.")
    ] = None,
) -> None:
    """Run a Python program, and check the attention calls that it makes.

    The findings go to stderr. If the program fails, its exit code stands.
    """
    import wrapt

    from attncheck.suites.runs.run_folder import fresh_folder
    from attncheck.watching.saving.folder import Folder

    if out and int(os.environ.get("WORLD_SIZE") or 1) > 1:  # as under torchrun
        out /= f"rank-{os.environ.get('RANK')}"
    options = Options.read(out, layer, function, every, rows, max_disk)
    if not is_module and not Path(program[0]).exists():
        remedy = "; leave out the word python" * Path(program[0]).name.startswith("python")
        raise InputError(f"there is no script {program[0]}{remedy}")
    folder = Folder(options.out or fresh_folder(datetime.now(UTC)).absolute(), options.max_disk)
    watches: list[Watch] = []
    process, here, is_running = os.getpid(), Path.cwd(), True

    def announce(failure: "Failure") -> None:
        if len(watches[0].failures) == 1:  # the program may run for days yet
            say(f"attncheck: {failure.report.text.partition(chr(10))[0]}", error=True)

    def start(_: object) -> None:
        from attncheck.watching.watch import Watch

        if is_running:
            watches.append(Watch(options, folder, announce=announce))
            watches[0].start()

    wrapt.register_post_import_hook(start, "torch")
    code, is_running = _run(program, is_module=is_module), False
    if os.getpid() != process:  # a child that the program forked
        raise Exit(code)
    os.chdir(here)
    for each in watches:
        each.stop()
    say(
        repr(watches[0]) if watches else "NOT TESTED: the program did not import torch.", error=True
    )
    if code:
        say(f"The program failed, with exit code {code}.", error=True)
    raise Exit(code or (exit_code(watches[0].report) if watches else NOT_TESTED))


def _run(program: list[str], *, is_module: bool) -> int:
    """Run the program as Python would, and return its exit code."""
    before: Any = sys.argv, sys.path[0], sys.stderr
    sys.argv = [*program]
    sys.path[0] = os.getcwd() if is_module else str(Path(program[0]).resolve().parent)
    try:
        if is_module:
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        traceback.print_exception(error.with_traceback(trace))
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if not getattr(sys.stdout, "closed", True):
            sys.stdout.flush()
        sys.argv, sys.path[0], sys.stderr = before
    return 0
