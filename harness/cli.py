"""The command line. torch is imported inside the commands, behind the status line."""

import sys
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attncheck import release_commands
from attncheck.options import (
    BAD_INPUT,
    FAILED,
    INTERRUPTED,
    NOT_TESTED,
    PASSED,
    PLAIN,
    AdiffsFolder,
)
from attncheck.reference.errors import InputError, Unavailable
from attncheck.terminal import say, status

if TYPE_CHECKING:
    from attncheck.suites.search import Tally

app = typer.Typer(help="Fuzz attention kernels against a float64 reference.", **PLAIN)

_KERNEL = "A registered name, file.py:function or module:function."
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU.")
]


@app.command()
def run(
    suite: Annotated[
        str | None, typer.Argument(help="A suite's name, or a TOML file. Default: smoke.")
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(help=f"{_KERNEL} Repeatable. Default: ours and sdpa-math.")
    ] = None,
    device: Device = None,
    time: Annotated[float | None, typer.Option(help="Seconds for the whole search.")] = None,
    cases: Annotated[int | None, typer.Option(help="Cases to draw for each kernel.")] = None,
    seed: Annotated[int, typer.Option(help="Another seed draws other cases.")] = 0,
    like: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Repeat that run's cases, for the gate.")
    ] = None,
    adiffs: AdiffsFolder = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. Default: a new one in attncheck-runs/.")
    ] = None,
) -> None:
    """Fuzz kernels, and shrink what fails."""
    with status("Loading torch") as show:
        from attncheck import text
        from attncheck.kernels.architecture import architecture
        from attncheck.run import Run
        from attncheck.suites import devices

        job = Run.plan(
            kernel or [],
            suite,
            device=device,
            time=time,
            cases=cases,
            seed=seed,
            like=like,
            adiffs=adiffs,
        )
        job.open_folder(out)
        assert job.folder is not None
        show(None)
        where = f"{devices.name(job.device)}, {architecture(job.device)}"
        say(f"Suite {job.suite.name} on {job.device} ({where}), seed {job.seed}")

        printed: list[object] = []

        def print_causes(tally: "Tally", *, final: bool) -> None:
            for cause in tally.causes:
                # Each further case can rule out an arithmetic, so advice on those comes last.
                if cause not in printed and (final or not cause.fits):
                    printed.append(cause)
                    show(None)
                    say(f"\n{text.failure(tally.kernel, cause, job.device)}")

        def on_progress(tally: "Tally") -> None:
            print_causes(tally, final=tally.done)
            show(text.progress(tally))

        try:
            job.search(on_progress)
        except KeyboardInterrupt:
            for tally in job.tallies:
                print_causes(tally, final=True)
    say(f"\n{job.summary()}\nResults: {job.folder.path}")
    if not all(tally.done for tally in job.tallies):
        raise typer.Exit(INTERRUPTED)
    report = job.report()
    raise typer.Exit(PASSED if report.passed else FAILED if report.failures else NOT_TESTED)


@app.command()
def replay(
    case: Annotated[list[str], typer.Argument(help="Fields such as seq_q=128 causal=true.")],
    kernel: Annotated[str, typer.Option(help=_KERNEL)],
    device: Device = None,
) -> None:
    """Run one case and explain the verdict."""
    with status("Checking the case"):
        from attncheck.api import CheckFailed, check_case

        try:
            report = check_case(kernel, " ".join(case), device=device)
        except CheckFailed as failure:
            report = failure.report
    say(report.text)
    raise typer.Exit(PASSED if report.passed else FAILED if report.failures else NOT_TESTED)


@app.command("list")
def list_all(device: Device = None) -> None:
    """Show the kernels, suites and devices, and why a kernel is unavailable."""
    with status("Loading torch"):
        from attncheck.listing import listing

        page = listing(device)
    say(page)


app.command()(release_commands.report)
app.command()(release_commands.gate)
app.add_typer(release_commands.adiffs_app, name="adiffs")


def main() -> None:
    from hypothesis.configuration import set_hypothesis_home_dir

    with tempfile.TemporaryDirectory(prefix="attncheck-") as scratch:
        set_hypothesis_home_dir(scratch)  # or it leaves a cache in the user's folder
        try:
            app(prog_name="attncheck")
        except InputError as error:
            say(f"error: {error}", error=True)
            sys.exit(BAD_INPUT)
        except Unavailable as error:
            say(f"NOT TESTED: {error}", error=True)
            sys.exit(NOT_TESTED)
        except OSError as error:
            say(f"error: {error}", error=True)
            sys.exit(NOT_TESTED)
        except Exception:
            # Exit 1 would blame the kernel.
            traceback.print_exc()
            say("error: this is a fault in attncheck, not a verdict on the kernel", error=True)
            sys.exit(NOT_TESTED)
