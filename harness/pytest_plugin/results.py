"""The pytest plugin, where reports arrive: it writes the run folder, so workers need no disk."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from attncheck.reference.errors import InputError
from attncheck.reference.wording import for_a_log, printable

if TYPE_CHECKING:
    from attncheck.pytest_plugin.session import SessionRun


class RunWriter:
    def __init__(self, out: str | None) -> None:
        self._out = Path(out).resolve() if out else None
        self._home = Path.cwd()  # a test may change it
        self._runs: dict[str, SessionRun] = {}  # by architecture and toolchain
        self._untested: str | None = None  # why some test had no item to run
        self._skipped: dict[str, set[str]] = {}  # items that a mark or a fixture kept from running
        self._lines: list[str] = []
        if self._out and any((self._out / x).exists() for x in ("run.json", "results.jsonl")):
            raise pytest.UsageError(f"{out} already holds a run; choose another folder")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (text := vars(report).pop("attncheck", None)):
            return
        sent = json.loads(text)
        if "untested" in sent:
            self._untested = sent["untested"]
        elif "skipped" in sent:
            self._skipped.setdefault(sent["test"], set()).add(sent["skipped"])
        else:
            try:
                self._run_for(sent["header"]).add(sent)
            except (InputError, OSError) as error:
                pytest.exit(f"attncheck: {error}", pytest.ExitCode.USAGE_ERROR)

    def _run_for(self, header: dict[str, Any]) -> "SessionRun":
        from attncheck.pytest_plugin.session import SessionRun
        from attncheck.suites.runs.run_folder import RunFolder

        if (key := json.dumps([header["architecture"], header["versions"]])) not in self._runs:
            path = self._out
            for first in list(self._runs.values())[:1]:
                path = first.folder.path / f"also-{header['architecture']}-{len(self._runs)}"
            with contextlib.chdir(self._home):
                folder = RunFolder(path, header | {"by": "pytest"})
                folder.path = folder.path.resolve()
            self._runs[key] = SessionRun(folder)
        return self._runs[key]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        skipped = {test: len(items) for test, items in self._skipped.items()}
        for run in self._runs.values():
            summary, lines = run.ending(skipped, self._untested)
            if any(line.startswith("NOT TESTED") for line in lines):
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            if exitstatus in (0, 1) and not (session.shouldfail or session.shouldstop):
                run.folder.finish(summary)
            run.folder.close()
            self._lines += [*lines, f"Results: {run.folder.path}"]
        if skipped and not self._runs:
            self._lines.append("NOT TESTED: every case was skipped, so no run was written")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("attncheck")
            for line in self._lines:
                terminalreporter.line(for_a_log(printable(line)))
