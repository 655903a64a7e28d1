"""Checking a recording against the file as it reads, and not as it was meant."""

from collections.abc import Iterable, Iterator

from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.results import ResultTable
from attncheck.adiffs.ruling import rule
from attncheck.reference.wording import count, paragraph

_MOST_SHOWN = 3


def left_out(tables: Iterable[ResultTable], adiffs: Adiffs) -> Iterator[str]:
    """Yield a paragraph for each kernel that would still fail under these files."""
    for results in tables:
        entries = adiffs.of(results.architecture).entries
        by_run = {run: results.entries_for(run, entries) for run in results.runs}
        left = [x for x in results.failures if rule(x.result, by_run[x.run]).outcome != "known"]
        if left:
            title = f"NOT RECORDED {count(len(left), 'failure')}, {results.title}"
            cases = [f"{x.result.title}: {x.result.case}" for x in left[:_MOST_SHOWN]]
            yield paragraph(title, [*cases, "No entry that could be made covers these."])
