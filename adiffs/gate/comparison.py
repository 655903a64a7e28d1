"""A kernel's results beside its baseline's: the identical cases, and what has changed."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from attncheck.adiffs.acceptance import Acceptance
from attncheck.adiffs.entry import Entry
from attncheck.adiffs.gate.declarations import Weakening, weakenings
from attncheck.adiffs.results import ResultTable, Rows
from attncheck.kernels import naming
from attncheck.reference.family import TENSORS
from attncheck.suites import files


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

    def row_before(self, row: int | None) -> int | None:
        """Return the baseline's row for the case in a row of the candidate's, if it has one."""
        return self._rows_before.get(row)

    @cached_property
    def _rows_before(self) -> dict[int | None, int]:
        return dict(zip(self.after.tolist(), self.before.tolist(), strict=True))

    @property
    def budgets(self) -> tuple[int, int]:
        """The versions of the budget, in the baseline and in the candidate."""
        return self.baseline.runs[0].budget, self.candidate.runs[0].budget

    @cached_property
    def baseline_id(self) -> str:
        return files.digest(str(sorted({run.id for run in self.baseline.runs})))[:12]

    @cached_property
    def acceptances(self) -> list[Acceptance]:
        new = self.candidate
        return [x for x in new.known.accepted if x.applies(new.identity, self.baseline_id)]

    @cached_property
    def weakenings(self) -> list[tuple[Weakening, Acceptance | None]]:
        """Each declaration that is weaker than the baseline's, with what accepts it."""
        return [
            (each, next((x for x in self.acceptances if x.has(each.declares)), None))
            for each in weakenings(self.baseline, self.candidate)
        ]

    def changes(self) -> list[str]:
        """Return how the toolchain, the device and the declarations differ."""
        old, new = (_setting(each) for each in (self.baseline, self.candidate))
        return [
            f"{name} {old.get(name, 'absent')} to {new.get(name, 'absent')}"
            for name in {**old, **new}
            if old.get(name) != new.get(name) and (name in old or not name.startswith("declared"))
        ]

    def changed(self) -> str:
        changes = self.changes()
        return f"Changed: {'; '.join(changes)}." if changes else "The toolchain is the same."


def compare(
    baselines: Sequence[ResultTable], candidates: Sequence[ResultTable]
) -> list[Comparison]:
    """Pair each baseline with the same kernel on its architecture, and any run `--like` it."""
    found = []
    for architecture in dict.fromkeys(each.architecture for each in baselines):
        olds = [each for each in baselines if each.architecture == architecture]
        news = [each for each in candidates if each.architecture == architecture]
        same = {*naming.pairs([x.identity for x in olds], [x.identity for x in news])}
        for (i, old), (j, new) in itertools.product(enumerate(olds), enumerate(news)):
            has_its_own = any(j == each for _, each in same)
            if (i, j) in same or (not has_its_own and _is_like(new, old)):
                found.append(Comparison(old, new))
    return found


def _is_like(new: ResultTable, old: ResultTable) -> bool:
    place = old.identity.place
    return any(
        x.get("like") == old.kernel and x.get("like_place", place) == place for x in new.abouts
    )


def touched(entry: Entry) -> Sequence[str]:
    """Return the tensors whose errors the problem may raise. Gradients follow the forward pass."""
    if not entry.is_gap and "wrong" not in entry.symptoms:
        return ()
    return TENSORS if {"out", "lse"} & {*entry.tensors} else entry.tensors


def _keys(results: ResultTable) -> list[tuple[str, str]]:
    devices = [str(run.header.get("device_name")) for run in results.runs]
    return [(devices[n], case) for n, case in zip(results.run_numbers, results.cases, strict=True)]


def _by_case(results: ResultTable) -> dict[object, int]:
    """Return the rows by case, and by device and case. Of a case's repeats, a tested one wins."""
    keys, order = _keys(results), np.argsort(results.tested, kind="stable").tolist()
    return {key: row for row in order for key in (keys[row], keys[row][1])}


def _setting(results: ResultTable) -> dict[str, str]:
    about = results.abouts[0]
    declared = about.get("arithmetic", {}) | about.get("declared", {})
    return results.toolchain() | {f"declared {key}": str(x) for key, x in declared.items()}
