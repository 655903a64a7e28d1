"""Failures, verdicts and summaries as plain text."""

import difflib
import shlex
import textwrap
from collections.abc import Sequence

import torch

from attncheck.kernels.contract import Kernel
from attncheck.kernels.keywords import KEYWORDS
from attncheck.properties import precision
from attncheck.properties.causes import Cause
from attncheck.properties.measurement import WORST_LIMIT
from attncheck.properties.result import Result
from attncheck.reference.features import family
from attncheck.reference.fields import TENSORS
from attncheck.suites.search import Tally

_KINDS = {
    "wrong": "wrong result",
    "imprecise": "less accurate than declared",
    "nan": "NaN or infinity",
    "shape": "malformed result",
    "dtype": "malformed result",
    "error": "the kernel raised an error",
}


def failure(kernel: Kernel, cause: Cause, device: torch.device) -> str:
    example = cause.example
    lines = [example.message]
    if cause.fits:
        lines.append(precision.advice(kernel.arithmetic, cause.fits))
    lines.append(
        f"{'Smallest case' if cause.minimal else 'Case (not fully shrunk)'}: {example.case}"
    )
    if kernel.address:
        words = ["attncheck", "replay", str(example.case), "--kernel", kernel.address]
        lines.append(f"Replay: {shlex.join([*words, '--device', str(device)])}")
    else:
        call = f"attncheck.check_case(kernel, {str(example.case)!r}, device={str(device)!r})"
        lines.append(f"Replay: {call}")
    headline = f"FAIL {kernel.name}: {_KINDS[str(example.kind)]}"
    return _paragraph(headline, lines)


def progress(tally: Tally) -> str:
    line = f"{tally.kernel.name}: {tally.tested:,} tested, {tally.counts['fail']:,} failed"
    return f"{line}, shrinking" if tally.shrinking else line


def verdict(kernel: Kernel, result: Result) -> str:
    """One case in full."""
    headline = f"{result.status.upper()} {kernel.name}"
    if result.kind:
        headline += f": {_KINDS[result.kind]}"
    lines = [f"Case: {result.case}", *filter(None, [result.message])]
    lines += [f"Not checked: {name}; {reason}." for name, reason in result.unchecked.items()]
    if result.fits:
        lines.append(precision.advice(kernel.arithmetic, result.fits))
    if result.measurements:
        rows = [("tensor", "worst (limit)", "RMS (limit)", "mean (limit)", "largest error", "")]
        rows += [
            (
                name,
                f"{each.worst:.3g} ({WORST_LIMIT:g})",
                f"{each.rms:.3g} ({each.rms_limit:.2f})",
                f"{each.mean:+.2g} ({each.mean_limit:.2f})",
                f"{each.max_abs_error:.2e}",
                "FAIL" if not each.passed else "ok" if each.informative else "uninformative",
            )
            for name, each in result.measurements.items()
        ]
        lines += ["", "Errors in sigmas, and the largest as a plain number:", table(rows)]
    return _paragraph(headline, lines)


def summary(tallies: Sequence[Tally]) -> str:
    rows = [("kernel", "tested", "failed", "declined", "uninformative", "checked")]
    notes = []
    for tally in tallies:
        counts = tally.counts
        numbers = tally.tested, counts["fail"], counts["declined"], counts["uninformative"]
        checked = " ".join(name for name in TENSORS if tally.tensors[name])
        first, second, third, fourth = (f"{number:,}" for number in numbers)
        rows.append((tally.kernel.name, first, second, third, fourth, checked or "nothing"))
        notes += [f"{tally.kernel.name}: {_features(tally)}"] * bool(tally.tested) + caveats(tally)
    return "\n".join([table(rows), *notes, _conclusion(tallies)])


def _features(tally: Tally) -> str:
    names = sorted(set(map(family, tally.features)))
    return f"tested with {', '.join(names) or 'no optional feature'}"


def caveats(tally: Tally) -> list[str]:
    """What a reader should know before trusting a pass."""
    notes = [tally.note] if tally.note else []
    if oom := tally.counts["oom"]:
        notes.append(f"{_count(oom, 'case')} did not fit in memory")
    if tally.reasons and tally.reasons.total() >= tally.tested:
        notes.append(
            f"most cases were not run, chiefly because: {tally.reasons.most_common()[0][0]}"
        )
    for (name, reason), count in tally.unchecked.most_common():
        if name != "lse" or tally.tensors["lse"]:  # having no LSE at all is ordinary
            notes.append(f"{name} not checked in {_count(count, 'case')}: {reason}")
    for name in tally.kernel.unused_parameters:
        nearest = difflib.get_close_matches(name, KEYWORDS, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        notes.append(f"{name} is not a keyword of the contract, so it kept its default{hint}")
    return [f"{tally.kernel.name}: {note}" for note in notes]


def _conclusion(tallies: Sequence[Tally]) -> str:
    tested = sum(tally.tested for tally in tallies)
    if failed := sum(tally.counts["fail"] for tally in tallies):
        causes = sum(len(tally.causes) for tally in tallies)
        return f"FAILED: {failed:,} of {_count(tested, 'case')}, from {_count(causes, 'cause')}."
    if not all(tally.done for tally in tallies):
        return f"UNFINISHED: no failure in {_count(tested, 'case')}."
    if untested := [tally.kernel.name for tally in tallies if not tally.counts_as_tested]:
        return f"NOT TESTED: {', '.join(untested)}."
    load = max(tally.load for tally in tallies)
    return f"PASSED: {_count(tested, 'case')}; the closest used {load:.0%} of its limit."


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _paragraph(headline: str, lines: Sequence[str]) -> str:
    return headline + "\n" + textwrap.indent("\n".join(lines), "  ")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
