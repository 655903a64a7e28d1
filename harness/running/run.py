"""A whole run, from the user's arguments to its report. The command and `check` share it."""

import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast

from attncheck.adiffs.entry import Entry
from attncheck.kernels.architecture import architecture
from attncheck.properties.verdict.result import STATUSES, UNREPEATED, Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, Unavailable
from attncheck.reference.family import parse_case
from attncheck.running import text
from attncheck.running.plan import Plan, Request, plans
from attncheck.running.report import Report, tensors_of
from attncheck.running.resume import (
    Progress,
    completed,
    is_over,
    require_same,
    require_same_results,
    restore,
)
from attncheck.suites.runs.discovery import open_parts
from attncheck.suites.runs.remembered import Remembered
from attncheck.suites.runs.run_folder import RunFolder
from attncheck.suites.runs.stored_run import StoredRun
from attncheck.suites.search.scheduling import Search, side_by_side
from attncheck.suites.search.tally import Tally
from attncheck.suites.units import Unit

_FAILED_FAST = "the run stopped at its first failure"
_SHARD_TIMED_OUT = (
    "time ran out before this shard had run its cases; resume it, or give --time without --cases"
)


class Part:
    """The run on one architecture, whose devices share the suite."""

    def __init__(self, plan: Plan, halt: threading.Event, *, remembers: bool) -> None:
        """`halt` is set at the first failure of a run that fails fast, on any architecture."""
        self._halt = halt
        self.plan, self.device = plan, plan.devices[0]
        self.tallies = [plan.tally(kernel) for kernel in plan.kernels]
        self.folder: RunFolder | None = None
        # Fixed sets of cases stay as they are.
        self._retries = remembers and bool(plan.suite.cases) and plan.shard.index == 1
        self._remembers = remembers
        self._progress = {kernel.name: Progress() for kernel in plan.kernels}
        self._search: Search | None = None
        self._is_stopped = self._is_over = False

    def resume(self, run: StoredRun) -> None:
        """Take up the stored run. Its folder does not change until all is known to be in order."""
        header, mark, digest = self.plan.header(), self.plan.known.mark, run.digest
        require_same(run, header)
        self._progress = restore(run, self.tallies, lambda x, result: mark(x.kernel, result))
        self._is_over = is_over(run, self.plan.request)
        if not self._is_over:
            kept = {key: run.header[key] for key in ("id", "started") if key in run.header}
            self.folder = RunFolder(run.path, kept | header, resume=True)
            if digest != StoredRun.open(run.path).digest:
                raise InputError(f"another run was writing to {run.path}; resume it again")
        for tally in self.tallies:
            summary, progress = run.summary(tally.kernel.name), self._progress[tally.kernel.name]
            require_same_results(run, self.plan, tally, progress)
            if self._is_over:
                tally.note, tally.timed_out = summary.get("note"), summary.get("timed_out", False)
            elif summary.get("cut_short"):  # it would be cut short again at once
                progress.seconds = 0
        if self.folder:
            self.folder.write_header()
            for record in run.unconfirmed:
                self.folder.append(record)
            self.folder.tidy()

    def search(self, on_progress: Callable[["Part", Tally], None]) -> None:
        if len(self.tallies) == 1:
            return self._search_all(on_progress, None)
        with tempfile.TemporaryDirectory(prefix="attncheck-", ignore_cleanup_errors=True) as cache:
            return self._search_all(on_progress, Path(cache))

    def _search_all(self, on_progress: Callable[["Part", Tally], None], cache: Path | None) -> None:
        """Search the kernels in turn. Each gets an equal share of the time that is left."""
        total, used = self.plan.suite.time, 0.0
        for number, tally in enumerate(self.tallies):
            share = max((total - used) / (len(self.tallies) - number), total / len(self.tallies))
            started, progress = time.monotonic(), self._progress[tally.kernel.name]
            on_progress(self, tally)
            try:
                if not self._is_over:
                    self._search_one(tally, share, partial(on_progress, self, tally), cache)
            except Unavailable as error:
                tally.note = str(error)
            if self._is_stopped:
                return
            if self._halt.is_set():
                return self._end_early(on_progress)
            if not (tally.counts.total() or tally.note) and self.plan.shard.count > 1:
                tally.note = "there are too few cases for this shard to get one"
            if tally.timed_out and self.plan.must_complete and not tally.cut_short:
                tally.note, tally.cut_short = _SHARD_TIMED_OUT, True
            used += progress.seconds + time.monotonic() - started
            tally.done = True
            on_progress(self, tally)
        if self.folder:
            self.folder.finish({tally.kernel.name: tally.summary() for tally in self.tallies})

    def _end_early(self, on_progress: Callable[["Part", Tally], None]) -> None:
        """Leave the folder unfinished, so that it can be resumed and passes no gate."""
        for tally in (each for each in self.tallies if not each.done):
            tally.note, tally.cut_short, tally.done = _FAILED_FAST, True, True
            on_progress(self, tally)
        if self.folder:
            self.folder.tidy()

    def stop(self) -> None:
        self._is_stopped = True
        if self._search:
            self._search.stop()

    def _search_one(
        self, tally: Tally, seconds: float, on_progress: Callable[[], None], cache: Path | None
    ) -> None:
        plan, kernel, progress = self.plan, tally.kernel, self._progress[tally.kernel.name]
        remembered = Remembered(kernel, plan.suite)

        def on_result(unit: Unit, result: Result) -> None:
            if unit.number is None and not unit.is_steered and result.status == "pass":
                remembered.forget(unit.case)
            if plan.request.fail_fast and (result.failed or (result.known and self.unaccepted())):
                self._halt.set()

        retried = (Unit(None, case) for case in self._failed_before(tally, remembered))
        if feedback := plan.feedback(tally):
            feedback.recall(progress.lessons)
        try:
            with plan.supply(kernel, progress.done, feedback) as units:
                self._search = Search(
                    checker=plan.checker(tally, on_progress),
                    feedback=feedback,
                    units=itertools.chain(retried, units),
                    runners=plan.runners(kernel, cache=cache),
                    folder=self.folder,
                    seconds=seconds,
                    spent=progress.seconds,
                    is_timed=plan.request.time is not None,
                    on_result=on_result,
                    is_halted=self._halt.is_set,
                )
                if self._is_stopped:
                    self._search.stop()
                self._search.run()
        finally:
            for cause in tally.causes if self._remembers else ():
                if cause.example.repeats not in UNREPEATED:
                    remembered.add(cause.example.case)

    def _failed_before(self, tally: Tally, remembered: Remembered) -> Iterator[BaseCase]:
        """Yield the failures that earlier runs left, and the examples of the user's entries."""
        if self._retries:
            done = self._progress[tally.kernel.name].retried
            entries = (each for each in self.plan.known.entries(tally.kernel) if not each.shipped)
            examples = (parse_case(text) for each in entries for text in each.examples)
            cases = dict.fromkeys([*remembered.cases(), *filter(self.plan.suite.admits, examples)])
            yield from (x for x in cases if x not in done and not tally.kernel.choices.refusal(x))

    def known(self) -> list[tuple[Tally, Entry]]:
        pairs = ((x, entry) for x in self.tallies for entry in self.plan.known.entries(x.kernel))
        return [(tally, entry) for tally, entry in pairs if entry.name in tally.known]

    def unaccepted(self) -> list[BaseCase]:
        return [tally.known[entry.name][1] for tally, entry in self.known() if entry.blocks]

    def summary(self) -> str:
        known = [text.known(*each) for each in self.known()]
        return "\n\n".join([*known, text.summary(self.tallies, len(self.unaccepted()))])


class Run:
    """A whole run. Making one checks every argument, so bad input stops it before it writes."""

    def __init__(self, request: Request, *, remembers: bool = False) -> None:
        self.halt = threading.Event()
        self.parts = [Part(plan, self.halt, remembers=remembers) for plan in plans(request)]

    @classmethod
    def resumed(cls, request: Request, path: Path | None) -> "Run":
        """Return the stored run. If there is none, a request that names what to run starts one."""
        if path is None:
            raise InputError("--resume needs the run's folder, as --out")
        if not (path / "run.json").exists():
            if not (request.kernels or request.suite or request.like):
                raise InputError(f"there is no run to resume in {path}")
            run = cls(request, remembers=True)
            if (results := path / "results.jsonl").exists() and not results.stat().st_size:
                results.unlink()  # that run died as it began
            run.open_folder(path)
            return run
        stored = open_parts(path)
        run = cls(completed(request, stored), remembers=True)
        if len(run.parts) != len(stored):
            raise InputError(f"cannot resume {path}: the architectures changed; start a new run")
        by_name = {each.architecture: each for each in stored}
        for part in run.parts:
            try:
                part.resume(by_name.get(architecture(part.device), stored[0]))
            except BaseException:
                run.close()
                raise
        return run

    def open_folder(self, path: Path | None) -> None:
        first, *others = self.parts
        first.folder = RunFolder(path, first.plan.header())
        for part in others:
            place = first.folder.path / f"also-{architecture(part.device)}"
            part.folder = RunFolder(place, part.plan.header())

    @property
    def tallies(self) -> list[Tally]:
        return [tally for part in self.parts for tally in part.tallies]

    def search(self, on_progress: Callable[[Part, Tally], None] = lambda *_: None) -> None:
        lock = threading.Lock()

        def one_at_a_time(part: Part, tally: Tally) -> None:
            with lock:
                on_progress(part, tally)

        def stop() -> None:
            for part in self.parts:
                part.stop()

        try:
            side_by_side([partial(part.search, one_at_a_time) for part in self.parts], stop)
        finally:
            self.close()

    def close(self) -> None:
        for part in self.parts:
            if part.folder:
                part.folder.close()

    def summary(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].summary()
        return "\n\n".join(f"On {architecture(x.device)}:\n{x.summary()}" for x in self.parts)

    def report(self) -> Report:
        found = [(part, x, y) for part in self.parts for x in part.tallies for y in x.causes]
        cases = [cause.example.case for _, _, cause in found]
        cases += [case for part in self.parts for case in part.unaccepted()]
        failures = [text.failure(tally.kernel, cause, part.device) for part, tally, cause in found]
        return Report(
            counts={x: sum(tally.counts[x] for tally in self.tallies) for x in STATUSES},
            failures=cast(list[Case], cases),
            passed=not cases and all(x.counts_as_tested and not x.cut_short for x in self.tallies),
            text="\n\n".join([*failures, self.summary()]),
            tensors=tensors_of(
                [cause.example for _, _, cause in found]
                + [result for tally in self.tallies for result in tally.nearest.values()]
            ),
        )
