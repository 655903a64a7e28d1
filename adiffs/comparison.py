"""A kernel's results beside its baseline's: the identical cases, what was lost, what changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from attncheck.adiffs.results import Results, Rows
from attncheck.reference.wording import count
from attncheck.suites.stored_run import namesake

# Two runs with one seed and a time limit end at different cases, so a few may go unrepeated.
LEAST_SHARE_REPEATED = 0.9


class Comparison:
    def __init__(self, baseline: Results, candidate: Results) -> None:
        self.baseline, self.candidate = baseline, candidate
        before, after = _by_case(baseline), _by_case(candidate)
        shared = [case for case in before if case in after]
        #: The rows of the identical cases, on each side.
        self.before = np.array([before[case] for case in shared], np.intp)
        self.after = np.array([after[case] for case in shared], np.intp)
        self._distinct = np.array(list(before.values()), np.intp)

    @cached_property
    def recorded(self) -> dict[str, Rows]:
        """The candidate's cases that each entry accounts for, if the baseline lacked its problem.

        A regression that was recorded also shows in like cases that still pass. So if it is
        common among the cases with its features, it accounts for them all.
        """
        new, found = self.candidate, {}
        for entry in new.entries:
            rows = [each.row for each in new.covered_by(entry) if each.row is not None]
            if rows and not self.baseline.covered_by(entry):
                kinds = [*new.dtypes.values(), *new.features.values()]
                kinds += [~new.features["causal"], ~new.dtypes["fp32"]]
                alike = np.all([new.tested, *(each for each in kinds if each[rows].all())], 0)
                found[entry.name] = new.under(entry) | (alike & (10 * len(rows) >= alike.sum()))
        return found

    def losses(self) -> Iterator[str]:
        """What the baseline tested and the candidate did not."""
        old, new = self.baseline, self.candidate
        was, now = old.tested[self.before], new.tested[self.after]
        if (lost := self.after[was & ~now]).size:
            statuses = Counter(new.status[lost].tolist())
            became = " and ".join(f"{n:,} {status}" for status, n in statuses.most_common())
            why = next(key[1] for key, _ in new.reasons.most_common() if key[0] in statuses)
            yield f"{count(lost.size, 'case')} no longer tested ({became}): {why}"
        # A call that fails has no tensors, and is reported for its failure.
        ran = new.status[self.after] == "pass"
        for tensor in old.tensors:
            had = old.checked(tensor)[self.before] & old.accurate[self.before]
            # Near the limit of what is informative, a small change of budget tips a case over.
            gone = had & ran & np.isnan(new.number(tensor, "worst"))[self.after]
            blunt = had & ran & ~new.checked(tensor)[self.after]
            if gone.any() or blunt.sum() > (1 - LEAST_SHARE_REPEATED) * had.sum():
                yield f"{tensor} is no longer checked in {count(int(blunt.sum()), 'case')}"
        total = int(old.tested[self._distinct].sum())
        if was.sum() < LEAST_SHARE_REPEATED * total:
            yield (
                f"only {int(was.sum()):,} of the baseline's {count(total, 'case')} were repeated; "
                f"run the candidate with --like {old.runs[0].path}"
            )
        kinds = zip(
            (old.features | old.dtypes).items(), (new.features | new.dtypes).values(), strict=True
        )
        if names := [
            name
            for (name, before), after in kinds
            if (before & old.tested).any() and not (after & new.tested).any()
        ]:
            yield f"no case has {', '.join(names)} any more"

    def changes(self) -> list[str]:
        """How the toolchain, the device and the declared arithmetic differ."""
        old, new = (_setting(each) for each in (self.baseline, self.candidate))
        return [
            f"{name} {old.get(name, 'absent')} to {new.get(name, 'absent')}"
            for name in {**old, **new}
            if old.get(name) != new.get(name)
        ]


def successor(baseline: Results, candidates: Sequence[Results]) -> Results | None:
    """The same kernel on the same architecture, or one that was run `--like` it."""
    here = {x.kernel: x for x in candidates if x.architecture == baseline.architecture}
    if name := namesake(baseline.kernel, here):
        return here[name]
    for name, each in here.items():
        if any(run.about(name).get("like") == baseline.kernel for run in each.runs):
            return each
    return None


def _by_case(results: Results) -> dict[str, int]:
    """Of a case that ran more than once, a run that tested it."""
    order = np.argsort(results.tested, kind="stable").tolist()
    return {results.cases[row]: row for row in order}


def _setting(results: Results) -> dict[str, str]:
    arithmetic = results.runs[0].about(results.kernel).get("arithmetic", {})
    return results.toolchain() | {f"declared {key}": str(x) for key, x in arithmetic.items()}
