"""Running the planted faults and the sound kernels under our checks and under the peers' rules."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from attncheck.kernels import registry
from attncheck.kernels.contract import Kernel
from attncheck.kernels.faults import PLANTED
from attncheck.properties.expectations.source import SEARCHING
from attncheck.properties.verdict.result import TESTED, Result
from attncheck.reference.base_case import DEFAULT_OP
from attncheck.suites import suite, units
from attncheck.suites.search.scheduling import side_by_side
from attncheck.suites.selftest import labels
from attncheck.suites.selftest.peers import PEERS
from attncheck.suites.workers.runners import Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

OURS = "attncheck"
RULES = (OURS, *PEERS)


@dataclass(kw_only=True)
class Outcome:
    """The search of one kernel under one rule and seed. It ends when a planted fault is caught."""

    kernel: str
    rule: str
    seed: int
    cases: int = 0
    tested: int = 0
    failures: int = 0
    first: Result | None = None  # failure
    seconds: float = 0.0
    grade: labels.Grade | None = None  # of our report on a planted fault


@dataclass(kw_only=True)
class Selftest:
    names: Sequence[str]
    rules: Sequence[str]
    seeds: Sequence[int]
    cases: int
    device: torch.device
    workers: int
    on_outcome: Callable[[Outcome], None] = lambda _: None
    outcomes: list[Outcome] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _live: list[Worker] = field(default_factory=list)
    _is_stopped: bool = False

    def run(self) -> None:
        self._suite = suite.load("stress", gpu=self.device.type == "cuda")
        jobs = itertools.product(self.seeds, self.names)
        side_by_side([lambda: self._work(jobs)] * self.workers, self._stop)

    def _stop(self) -> None:
        self._is_stopped = True
        for worker in list(self._live):
            worker.stop()

    def _work(self, jobs: Iterator[tuple[int, str]]) -> None:
        while not self._is_stopped:
            with self._lock:
                if (job := next(jobs, None)) is None:
                    return
            seed, name = job
            module = "faults" if name in PLANTED else "sound"
            kernel = registry.resolve(f"attncheck.kernels.{module}:{name}", self.device)
            drawn = units.units(self._suite, kernel, [], seed, units.Shard())
            rules = self.rules if kernel.op == DEFAULT_OP else [OURS]  # the others are attention's
            copies = itertools.tee(itertools.islice(drawn, self.cases), len(rules))
            for rule, copy in zip(rules, copies, strict=True):
                outcome = Outcome(kernel=name, rule=rule, seed=seed)
                self._search(kernel, copy, outcome)
                with self._lock:
                    self.outcomes.append(outcome)
                    self.on_outcome(outcome)

    def _search(self, kernel: Kernel, drawn: Iterator[units.Unit], outcome: Outcome) -> None:
        """Run the cases in a process of their own, since some faults keep state."""
        check = None
        if peer := PEERS.get(outcome.rule):
            check = peer.check_fault if outcome.kernel in PLANTED else peer.check_case
        timeouts = TimeoutPolicy(self._suite.timeout)
        worker = Worker(kernel, self.device, timeouts, 1, check, SEARCHING)
        self._live.append(worker)
        try:
            worker.start()
            own = self._suite.of(kernel.op)
            started, selection = time.monotonic(), own.selection(is_drawn=True)
            for unit in itertools.takewhile(lambda _: not self._is_stopped, drawn):
                result = worker.check(unit.case, selection=selection)
                outcome.cases += 1
                outcome.tested += result.status in TESTED
                if result.failed:
                    outcome.failures += 1
                    outcome.first = outcome.first or result
                    if outcome.kernel in PLANTED:
                        break
            outcome.seconds = time.monotonic() - started
            if outcome.first and outcome.kernel in PLANTED and not peer:
                further = itertools.chain([unit], itertools.islice(drawn, labels.FURTHER_CASES))
                worker.retire()  # a fault that keeps state would fail its case in another way now
                outcome.grade = labels.graded(worker, own, outcome.first, further)
        finally:
            self._live.remove(worker)
            worker.close()
