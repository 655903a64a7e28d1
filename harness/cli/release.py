"""The commands that work on run folders: `report`, `gate` and `adiffs`. None imports torch."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from attncheck.cli.options import FAILED, PASSED, PLAIN, AdiffsFolder
from attncheck.cli.terminal import say, status
from attncheck.reference.errors import InputError, about
from attncheck.reference.fields import choice
from attncheck.reference.wording import count, table
from attncheck.suites.files import save

adiffs_app = Typer(help="Keep the per-architecture files of known problems.", **PLAIN)

Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or folders of them.")]
Baselines = Annotated[
    list[Path] | None, Option(metavar="RUN", help="Earlier runs to compare with. Repeatable.")
]
Required = Annotated[
    list[str] | None,
    Option(
        metavar="ARCH",
        help="An architecture that must have a run. Repeatable. Default: those with a file in "
        "your adiffs folder.",
    ),
]
LeastTested = Annotated[
    int | None,
    Option(
        metavar="N", min=1, help="Cases that each kernel must have tested on each architecture."
    ),
]
Release = Annotated[str | None, Option(help="AOTriton's version, such as 0.11b.")]

_SUFFIXES = {".md": "md", ".json": "json", ".xml": "junit"}


def report(
    runs: Runs,
    form: Annotated[
        str | None,
        Option("--format", help="html, md, json or junit. Default: by --out, else html."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Default: report.html, and standard output for the others.")
    ] = None,
    baseline: Baselines = None,
    adiffs: AdiffsFolder = None,
    require: Required = None,
    least_tested: LeastTested = None,
) -> None:
    """Write an accuracy report, with the gate's verdict. It exits 0 whatever that is."""
    from attncheck.adiffs.folders import Adiffs
    from attncheck.adiffs.gate.verdict import Gate
    from attncheck.adiffs.reports.formats import WRITERS

    with about("--format"):
        form = choice(*WRITERS)(form or _SUFFIXES.get(out.suffix.lower() if out else "", "html"))
    if out is None and form == "html":
        out = Path("report.html")
    _require_one_word_each(runs)
    with status("Reading the runs"):
        verdict = Gate(runs, baseline or [], Adiffs(adiffs), require or [], least_tested)
        text = WRITERS[form](verdict)
    _write(out, text)
    if out:
        say(f"{verdict.conclusion()}\nReport: {out}", error=not out.is_file())


def gate(
    runs: Runs,
    baseline: Baselines = None,
    adiffs: AdiffsFolder = None,
    require: Required = None,
    least_tested: LeastTested = None,
    notes: Annotated[
        Path | None, Option(help='Write the "Known problems" of the release notes here.')
    ] = None,
) -> None:
    """Say whether these runs can ship, and on which architectures."""
    from attncheck.adiffs.audit import audit
    from attncheck.adiffs.folders import Adiffs
    from attncheck.adiffs.gate.verdict import Gate
    from attncheck.adiffs.reports import markdown, summary

    _require_one_word_each(runs)
    with status("Reading the runs"):
        verdict = Gate(runs, baseline or [], Adiffs(adiffs), require or [], least_tested)
    for remark in audit(verdict.adiffs, verdict.results):
        if remark.kind == "fixed" and not remark.entry.shipped:
            say(f"{remark}\n")
    say(str(verdict))
    if notes:
        known, accepted = summary.known_problems(verdict), summary.accepted_changes(verdict)
        architectures = summary.architectures(verdict)
        _write(notes, markdown.release_notes(known, accepted, architectures, verdict.passed))
    raise Exit(PASSED if verdict.passed else FAILED)


@adiffs_app.command()
def record(
    runs: Runs,
    adiffs: Annotated[
        Path | None, Option(metavar="DIR", help="The folder to write to. Default: ./adiffs.")
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="Also record regressions, drift and weaker declarations since."),
    ] = None,
    reason: Annotated[str, Option(help="Why the failures are there, and can ship.")] = "",
    link: Annotated[str, Option(help="An address with more, such as a bug report.")] = "",
    accept_defects: Annotated[
        bool, Option("--accept-defects", help="Record wrong answers, NaN and errors too.")
    ] = False,
    pin: Annotated[
        list[str] | None,
        Option(metavar="LIBRARY", help="Limit new entries to its version. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write nothing.")] = False,
) -> None:
    """Condense new failures into entries. It exits 1 if it left some out."""
    from attncheck.adiffs.recording.record import Recording

    recording = Recording(reason=reason, link=link, accept_defects=accept_defects, pin=pin or [])
    _require_one_word_each(runs)
    with status("Condensing the failures"):
        recording.run(runs, adiffs, dry_run=dry_run, baselines=baseline or [])
    say("\n\n".join(recording.said))
    raise Exit(FAILED if recording.refused else PASSED)


@adiffs_app.command()
def check(
    runs: Annotated[list[Path] | None, Argument(metavar="[RUN]...")] = None,
    adiffs: AdiffsFolder = None,
    strict: Annotated[
        bool, Option("--strict", help="Exit 1 if one of your entries draws a remark.")
    ] = False,
) -> None:
    """Validate the files. With runs, find entries that are fixed, unmatched, loose or overlap."""
    from attncheck.adiffs.audit import audit
    from attncheck.adiffs.folders import Adiffs
    from attncheck.adiffs.results import read_results
    from attncheck.suites.runs.discovery import open_runs

    known = Adiffs(adiffs)
    with status("Reading the runs"):
        remarks = list(audit(known, read_results(open_runs(runs or []), known)))
    rows = [("file", "tier", "gaps", "defects", "")]
    for name, each in known.own.items():
        rows.append((str(known.paths[name]), *each.overview()))
    rows += [(f"shipped {name}", *each.overview()) for name, each in known.shipped.items()]
    ending = f" The runs give {count(len(remarks), 'remark')}." if runs else ""
    say("\n".join([table(rows), *map(str, remarks), f"The files are valid.{ending}"]))
    raise Exit(FAILED if strict and any(not x.entry.shipped for x in remarks) else PASSED)


@adiffs_app.command("import")
def import_lists(
    lists: Annotated[list[Path], Argument(metavar="FILE...", help="Such as gfx942.txt.")],
    out: Annotated[Path, Option(metavar="DIR", help="The adiffs folder to add to.")],
    release: Release = None,
    arch: Annotated[str | None, Option(help="Default: each file's name.")] = None,
    experimental: Annotated[
        bool, Option("--experimental", help="The GPU is experimental in that release.")
    ] = False,
) -> None:
    """Condense AOTriton's lists into entries, and write their cases as a suite."""
    from attncheck.adiffs.aotriton.importing import Import

    job = Import(folder=out, release=release, architecture=arch, experimental=experimental)
    say("\n".join(job.run(lists)))


@adiffs_app.command()
def export(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE...", help="Run folders, or an ARCH.toml file.")
    ],
    out: Annotated[Path | None, Option(help="Default: standard output.")] = None,
    release: Release = None,
) -> None:
    """Write failures in AOTriton's format, for the cases that it can express."""
    from attncheck.adiffs.aotriton import exporting

    text, note = exporting.export(sources, release)
    _write(out, text)
    say(note, error=True)


def _require_one_word_each(runs: list[Path]) -> None:
    """Raise `InputError` if `--baseline` is followed by more than one path.

    In `new/* --baseline old/*`, all but the first of the old runs would pass for new ones.
    """
    for option, _, after in zip(sys.argv, sys.argv[1:], sys.argv[2:], strict=False):
        if option == "--baseline" and Path(after) in runs[1:]:
            raise InputError(
                f"--baseline takes one path, so {after} would be a candidate; repeat the option, "
                "or name the folder that holds the baselines"
            )


def _write(path: Path | None, text: str) -> None:
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
        return
    if path.name in ("run.json", "results.jsonl") or path.suffix.lower() == ".toml":
        raise InputError(f"{path} is the name of a run's or a suite's file; choose another")
    save(path, text)
