"""`attncheck selftest`."""

import os
from typing import Annotated

from typer import Exit, Option

from attncheck.cli.options import FAILED, INTERRUPTED, PASSED
from attncheck.cli.terminal import say, status
from attncheck.reference.errors import Unavailable, about, unknown
from attncheck.reference.fields import integer, word
from attncheck.suites.workers import processes

_MOST_DEFAULT_WORKERS = 16


def selftest(
    only: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="A planted fault, a sound kernel, faults or sound. Repeatable."
        ),
    ] = None,
    cases: Annotated[int, Option(help="The most for each kernel and rule.")] = 200,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    seeds: Annotated[int, Option(help="How many to run.")] = 1,
    peers: Annotated[bool, Option(help="Run the other projects' rules too.")] = True,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    workers: Annotated[
        int | None, Option(help="Processes. Default: one for each core, up to 16.")
    ] = None,
) -> None:
    """Measure the catch rate on planted faults, and the false alarms on sound kernels."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, _MOST_DEFAULT_WORKERS) if workers is None else workers
    limits = {"cases": (1, 50_000), "seed": (0, 2**62), "seeds": (1, 1000), "workers": (1, 256)}
    for (name, limit), value in zip(limits.items(), (cases, seed, seeds, workers), strict=True):
        with about(name):
            integer(*limit)(value)
    if not processes.AVAILABLE:
        raise Unavailable("selftest needs worker processes, which this system lacks")
    with status("Loading torch") as show:
        processes.warm_up()
        from attncheck.cli import selftest_text
        from attncheck.kernels.faults import PLANTED
        from attncheck.kernels.sound import SOUND
        from attncheck.suites.selftest import OURS, RULES, Selftest
        from attncheck.suites.workers import devices

        known = {"faults": [*PLANTED], "sound": [*SOUND]} | {x: [x] for x in (*PLANTED, *SOUND)}
        for name in (each for each in only or () if word(each) not in known):
            raise unknown("kernel", name, known)
        names = [name for each in only or ("faults", "sound") for name in known[word(each)]]
        test = Selftest(
            names=list(dict.fromkeys(names)),
            rules=RULES if peers else [OURS],
            seeds=range(seed, seed + seeds),
            cases=cases,
            device=devices.resolve(device),
            workers=workers,
        )
        total = len(test.names) * len(test.rules) * seeds
        test.on_outcome = lambda x: show(
            f"{len(test.outcomes):,} of {total:,} searches: {x.kernel}"
        )
        try:
            test.run()
        except KeyboardInterrupt:
            raise Exit(INTERRUPTED) from None
    say(selftest_text.tables(test))
    raise Exit(PASSED if selftest_text.has_passed(test) else FAILED)
