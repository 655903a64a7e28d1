"""The `watch` command. It leaves importing torch to the program, which may first set variables."""

import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from attncheck.cli.options import BAD_INPUT, NOT_TESTED, exit_code
from attncheck.cli.terminal import say
from attncheck.reference.errors import InputError
from attncheck.watching.options import EVERY, MAX_DISK, Options

if TYPE_CHECKING:
    from attncheck.watching.record import Failure
    from attncheck.watching.saving.folder import Folder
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
        Option(
            metavar="MODULE:NAME", help="A function of your own, and any declarations. Repeatable."
        ),
    ] = None,
    every: Annotated[
        int | None,
        Option(metavar="N", help=f"Check one in N of a layer's calls. Default: {EVERY}."),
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
    from attncheck.watching.program import run
    from attncheck.watching.saving.folder import Folder

    if out and int(os.environ.get("WORLD_SIZE") or 1) > 1:  # as under torchrun
        out /= f"rank-{os.environ.get('RANK')}"
    options = Options.read(out, layer, function, every, rows, max_disk)
    if not is_module and not Path(program[0]).exists():
        remedy = "; leave out the word python" * Path(program[0]).name.startswith("python")
        raise InputError(f"there is no script {program[0]}{remedy}")
    folder = Folder(options.out or fresh_folder(datetime.now(UTC)).absolute(), options.max_disk)
    watching = _Watching(options, folder)
    wrapt.register_post_import_hook(watching.start, "torch")
    os._exit = watching.exit_at_once  # type: ignore[assignment]
    raise Exit(watching.finish(run(program, is_module=is_module)))


class _Watching:
    """One program's watch, from its import of torch to its exit."""

    def __init__(self, options: Options, folder: "Folder") -> None:
        self._options, self._folder = options, folder
        self._watch: Watch | None = None
        self._process: int | None = os.getpid()  # None once it is over
        self._here, self._stderr, self._exit = Path.cwd(), sys.stderr, os._exit

    def start(self, torch: object) -> None:
        from attncheck.watching.watch import Watch

        if self._process != os.getpid():
            return
        try:
            self._watch = Watch(self._options, self._folder, announce=self._announce)
        except InputError as error:  # the program would take it for its own
            say(f"error: --function: {error}", error=True)
            self._folder.release()
            self._exit(BAD_INPUT)
        self._watch.start()

    def _announce(self, failure: "Failure") -> None:
        """The program may run for days yet, or be killed."""
        if self._watch and len(self._watch.failures) == 1:
            say(f"attncheck: {failure.report.text.partition(chr(10))[0]}", error=True)
            self._watch.write()

    def exit_at_once(self, status: int) -> None:
        try:
            status = self.finish(status)
        finally:
            self._exit(status)

    def finish(self, code: int) -> int:
        """Print the findings, and return the exit code."""
        if self._process != os.getpid():  # or it is a child that the program forked
            return code
        self._process, sys.stderr = None, self._stderr
        os.chdir(self._here)
        if watch := self._watch:
            watch.stop()
        say(repr(watch) if watch else "NOT TESTED: the program did not import torch.", error=True)
        if code:
            say(f"The program failed, with exit code {code}.", error=True)
        return code or (exit_code(watch.report) if watch else NOT_TESTED)
