"""The run that a pytest session makes on one architecture, and whether it did all it collected."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck.properties.selection import unmet
from attncheck.properties.verdict.result import TESTED
from attncheck.properties.verdict.tested import Extent, owed, reserved, why_untested
from attncheck.reference.family import stored_case
from attncheck.reference.wording import count, listing
from attncheck.suites.claims import claims_of, unreached, untried_promises
from attncheck.suites.combinations import Combinations, labels_of
from attncheck.suites.runs.run_folder import RunFolder


@dataclass
class _Test:
    least: int | None  # tested cases that its suite needs
    asked: list[str]  # properties that were chosen by name
    by_suite: bool  # the suite chose them
    counts: Counter[str] = field(default_factory=Counter)
    trials: set[str] = field(default_factory=set)
    done: set[int] = field(default_factory=set)  # units


@dataclass
class _Kernel:
    combinations: Combinations
    tests: dict[str, _Test] = field(default_factory=dict)
    accurate: int = 0
    left_out: int = 0  # fixed cases
    kinds: set[str] = field(default_factory=set)  # the features and dtypes of tested cases
    tensors: set[str] = field(default_factory=set)

    @property
    def counts(self) -> Counter[str]:
        return sum((each.counts for each in self.tests.values()), Counter())

    def shortfalls(self) -> Iterator[str]:
        """Yield each reason why it does not count as tested. No test makes up for another."""
        for name, test in self.tests.items():
            if why := why_untested(test.counts, self.accurate, test.least):
                yield f"{name}: {why}"
            elif not test.counts["fail"]:
                missing = owed(test.asked, unmet(test.asked, test.trials), by_suite=test.by_suite)
                yield from (f"{name}: {x} was never tried" for x in missing)

    @property
    def untried(self) -> list[str]:
        return sorted({x for each in self.tests.values() for x in unmet(each.asked, each.trials)})


class SessionRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._kernels: dict[str, _Kernel] = {}
        self._collected: dict[str, int] = {}  # items, by test

    def add(self, sent: dict[str, Any]) -> None:
        """Store what one item sent."""
        header = sent["header"]
        ((name, about),) = header["kernels"].items()
        if name not in self._kernels:
            self._kernels[name] = _Kernel(Combinations(about["features"]))
        kernel = self._kernels[name]
        if sent["test"] not in kernel.tests:
            asked = header["properties"] or [], header["properties_by_suite"]
            kernel.tests[sent["test"]] = _Test(sent["least"], *asked)
            kernel.left_out += sent["left_out"]
            self._collected |= sent["collected"]
            self._note(header, name)
        test = kernel.tests[sent["test"]]
        if sent["unit"] in test.done and all(x["status"] != "fail" for x in sent["records"]):
            return  # it was run again
        kernel.accurate += sent["accurate"]
        for record in sent["records"]:
            self.folder.append(record)
            if record.get("shrunk"):
                continue
            test.counts[record["status"]] += 1
            test.done.add(sent["unit"])
            test.trials.update(record.get("trials", ()))
            if record["status"] in TESTED:
                kernel.combinations.add(labels := labels_of(case := stored_case(record["case"])))
                kernel.kinds |= {*labels, getattr(case, "dtype", "")}
                measured = record.get("measurements", {}).items()
                kernel.tensors.update(tensor for tensor, x in measured if x["informative"])

    def _note(self, header: dict[str, Any], kernel: str) -> None:
        """Add a further test's suite and kernel to the run's header."""
        ours, about = self.folder.header, header["kernels"][kernel]
        leasts = (x.get("least_tested") or 0 for x in (about, ours["kernels"].get(kernel, {})))
        ours["kernels"] |= {kernel: about | {"least_tested": max(leasts) or None}}
        ours["suite"] = " and ".join(
            dict.fromkeys([*ours["suite"].split(" and "), header["suite"]])
        )
        if ours["properties"] != header["properties"]:
            ours["properties"] = None
        self.folder.write_header()

    def ending(
        self, skipped: Mapping[str, int], untested: str | None
    ) -> tuple[dict[str, Any], list[str]]:
        """Return the summary and the lines to print.

        `skipped` counts each test's items that a mark kept from running. `untested` says why some
        test had none to run.
        """
        summary: dict[str, Any] = {}
        lines: list[str] = []
        for name, kernel in self._kernels.items():
            done = (len(x.done) + skipped.get(test, 0) for test, x in kernel.tests.items())
            left = sum(self._collected[test] for test in kernel.tests) - sum(done)
            notes = (
                [f"{left:,} of its cases have no result"] if left > 0 else [*kernel.shortfalls()]
            )
            lines += (f"{'UNFINISHED' if left > 0 else 'NOT TESTED'}: {name}: {x}" for x in notes)
            ending = {
                "note": "; ".join(notes) or None,
                "cut_short": bool(notes),
                "left_out": kernel.left_out,
            }
            summary[name] = {**kernel.counts, **ending, **kernel.combinations.summary()}
            if len(kernel.combinations.labels) > 1:
                lines.append(f"{name}: reached {kernel.combinations}")
            lines += filter(None, [reserved((name, x) for x in self._reservations(name)).strip()])
        ran = {test for kernel in self._kernels.values() for test in kernel.tests}
        absent = [
            x for x, items in self._collected.items() if x not in ran and skipped.get(x, 0) < items
        ]
        if note := untested or (absent and f"{listing(absent)} did not run"):
            summary["another test"] = {"note": note, "cut_short": True}
            lines.append(f"UNFINISHED: {note}")
        if skipped:
            next(iter(summary.values()))["skipped"] = sum(skipped.values())
            cases = count(sum(skipped.values()), "case")
            lines.append(f"Warning: {cases} marked as skipped, in {listing([*skipped])}.")
        return summary, lines

    def _reservations(self, name: str) -> list[str]:
        about, kernel = self.folder.header["kernels"][name], self._kernels[name]
        claims = claims_of(about)
        trials = {x for test in kernel.tests.values() for x in test.trials}
        return Extent(
            counts=kernel.counts,
            tensors=kernel.tensors,
            op=about["op"],
            unreached=unreached(claims, kernel.kinds) if claims else (),
            exempt=about["exempt"],
            left_out=kernel.left_out,
            properties=self.folder.header["properties"] or (),
            untried=kernel.untried,
            untried_promises=untried_promises(about["declared"], about["exempt"], trials),
        ).reservations()
