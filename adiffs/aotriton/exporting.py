"""`adiffs export`: AOTriton's format, for the cases that it can express.

A number there is a tolerance, so only an accuracy gap gets numbers. A defect becomes `NAN`, which
marks the test as an expected failure.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from attncheck.adiffs.aotriton import severity
from attncheck.adiffs.aotriton.importing import suite_path
from attncheck.adiffs.aotriton.lines import TENSORS, Line, identifier
from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs, architecture_name, parse
from attncheck.adiffs.predicate import facts_of
from attncheck.adiffs.results import ResultTable, counted, read_results
from attncheck.adiffs.ruling import rule
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about
from attncheck.reference.family import parse_case, stored_case
from attncheck.reference.wording import count
from attncheck.suites import files
from attncheck.suites.runs.discovery import open_runs
from attncheck.suites.suite import load


def export(sources: Sequence[Path], release: str | None) -> tuple[str, str]:
    """Return the list, and a note on what it leaves out. A source is a run or an adiffs file."""
    lines: list[Line | None] = []
    subjects = set()
    for path in (each for each in sources if each.suffix.lower() == ".toml"):
        subjects.add(name := architecture_name(path.stem))
        lines += _of_file(path, name, release)
    runs = open_runs(each for each in sources if each.suffix.lower() != ".toml")
    for results in read_results(runs, Adiffs()):
        subjects.add(f"{results.kernel} on {results.architecture}")
        lines += _of_results(results)
        release = release or results.abouts[0].get("versions", {}).get("aotriton")
    if len(subjects) > 1:
        raise InputError(
            f"a list is for one kernel and GPU, and these are {', '.join(sorted(subjects))}"
        )
    by_test: dict[str, Line] = {}
    left_out = 0
    for line in filter(None, lines):
        if test := identifier(line.case):
            by_test[test] = _worse(by_test.get(test, line), line)
        else:
            left_out += 1
    written = [text for line in by_test.values() for text in line.written(release)]
    note = (
        f"{count(len(written), 'line')}; {count(left_out, 'case')} cannot be written as a test id."
    )
    if bare := lines.count(None):
        note += f" No entry covers {bare:,} of the suite's cases, such as those that were OOM."
    return "".join(f"{text}\n" for text in written), note


def _of_results(results: ResultTable) -> Iterator[Line | None]:
    """Yield None for a case of another family."""
    errors = {name: results.number(name, "max_abs_error") for name in TENSORS}
    for failure in counted(results.failures):
        if not isinstance(case := failure.result.case, Case):
            yield None
        elif not rule(failure.result, ()).is_slight:
            yield Line(case, "NAN")
        else:
            row = failure.row
            yield _numeric(case, {name: float(x[row]) for name, x in errors.items() if x[row] >= 0})
    for each in map(stored_case, itertools.compress(results.cases, results.status == "oom")):
        yield Line(each, "OOM") if isinstance(each, Case) else None


def _of_file(path: Path, architecture: str, release: str | None) -> Iterator[Line | None]:
    """Yield a line for each example and each case that `import` wrote; None if no entry has it."""
    text = files.read_text(path, "adiffs file")
    with about(str(path)):
        entries: Sequence[Entry] = parse(text, architecture).entries
    if release:
        scoped = [x for x in entries if "aotriton" in x.versions.wanted]
        entries = [x for x in entries if x not in scoped or x.versions.hold({"aotriton": release})]
    elif len({each.versions.wanted.get("aotriton") for each in entries} - {None}) > 1:
        raise InputError(f"{path} is about several releases of AOTriton; choose one with --release")
    suite = suite_path(path.parent, architecture)
    examples = [parse_case(text) for entry in entries for text in entry.examples]
    cases = [each for each in examples if isinstance(each, Case)]
    yield from [None] * (len(examples) - len(cases))
    for case in dict.fromkeys([*cases, *(load(suite).of_attention if suite.exists() else ())]):
        facts = facts_of(case, False)
        near = [x for x in entries if x.when.holds(facts) or str(case) in x.examples]
        if any(not entry.is_gap for entry in near):
            yield Line(case, "NAN")
        elif not near:
            yield None
        else:
            known = {
                name: max(entry.error.get(name, {}).get("absolute", 0) for entry in near)
                for name in TENSORS
            }
            # A gap that is given only in sigmas has no number in this format.
            yield _numeric(case, known) if any(known.values()) else Line(case, "NAN")


def _numeric(case: Case, errors: Mapping[str, float]) -> Line:
    """Return a line. It sets all five limits, so other tensors get what a sound kernel needs."""
    names = TENSORS if case.bias != "none" else TENSORS[:-1]
    return Line(case, {x: errors.get(x) or severity.sound_error(case, x) for x in names})


def _worse(one: Line, other: Line) -> Line:
    if isinstance(one.value, dict) and isinstance(other.value, dict):
        return Line(one.case, {x: max(error, other.value[x]) for x, error in one.value.items()})
    return max(one, other, key=lambda line: (line.value == "NAN", line.value != "OOM"))
