"""A kernel's results beside its baseline's: the identical cases, what was lost, what changed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.results import ResultTable, Rows
from attncheck.reference.family import TENSORS
from attncheck.reference.wording import count
from attncheck.suites.runs.stored_run import namesake

# Two runs with one seed and a time limit end at different cases, so a few may go unrepeated.
LEAST_SHARE_REPEATED = 0.9


class Comparison:
    def __init__(self, baseline: ResultTable, candidate: ResultTable) -> None:
        self.baseline, self.candidate = baseline, candidate
        before = _by_case(baseline)
        # Where the baseline ran a case on several kinds of device, the same kind is its pair.
        rows = (before.get(key, before.get(key[1])) for key in _keys(candidate))
        pairs = [(old, new) for new, old in enumerate(rows) if old is not None]
        #: The rows of the identical cases, on each side.
        self.before, self.after = np.array(pairs, np.intp).reshape(-1, 2).T

    @cached_property
    def recorded(self) -> list[tuple[Entry, Rows]]:
        """The entries whose problem the baseline lacked, with the cases that each accounts for.

        A gap also shows in like cases that still pass. So if it is common among the cases with
        its dtypes, head dims and features, it accounts for them all.
        """
        new, found = self.candidate, []
        for entry in (each for each in new.entries if touched(each)):
            rows = [each.row for each in new.covered_by(entry) if each.row is not None]
            if rows and not self.baseline.covered_by(entry):
                alike = new.tested.copy()
                for each in (*new.features.values(), ~new.features["causal"]):
                    alike &= each | ~each[rows].all()
                for codes, _ in map(new.column, ("dtype", "head_dim")):
                    alike &= np.isin(codes, codes[rows])
                is_common = entry.is_gap and 10 * len(rows) >= alike.sum()
                found.append((entry, new.under(entry) | (alike & is_common)))
        return found

    def losses(self) -> Iterator[str]:
        """Yield a phrase for each thing that the baseline tested and the candidate did not."""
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
        for name in (each for each in old.properties if each not in new.properties):
            if (old.tried([name])[self.before] & ran).any():
                yield f"the {name} property is no longer tried"
        total = len({*itertools.compress(old.cases, old.tested)})
        repeated = len({old.cases[row] for row in self.before[was].tolist()})
        if repeated < LEAST_SHARE_REPEATED * total:
            yield (
                f"only {repeated:,} of the baseline's {count(total, 'case')} were repeated; "
                f"run the candidate with --like {old.runs[0].path}"
            )
        kept = _tested_kinds(new)
        if names := [name for name in _tested_kinds(old) if name not in kept]:
            yield f"no case has {', '.join(names)} any more"

    def changes(self) -> list[str]:
        """Return how the toolchain, the device and the declared arithmetic differ."""
        old, new = (_setting(each) for each in (self.baseline, self.candidate))
        return [
            f"{name} {old.get(name, 'absent')} to {new.get(name, 'absent')}"
            for name in {**old, **new}
            if old.get(name) != new.get(name)
        ]


def successors(baseline: ResultTable, candidates: Sequence[ResultTable]) -> list[ResultTable]:
    """Return the candidates on the baseline's architecture: its kernel, and any run `--like` it."""
    here = {x.kernel: x for x in candidates if x.architecture == baseline.architecture}
    same = namesake(baseline.kernel, here)
    return [
        each
        for name, each in here.items()
        if name == same or any(run.about(name).get("like") == baseline.kernel for run in each.runs)
    ]


def touched(entry: Entry) -> Sequence[str]:
    """Return the tensors whose errors the problem may raise. Gradients follow the forward pass."""
    if not entry.is_gap and "wrong" not in entry.symptoms:
        return ()
    return TENSORS if {"out", "lse"} & {*entry.tensors} else entry.tensors


def _tested_kinds(results: ResultTable) -> list[str]:
    kinds = results.features | results.dtypes
    return [name for name, rows in kinds.items() if (rows & results.tested).any()]


def _keys(results: ResultTable) -> list[tuple[str, str]]:
    devices = [str(run.header.get("device_name")) for run in results.runs]
    return [(devices[n], case) for n, case in zip(results.run_numbers, results.cases, strict=True)]


def _by_case(results: ResultTable) -> dict[object, int]:
    """Return the rows by case, and by device and case. Of a case's repeats, a tested one wins."""
    keys, order = _keys(results), np.argsort(results.tested, kind="stable").tolist()
    return {key: row for row in order for key in (keys[row], keys[row][1])}


def _setting(results: ResultTable) -> dict[str, str]:
    arithmetic = results.runs[0].about(results.kernel).get("arithmetic", {})
    return results.toolchain() | {f"declared {key}": str(x) for key, x in arithmetic.items()}
