"""What counts as tested. Runs, the pytest plugin and the gate all ask here."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from attncheck.properties.verdict.result import TESTED, Result
from attncheck.reference.base_case import DEFAULT_OP
from attncheck.reference.wording import count, listing

FEW = 100  # with fewer tested cases, a run is small
_LEAST_SHARE = 0.1  # of a small run's cases, that must have been tested
_NOT_RUN = {"declined": "declined", "oom": "out of memory", "uninformative": "uninformative"}


def is_accurate(result: Result, *, under_defect: bool) -> bool:
    """Return whether the errors are roundings: it passed, or its own values were only imprecise."""
    is_slight = result.kind == "imprecise" and not result.trial and not under_defect
    return result.status == "pass" or is_slight


def why_untested(counts: Counter[str], accurate: int, least: int | None = None) -> str | None:
    """Return why these results, counted by status, say too little of a kernel; or else None.

    A `least` number of tested cases takes the place of the least share.
    """
    tested = sum(counts[status] for status in TESTED)
    if not tested:
        return "nothing was tested"
    if tested <= counts["oom"]:  # those that are left are the trivial ones
        return f"{count(counts['oom'], 'case')} did not fit in memory, and only {tested:,} did"
    if least and tested < least:
        return f"it needs {count(least, 'tested case')}, and has {tested:,}"
    if not least and tested < min(FEW, _LEAST_SHARE * counts.total()):
        return f"only {tested:,} of {count(counts.total(), 'case')} could be tested"
    if not accurate and not counts["fail"]:
        return "every case hit a known defect, so nothing was shown to work"
    return None


def owed(asked: Sequence[str], untried: Sequence[str], *, by_suite: bool) -> Sequence[str]:
    """Return those of the untried properties for which a kernel counts as not tested.

    A suite serves many kernels, so it is enough that one of its properties applies.
    """
    return () if by_suite and len(untried) < len(asked) else untried


@dataclass(frozen=True, kw_only=True)
class Extent:
    """How far some results reach, for one kernel."""

    counts: Counter[str]  # by status
    tensors: Collection[str]  # that some case checked
    op: str = DEFAULT_OP
    unreached: Sequence[str] = ()  # features and dtypes that it claims, and no tested case had
    exempt: Sequence[str] = ()
    properties: Sequence[str] = ()  # if only these were asked for
    untried: Sequence[str] = ()  # those of them that applied to no case
    untried_promises: Sequence[str] = ()  # declarations that no trial put to the test
    left_out: int = 0  # fixed cases, by `--cases`
    timed_out: bool = False
    retried: int = 0  # cases that were run again after their worker was killed or ran out of memory
    mishaps: int = 0  # calls that failed while they were watched for their paths, and only then

    def reservations(self) -> list[str]:
        """Return a phrase for each way in which a pass says less than it seems to."""
        tested, total = sum(self.counts[status] for status in TESTED), self.counts.total()
        not_run = [
            f"{self.counts[status]:,} of {total:,} {words}"
            for status, words in _NOT_RUN.items()
            if self.counts[status] > (status == "uninformative") * _LEAST_SHARE * total
        ]
        is_narrowed = bool({*self.properties} - {"all"})
        phrases = {
            f"only {count(tested, 'case')}": tested < FEW,
            **dict.fromkeys(not_run, True),
            f"{count(self.left_out, 'fixed case')} left out": self.left_out,
            f"{count(self.retried, 'case')} needed a fresh worker": self.retried,
            f"{count(self.mishaps, 'call')} failed while watched for paths": self.mishaps,
            "time ran out with cases left": self.timed_out,
            "forward only, no gradient checked": not any(x[0] == "d" for x in self.tensors),
            "no final state checked": self.op == "delta_rule" and "final_state" not in self.tensors,
            f"no case with {listing(self.unreached, 'or')}": self.unreached,
            f"exempt from {listing(self.exempt)}": self.exempt,
            f"no property but {listing(self.properties)}": is_narrowed,
            f"{listing(self.untried)} applied to no case": self.untried,
            f"no trial of the declared {listing(self.untried_promises, 'or')}": (
                self.untried_promises and not is_narrowed
            ),
        }
        return [phrase for phrase, holds in phrases.items() if holds]


def reserved(reservations: Iterable[tuple[str, str]]) -> str:
    """Return the end of a verdict's line, from each reservation and what it is about."""
    phrases: dict[str, list[str]] = {}
    for subject, phrase in dict.fromkeys(reservations):
        phrases.setdefault(subject, []).append(phrase)
    subjects: dict[str, list[str]] = {}
    for subject, each in phrases.items():
        subjects.setdefault("; ".join(each), []).append(subject)
    return "".join(f" Warning for {listing(each)}: {text}." for text, each in subjects.items())
