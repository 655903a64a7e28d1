"""The commands `run`, `replay` and `list`. torch is imported inside, behind the status line."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from attncheck.cli.options import INTERRUPTED, AdiffsFolder, exit_code
from attncheck.cli.terminal import say, status
from attncheck.reference.errors import InputError, about
from attncheck.suites.workers import processes
from attncheck.suites.workers.timeouts import DEFAULT_TIMEOUT

DEFAULT_SCRIPT = "reproduce.py"
_KERNEL = "A registered name, file.py:function or module:function."
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU.")
]
Timeout = Annotated[
    float | None, Option(help="Seconds for one call of the kernel, without compiling. Default: 30.")
]
Properties = Annotated[
    list[str] | None,
    Option(
        "--property",
        metavar="NAME",
        help="Only this property or group: see `attncheck list`. Repeatable. Default: all.",
    ),
]
ReferencePath = Annotated[
    str | None, Option(help="plain, fused or auto: fused for large cases on a GPU. Default: auto.")
]
ReferenceDevice = Annotated[
    str | None, Option(help="Where the reference runs. Default: where the kernel does.")
]
InProcess = Annotated[
    bool, Option("--in-process", help="Use no worker, for debuggers and sanitizers.")
]


def run(
    suite: Annotated[
        str | None, Argument(help="A suite's name, or a TOML file. Default: smoke.")
    ] = None,
    kernel: Annotated[
        list[str] | None, Option(help=f"{_KERNEL} Repeatable. Default: ours and sdpa-math.")
    ] = None,
    device: Annotated[
        str | None,
        Option(help="cpu, cuda:N, a list with commas, or all. Default: the first GPU or cpu."),
    ] = None,
    time: Annotated[float | None, Option(help="Seconds for the whole search.")] = None,
    cases: Annotated[int | None, Option(help="Cases to draw for each kernel.")] = None,
    seed: Annotated[int | None, Option(help="Another seed draws other cases. Default: 0.")] = None,
    properties: Properties = None,
    workers: Annotated[int | None, Option(help="Processes on each device. Default: 1.")] = None,
    timeout: Timeout = None,
    in_process: InProcess = False,
    reference: ReferencePath = None,
    reference_device: ReferenceDevice = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run part I of N, counting from 1.")
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="RUN", help="Repeat that run's cases, for the gate.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    fail_fast: Annotated[
        bool, Option("--fail-fast", help="Stop at the first confirmed failure, once it is shrunk.")
    ] = False,
    steer: Annotated[
        bool | None,
        Option(help="Add cases for the kernel's rare paths, and avoid its declines. Default: on."),
    ] = None,
    adiffs: AdiffsFolder = None,
    out: Annotated[
        Path | None, Option(help="The run folder. Default: a new one in attncheck-runs/.")
    ] = None,
) -> None:
    """Fuzz kernels, and shrink what fails."""
    if in_process and workers:
        raise InputError("--in-process uses no worker, so leave out --workers")
    workers = 0 if in_process else workers
    with status("Loading torch") as show:
        if workers != 0:
            processes.warm_up()
        from attncheck.api import request_from
        from attncheck.cli.progress import search_aloud
        from attncheck.running.run import Run

        request = request_from(locals(), kernels=kernel or [], properties=properties or None)
        if resume:
            job = Run.resumed(request, out)
        else:
            job = Run(request, remembers=True)
            job.open_folder(out)
        search_aloud(job, show)
    if folder := job.parts[0].folder:
        out = folder.path
    else:
        say("The run had finished. Only a few of its cases were run again.")
    say(f"\n{job.summary()}\nResults: {out}")
    is_interrupted = not all(tally.done for tally in job.tallies)
    if is_interrupted or job.halt.is_set():
        say(f"To go on: {shlex.join(['attncheck', 'run', '--resume', '--out', str(out)])}")
    if is_interrupted:
        raise Exit(INTERRUPTED)
    raise Exit(exit_code(job.report()))


def replay(
    case: Annotated[list[str], Argument(help="Fields such as seq_q=128 causal=true.")],
    kernel: Annotated[str, Option(help=_KERNEL)],
    device: Device = None,
    properties: Properties = None,
    after: Annotated[
        list[str] | None, Option(metavar="CASE", help="A case to run first. Repeatable.")
    ] = None,
    script: Annotated[
        Path | None,
        Option(
            metavar="[FILE]", help=f"Write a standalone reproducer. Default file: {DEFAULT_SCRIPT}."
        ),
    ] = None,
    time: Annotated[
        float | None, Option(help="Seconds for the trials, after the values. Default: no limit.")
    ] = None,
    timeout: Timeout = None,
    in_process: InProcess = False,
    reference: ReferencePath = None,
    reference_device: ReferenceDevice = None,
) -> None:
    """Run one case and explain the verdict."""
    printed: list[str] = []
    with status("Checking the case") as show:
        if not in_process:
            processes.warm_up()
        from attncheck.cli.progress import replay_aloud
        from attncheck.running import replaying
        from attncheck.running.plan import read_reference_options
        from attncheck.suites.suite import read_seconds

        with about("timeout"):
            seconds = DEFAULT_TIMEOUT if timeout is None else read_seconds(timeout)
        with replay_aloud(show) as listener:
            report = replaying.replay(
                kernel,
                " ".join(case),
                device,
                properties=properties or None,
                after=after or [],
                time=time,
                timeout=None if in_process else seconds,
                script=script,
                options=read_reference_options(reference, reference_device),
                show_output=printed.append,
                listener=listener,
            )
    if output := "".join(printed).rstrip():
        say(output, error=True)
    say(report.text)
    raise Exit(exit_code(report))


def list_all(device: Device = None) -> None:
    """Show the kernels, suites, properties and devices, and why a kernel is unavailable."""
    with status("Loading torch"):
        from attncheck.cli.listing import listing

        page = listing(device)
    say(page)
