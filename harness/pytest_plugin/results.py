"""The pytest plugin, where reports arrive: it writes the run folder, so workers need no disk."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from attncheck.reference.errors import InputError

if TYPE_CHECKING:
    from attncheck.suites.combinations import Combinations
    from attncheck.suites.runs.run_folder import RunFolder


@dataclass
class _Kernel:
    combinations: "Combinations"
    counts: Counter[str] = field(default_factory=Counter)
    accurate: int = 0
    trials: set[str] = field(default_factory=set)
    asked: set[str] = field(default_factory=set)  # properties that were chosen by name
    planned: dict[str, int] = field(default_factory=dict)  # units, by test
    done: set[tuple[str, int]] = field(default_factory=set)

    @property
    def left(self) -> int:
        return sum(self.planned.values()) - len(self.done)


class RunWriter:
    def __init__(self, out: str | None) -> None:
        self._out = Path(out).resolve() if out else None
        self._home = Path.cwd()  # a test may change it
        # By architecture and toolchain.
        self._runs: dict[str, tuple[RunFolder, dict[str, _Kernel]]] = {}
        self._untested: str | None = None  # why some test had no item to run
        self._lines: list[str] = []
        if self._out and any((self._out / x).exists() for x in ("run.json", "results.jsonl")):
            raise pytest.UsageError(f"{out} already holds a run; choose another folder")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := vars(report).pop("attncheck", None):
            try:
                self._add(json.loads(text))
            except (InputError, OSError) as error:
                pytest.exit(f"attncheck: {error}", pytest.ExitCode.USAGE_ERROR)

    def _add(self, sent: dict[str, Any]) -> None:
        from attncheck.properties.verdict.result import TESTED
        from attncheck.reference.family import stored_case
        from attncheck.suites.combinations import Combinations, labels_of

        if "untested" in sent:
            self._untested = sent["untested"]
            return
        header = sent["header"]
        folder, kernels = self._run_for(header)
        ((name, about),) = header["kernels"].items()
        if name not in kernels:
            kernels[name] = _Kernel(Combinations(about["features"]))
        kernel = kernels[name]
        if sent["test"] not in kernel.planned:
            kernel.planned[sent["test"]] = sent["units"]
            kernel.asked.update(header["properties"] or ())
            suites = dict.fromkeys([*folder.header["suite"].split(" and "), header["suite"]])
            folder.header["kernels"] |= header["kernels"]
            folder.header["suite"] = " and ".join(suites)
            folder.write_header()
        unit = sent["test"], sent["unit"]
        failed = any(x["status"] == "fail" for x in sent["records"])
        if unit in kernel.done and not failed:  # it was run again
            return
        kernel.accurate += sent["accurate"]
        for record in sent["records"]:
            folder.append(record)
            if not record.get("shrunk"):
                status = record["status"]
                kernel.counts[status] += 1
                kernel.done.add(unit)
                kernel.trials.update(record.get("trials", ()))
                if status in TESTED:
                    kernel.combinations.add(labels_of(stored_case(record["case"])))

    def _run_for(self, header: dict[str, Any]) -> "tuple[RunFolder, dict[str, _Kernel]]":
        from attncheck.suites.runs.run_folder import RunFolder

        if (key := json.dumps([header["architecture"], header["versions"]])) not in self._runs:
            path = self._out
            for first, _ in list(self._runs.values())[:1]:
                path = first.path / f"also-{header['architecture']}-{len(self._runs)}"
            with contextlib.chdir(self._home):
                folder = RunFolder(path, header | {"by": "pytest"})
                folder.path = folder.path.resolve()
            self._runs[key] = folder, {}
        return self._runs[key]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        for folder, kernels in self._runs.values():
            from attncheck.properties.selection import unmet
            from attncheck.properties.verdict.tested import why_untested

            summary = {}
            for name, kernel in kernels.items():
                note = f"{kernel.left:,} of its cases have no result" if kernel.left else None
                ending = {"note": note, "cut_short": bool(note)}
                summary[name] = {**kernel.counts, **ending, **kernel.combinations.summary()}
                if note or len(kernel.combinations.labels) > 1:
                    self._lines.append(f"{name}: {note or f'reached {kernel.combinations}'}")
                for untried in () if kernel.left else unmet(sorted(kernel.asked), kernel.trials):
                    self._lines.append(f"NOT TESTED: {untried} was never tried on {name}")
                    session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
                if not kernel.left and why_untested(kernel.counts, kernel.accurate):
                    self._lines.append(f"NOT TESTED: too few cases showed that {name} works")
                    session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            if self._untested:
                summary["another test"] = {"note": self._untested, "cut_short": True}
            # After -x or an interrupt, some kernels may not have been heard of at all.
            if exitstatus in (0, 1) and not (session.shouldfail or session.shouldstop):
                folder.finish(summary)
            folder.close()
            self._lines.append(f"Results: {folder.path}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("attncheck")
            for line in self._lines:
                terminalreporter.line(line)
