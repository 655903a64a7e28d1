"""The terminal: a status line while it is watched, and text that is printed as it is."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from attncheck.reference.wording import for_a_log, printable

_COLOURS = {
    r"^(FAIL(ED)?|BLOCK(S|ED)|NOT RECORDED|error)\b": "bold red",
    r"^PASS(ED)?\b": "bold green",
    r"^(NOT TESTED|UNFINISHED|KNOWN|ACCEPTED|EXPERIMENTAL|DECLINED|UNINFORMATIVE)\b": "bold yellow",
}


def say(message: str, *, error: bool = False) -> None:
    """Print without markup or wrapping, so that a command can be copied and a name is a name."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    message = for_a_log(printable(message)).encode(encoding, "backslashreplace").decode(encoding)
    styled = Text(message)
    for pattern, style in _COLOURS.items():
        styled.highlight_regex(f"(?m){pattern}", style)
    Console(file=stream, soft_wrap=True, highlight=False).print(styled)


@contextmanager
def status(first: str) -> Iterator[Callable[[str | None], None]]:
    """Show a line on a terminal's stderr. Yield a function that sets it, or clears it for None."""
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        yield lambda _: None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task(first)

    def show(line: str | None) -> None:
        if line is None:
            progress.stop()
        else:
            progress.update(task, description=printable(line))
            progress.start()

    with progress:
        yield show
