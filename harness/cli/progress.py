"""A search or a replay as the command shows it, while it goes on."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from attncheck.cli.terminal import say
from attncheck.properties.verdict.result import Result
from attncheck.running import text
from attncheck.running.run import Part, Run
from attncheck.suites.search.tally import Tally

_PROMPT = 1.0  # seconds. A replay whose trials end sooner prints only its final verdict
_QUIET = 10.0  # seconds between two lines on the trials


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
def replay_aloud(show: Callable[[str | None], None]) -> Iterator[Callable[[Result | str], None]]:
    """Yield a listener that prints the verdict on the values, and the trials, to stderr."""
    timers: list[threading.Timer] = []
    last = time.monotonic()

    def tell(message: str) -> None:
        show(None)
        say(message, error=True)
        show("Making the trials")

    def listen(news: Result | str) -> None:
        nonlocal last
        if isinstance(news, Result):
            last = time.monotonic()
            timers.append(threading.Timer(_PROMPT, tell, [text.first_verdict(news)]))
            timers[-1].start()
            return
        if time.monotonic() - last > _QUIET:
            last = time.monotonic()
            tell(f"Now at the trial {news}")
        show(f"Trial {news}")

    try:
        yield listen
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()


@contextlib.contextmanager
def _stopping_like_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, since Slurm and CI systems stop a job with it."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
