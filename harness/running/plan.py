"""From a user's arguments to what will run on each architecture. Nothing is written here."""

import dataclasses
import math
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from attncheck.adiffs.folders import Adiffs
from attncheck.kernels import registry
from attncheck.kernels.architecture import architecture
from attncheck.kernels.contract import Function, Kernel
from attncheck.properties import trials
from attncheck.properties.expectations import memory
from attncheck.properties.expectations.cache import ROOM, ExpectationCache
from attncheck.properties.expectations.source import PATHS, ReferenceOptions
from attncheck.properties.selection import DRAWN_TRIALS
from attncheck.reference.base_case import BaseCase
from attncheck.reference.budget import BUDGET_VERSION
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, about
from attncheck.reference.fields import Reader, choice, flag, integer
from attncheck.running.kernel_record import record_of_kernel
from attncheck.running.known import KnownHere
from attncheck.suites import units
from attncheck.suites.combinations import Combinations, possible_labels
from attncheck.suites.drawing import stream
from attncheck.suites.fitting import fitted
from attncheck.suites.runs.repeat import Earlier, Repetition, Trials
from attncheck.suites.search.checker import Checker
from attncheck.suites.search.tally import Tally
from attncheck.suites.steering.feedback import Feedback
from attncheck.suites.steering.steering import FEWEST_CASES, Steering
from attncheck.suites.suite import UNLIMITED, Suite, load, read_seconds, shipped
from attncheck.suites.units import Unit
from attncheck.suites.workers import devices, drawer, processes
from attncheck.suites.workers.runners import InProcess, Runner, Worker
from attncheck.suites.workers.timeouts import TimeoutPolicy

_MANY_WORKERS, _MANY_CASES = 3, 1000  # from which cases are drawn in a process of their own
_WORKERS_FOR_A_DRAWER, _MOST_DRAWERS = 6, 4


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `attncheck run`, as they were given. None leaves one to its default."""

    kernels: Sequence[str | Function] = ()
    suite: str | Path | None = None
    device: str | torch.device | None = None
    time: float | None = None
    cases: int | None = None
    seed: int | None = None
    workers: int | None = None  # on each device; 0 is this process
    timeout: float | None = None
    properties: str | Sequence[str] | None = None
    shard: str | None = None
    like: str | Path | None = None
    adiffs: str | Path | None = None
    reference: str | None = None
    reference_device: str | torch.device | None = None
    fail_fast: bool = False
    steer: bool | None = None


class Plan:
    """What will run on the devices of one architecture. Making one checks every argument."""

    def __init__(self, request: Request, group: Sequence[torch.device]) -> None:
        self.request, self.devices, device = request, group, group[0]
        self.seed: int = _read("seed", request.seed, integer(0, 2**63 - 1), 0)
        self.shard = units.Shard() if request.shard is None else units.Shard.parse(request.shard)
        self.workers = _read("workers", request.workers, integer(0, 256), 1) * processes.AVAILABLE
        self.steers: bool = _read("steer", request.steer, flag, True)
        self.reference = read_reference_options(request.reference, request.reference_device)
        self.known = KnownHere(Adiffs(Path(request.adiffs) if request.adiffs else None), device)
        if request.like is not None and request.suite is not None:
            raise InputError("--like gives the cases, so leave out the suite")
        like = request.like
        self.earlier = None if like is None else Earlier(Path(like), architecture(device))
        self.suite, self._most_fixed = self._settings(device)
        if self.suite.cases:
            stream.require_possible(self.suite)
        include, room = self.suite.include, self.reference.device or device
        shortages = (isinstance(x, Case) and memory.shortage(x, room) for x in include)
        if include and (first := next(shortages)) and all(shortages):
            raise InputError(f"{self.suite.name}: {include[0]}: {first}")
        given = request.kernels or (self.earlier.addresses() if self.earlier else ())
        kernels = [
            registry.resolve(x, device)
            for x in given or registry.defaults(device, self.suite.draw.schema.op)
        ]
        if not given and self.suite.cases:  # of the defaults, those that the suite is for
            kernels = [x for x in kernels if not stream.mismatch(self.suite, x)] or kernels
        self.kernels = list({kernel.name: kernel for kernel in kernels}.values())
        for kernel in self.kernels:
            trials.exemptions(kernel)
            if not self.suite.serves(kernel.op):
                kernel.require_family(self.suite.draw.schema.op, f"the suite {self.suite.name}")
            if self.suite.cases and kernel.op != self.suite.draw.schema.op:
                stream.require_possible(self.suite.of(kernel.op))
        if self.earlier:
            self.earlier.require_this_checkout(self.kernels)
        self._records: dict[str, dict[str, Any]] = {}
        self._repetitions: dict[str, Repetition] = {}

    def _settings(self, device: torch.device) -> tuple[Suite, int | None]:
        request, is_gpu = self.request, device.type == "cuda"
        if self.earlier:
            name, timeout = f"like {request.like}", self.earlier.timeout
            suite = Suite(name=name, cases=0, draw=Choices(), timeout=timeout, trials=DRAWN_TRIALS)
        else:
            suite = load("smoke" if request.suite is None else request.suite, gpu=is_gpu)
        most = _read("cases", request.cases, integer(0, UNLIMITED), None)
        time = _read("time", request.time, read_seconds, None)
        timeout = _read("timeout", request.timeout, read_seconds, suite.timeout)
        properties = _read("property", request.properties, trials.read_selection, suite.properties)
        changes: dict[str, Any] = {"timeout": timeout, "properties": properties}
        draws = suite.cases or not (self.earlier or suite.include)
        if most is not None or time is not None:  # either one lifts the suite's other limit
            changes["time"] = math.inf if time is None else time
            if draws:
                changes["cases"] = UNLIMITED if most is None else most
        return dataclasses.replace(suite, **changes), None if draws else most or None

    def repetition(self, kernel: Kernel) -> Repetition | None:
        """Return what `--like` gives the kernel."""
        if self.earlier and kernel.name not in self._repetitions:
            record, is_gpu = self._record(kernel), self.devices[0].type == "cuda"
            found = self.earlier.repetition(kernel, record, self.kernels, self.seed, gpu=is_gpu)
            self._repetitions[kernel.name] = found
        return self._repetitions.get(kernel.name)

    def _fixed(self, kernel: Kernel) -> list[tuple[BaseCase, Trials]]:
        if repetition := self.repetition(kernel):
            return list(repetition.cases.items())
        cases = self.suite.of(kernel.op).include
        if self.suite.fit:
            fits = (fitted(kernel, x) if isinstance(x, Case) else x for x in cases)
            cases = (*dict.fromkeys(fits),)
        return [(case, None) for case in cases]

    def units(
        self, kernel: Kernel, done: Container[int] = (), suite: Suite | None = None
    ) -> Iterator[Unit]:
        """Return the kernel's units that are not done. They depend on no result."""
        found = self._draw(kernel, suite or self.suite)(kernel, done=done)
        if not self.earlier:
            return found
        made = dict(self._fixed(kernel))
        return (dataclasses.replace(x, trials=made[x.case]) for x in found)

    def _draw(self, kernel: Kernel, suite: Suite) -> partial[Iterator[Unit]]:
        registry.require_device(kernel, self.devices[0])
        fixed = [case for case, _ in self._fixed(kernel)[: self._most_fixed]]
        return partial(units.units, suite, fixed=fixed, seed=self.seed, shard=self.shard)

    def feedback(self, tally: Tally) -> Feedback | None:
        if not self.steers:
            return None
        # A resumed run and another shard should try other mutations.
        seed = f"{self.seed} {self.shard} {tally.counts.total()}"
        workers = max(1, self.workers * len(self.devices))
        share = dataclasses.replace(self.suite, cases=self.suite.cases // self.shard.count)
        is_long = share.cases >= FEWEST_CASES
        return Feedback(tally, Steering(tally.kernel, share, seed, workers) if is_long else None)

    @contextmanager
    def supply(
        self, kernel: Kernel, done: Collection[int], feedback: Feedback | None = None
    ) -> Iterator[Iterator[Unit]]:
        """Yield the units of a search. Unless it is a shard, later ones replace likely declines."""
        if not (feedback and self.suite.cases and self.shard.count == 1):
            with self._drawn(kernel, done, self.suite) as found:
                yield found
            return
        first = len(self._fixed(kernel))
        left = self.suite.cases - sum(number >= first for number in done)
        with self._drawn(kernel, done, dataclasses.replace(self.suite, cases=UNLIMITED)) as found:
            yield feedback.without_declines(found, left, first + self.suite.cases)

    def _drawn(
        self, kernel: Kernel, done: Collection[int], suite: Suite
    ) -> AbstractContextManager[Iterator[Unit]]:
        """Return the units, drawn in other processes if there are many workers to feed."""
        workers = self.workers * len(self.devices)
        is_few = workers < _MANY_WORKERS or self.suite.cases < _MANY_CASES
        if is_few or kernel.choices.predicates:  # those are code that only a worker may load
            return nullcontext(self.units(kernel, done, suite))
        draw = self._draw(kernel, suite)
        turn = stream.PAGE * kernel.cases_per_shape * self.shard.count
        drawers = min(1 + workers // _WORKERS_FOR_A_DRAWER, _MOST_DRAWERS)
        left_out = drawer.LeftOut(done, len(draw.keywords["fixed"]), turn, drawers)
        return drawer.drawn_ahead(draw, kernel, left_out)

    def runners(self, kernel: Kernel, sharers: int = 1, cache: Path | None = None) -> list[Runner]:
        """Return the kernel's runners. `sharers` counts the processes that divide the CPU."""
        options = dataclasses.replace(self.reference, screens_from=0)
        places = [*self.devices] * self.workers
        if cache:
            room = ROOM * self._is_followed_by_its_like(kernel)
            options = dataclasses.replace(options, cache=ExpectationCache(cache, room))
        if not self.workers:
            return [InProcess(kernel, self.devices[0], options)]
        timeouts = TimeoutPolicy(self.suite.timeout)
        threads = max(1, torch.get_num_threads() // (len(places) * sharers))
        return [Worker(kernel, device, timeouts, threads, options=options) for device in places]

    def _is_followed_by_its_like(self, kernel: Kernel) -> bool:
        """Return whether a later kernel will want some of the same expectations."""
        has_fixed, draw = bool(self.earlier or self.suite.include), self.suite.draw
        return any(
            each.op == kernel.op == draw.schema.op
            and each.arithmetic == kernel.arithmetic
            and (has_fixed or (draw & each.choices).allowed == (draw & kernel.choices).allowed)
            for each in self.kernels[self.kernels.index(kernel) + 1 :]
        )

    def tally(self, kernel: Kernel) -> Tally:
        least, fixed = self._least(kernel), self._most_fixed
        return Tally(
            kernel,
            Combinations(self._labels(kernel)),
            asked=self.suite.properties or (),
            by_suite=self.request.properties is None,
            least=least and (least if self.shard.count == 1 else 1),  # the gate adds shards up
            left_out=max(0, len(self._fixed(kernel)) - fixed) if fixed else 0,
        )

    def checker(self, tally: Tally, on_progress: Callable[[], None] = lambda: None) -> Checker:
        mark = partial(self.known.mark, tally.kernel)
        expects_trouble = partial(self.known.expects_trouble, tally.kernel)
        return Checker(tally, self.suite.of(tally.kernel.op), mark, on_progress, expects_trouble)

    @property
    def must_complete(self) -> bool:
        """Whether it is a shard of a number of cases that the user set."""
        is_set = self.request.cases is not None or self.suite.name not in shipped()
        return self.shard.count > 1 and is_set

    def _labels(self, kernel: Kernel) -> list[str]:
        return possible_labels(self.suite.of(kernel.op).draw & kernel.choices)

    @property
    def _suite_digest(self) -> str:
        return "+".join(self.suite.of(op).digest for op in sorted({x.op for x in self.kernels}))

    def header(self) -> dict[str, Any]:
        """Return the contents of `run.json`."""
        device, request = self.devices[0], self.request
        return {
            "suite": self.suite.name,
            "suite_digest": self.earlier.digest if self.earlier else self._suite_digest,
            "like": request.like and str(request.like),
            "seed": self.seed,
            "cases": request.cases,
            "time": request.time,
            "timeout": self.suite.timeout,
            "properties": self.suite.properties and list(self.suite.properties),
            "properties_by_suite": request.properties is None,
            "workers": request.workers,
            "adiffs": request.adiffs and str(request.adiffs),
            "reference": self.reference.path,
            "reference_device": self.reference.device and str(self.reference.device),
            "steer": self.steers,
            "shard": request.shard and [self.shard.index, self.shard.count],
            "budget": BUDGET_VERSION,
            "folder": str(Path.cwd()),
            "device": str(device),
            "devices": [str(each) for each in self.devices],
            "device_name": " and ".join(sorted({*map(devices.name, self.devices)})),
            "architecture": architecture(device),
            "versions": devices.versions(device),
            "kernels": {kernel.name: self._about(kernel) for kernel in self.kernels},
        }

    def _about(self, kernel: Kernel) -> dict[str, Any]:
        repetition = self.repetition(kernel)
        follows = repetition.follows if repetition else None
        return self._record(kernel) | {
            "features": self._labels(kernel),
            "entries": {each.name: each.extent for each in self.known.entries(kernel)},
            "least_tested": self._least(kernel),
            "like": follows and follows.name,
            "like_place": follows and follows.identity.place,
            "undrawn": repetition and repetition.undrawn,
        }

    def _record(self, kernel: Kernel) -> dict[str, Any]:
        if kernel.name not in self._records:
            self._records[kernel.name] = record_of_kernel(kernel)
        return self._records[kernel.name]

    def _least(self, kernel: Kernel) -> int | None:
        follows = (repetition := self.repetition(kernel)) and repetition.follows
        return follows.about.get("least_tested") if follows else self.suite.least_tested


def plans(request: Request) -> list[Plan]:
    groups = devices.resolve_all(request.device)
    if request.workers == 0 and sum(map(len, groups)) > 1:
        raise InputError("a run in this process can use only one device")
    return [Plan(request, group) for group in groups]


def read_reference_options(path: str | None, device: str | torch.device | None) -> ReferenceOptions:
    return ReferenceOptions(
        _read("reference", path, choice(*PATHS), "auto"),
        _read("reference device", device, lambda given: devices.resolve(str(given)), None),
    )


def _read(name: str, value: object, reader: Reader, default: Any) -> Any:
    with about(name):
        return default if value is None else reader(value)
