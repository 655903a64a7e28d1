"""Finding the runs that some paths hold."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from attncheck.reference.errors import InputError
from attncheck.suites.runs.header import changed_sources
from attncheck.suites.runs.stored_run import StoredRun

_FILES = ("run.json", "results.jsonl")


def open_runs(paths: Iterable[Path]) -> list[StoredRun]:
    """Open every run at or below the paths, behind links too. A copy of another is left out."""
    seen: set[Path] = set()
    runs: dict[str, StoredRun] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no run folder {path}")
        path = path.parent if path.name in _FILES else path
        if not (folders := [*_run_folders(path, set())] if path.is_dir() else []):
            raise InputError(f"{path} is not a run folder: it has no run.json")
        for folder in (each for each in folders if each.resolve() not in seen):
            seen.add(folder.resolve())
            run = StoredRun.open(folder)
            if (first := runs.setdefault(run.digest, run)) is not run:
                first.copies.append(folder)
    _mark_ambiguous(runs.values())
    return list(runs.values())


def _mark_ambiguous(runs: Iterable[StoredRun]) -> None:
    """Mark the kernels that share a name on one architecture, but neither a file nor its text."""
    named: dict[object, list[tuple[StoredRun, str]]] = {}
    for run in runs:
        for name in run.header["kernels"]:
            named.setdefault((run.architecture, run.identity(name).key), []).append((run, name))
    for kernels in named.values():
        abouts = [run.about(name) for run, name in kernels]
        is_one_file = len({each.get("address") for each in abouts}) == 1
        if not is_one_file and any(
            changed_sources(abouts[0], x, across_machines=True) for x in abouts
        ):
            for run, name in kernels:
                run.ambiguous.add(name)


def open_parts(path: Path) -> list[StoredRun]:
    """Open one run, and its parts on other architectures."""
    others = sorted(file.parent for file in path.glob("also-*/run.json"))
    return [*map(StoredRun.open, (path, *others))]


def _run_folders(folder: Path, walked: set[Path]) -> Iterator[Path]:
    walked.add(real := folder.resolve())
    try:
        entries = sorted(os.scandir(folder), key=lambda each: each.name)
    except OSError as error:
        raise InputError(f"cannot look for runs in {folder}: {error.strerror}") from None
    if any(each.name in _FILES for each in entries):
        yield folder
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            raise InputError(f"the link {entry.path} leads nowhere, so a run may be missing")
        if entry.is_dir():
            target = Path(entry).resolve()
            if target not in walked and not real.is_relative_to(target):
                yield from _run_folders(Path(entry), walked)
