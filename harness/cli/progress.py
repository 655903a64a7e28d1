"""A search as the command shows it, while it goes on."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from attncheck.cli.terminal import say
from attncheck.running import text
from attncheck.running.run import Part, Run
from attncheck.suites.search.tally import Tally


def search_aloud(job: Run, show: Callable[[str | None], None]) -> None:
    """Print each cause as it is found, and return early on Ctrl-C."""
    printed: list[object] = []

    def print_causes(part: Part, tally: Tally, *, final: bool) -> None:
        for cause in list(tally.causes):
            # Each further case can rule out an arithmetic, so advice on those comes last.
            if cause not in printed and (final or not cause.fits):
                printed.append(cause)
                show(None)
                say(f"\n{text.failure(tally.kernel, cause, part.device)}")

    def on_progress(part: Part, tally: Tally) -> None:
        print_causes(part, tally, final=tally.done)
        show(text.progress(tally))

    show(None)
    for part in job.parts:
        say(text.opening(part.plan))
    try:
        with _stopping_like_ctrl_c():
            job.search(on_progress)
    except KeyboardInterrupt:
        for part in job.parts:
            for tally in part.tallies:
                print_causes(part, tally, final=True)


@contextlib.contextmanager
def _stopping_like_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, since Slurm and CI systems stop a job with it."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
