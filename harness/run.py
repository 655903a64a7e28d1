"""A whole run, from the user's arguments to its report. The command and `check` share it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncheck import text
from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import Adiffs
from attncheck.kernels import registry
from attncheck.kernels.architecture import architecture
from attncheck.kernels.contract import Function, Kernel
from attncheck.known import KnownHere
from attncheck.properties import memory
from attncheck.properties.result import STATUSES
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, about
from attncheck.reference.fields import Reader, integer
from attncheck.suites import devices, stream
from attncheck.suites.repeat import Earlier
from attncheck.suites.run_folder import RunFolder
from attncheck.suites.search import Search, Tally
from attncheck.suites.suite import Suite, load, read_seconds


@dataclass
class Run:
    """Making one checks every argument, so that bad input stops it before anything is written."""

    suite: Suite
    device: torch.device
    seed: int
    is_timed: bool
    tallies: list[Tally]
    adiffs: KnownHere
    earlier: Earlier | None
    folder: RunFolder | None = None

    @classmethod
    def plan(
        cls,
        kernels: Sequence[str | Function],
        suite: str | Path | None,
        *,
        device: str | torch.device | None,
        time: float | None,
        cases: int | None,
        seed: int,
        like: Path | None = None,
        adiffs: str | Path | None = None,
    ) -> "Run":
        chosen = devices.resolve(device)
        known = KnownHere(Adiffs(None if adiffs is None else Path(adiffs)), chosen)
        if like is not None and suite is not None:
            raise InputError("--like gives the cases, so leave out the suite")
        earlier = None if like is None else Earlier(like)
        if earlier:
            settings = Suite(name=f"like {like}", cases=0, draw=Choices())
        else:
            settings = load("smoke" if suite is None else suite, gpu=chosen.type == "cuda")
        most = None if cases is None else _read("cases", cases, integer(0, 10**9))
        if time is not None:
            settings = dataclasses.replace(settings, time=_read("time", time, read_seconds))
        if settings.cases or not (earlier or settings.include):
            if most is not None or time is not None:  # the time alone may bound the search
                settings = dataclasses.replace(settings, cases=10**9 if most is None else most)
            most = None  # it limits the fixed cases only where none are drawn
        if settings.cases:
            stream.require_possible(settings)
        if settings.include and all(memory.shortage(case, chosen) for case in settings.include):
            case = settings.include[0]
            raise InputError(f"{settings.name}: {case}: {memory.shortage(case, chosen)}")
        given = kernels or (earlier.kernels() if earlier else registry.defaults(chosen))
        resolved = {each.name: each for each in (registry.resolve(x, chosen) for x in given)}
        tallies = [
            Tally(each, (earlier.cases(name) if earlier else settings.include)[: most or None])
            for name, each in resolved.items()
        ]
        seed = _read("seed", seed, integer(0, 2**63 - 1))
        return cls(settings, chosen, seed, time is not None, tallies, known, earlier)

    def open_folder(self, path: Path | None) -> None:
        header = {
            "suite": self.suite.name,
            "seed": self.seed,
            "device": str(self.device),
            "device_name": devices.name(self.device),
            "architecture": architecture(self.device),
            "versions": devices.versions(self.device),
            "kernels": {
                tally.kernel.name: {
                    "address": tally.kernel.address,
                    "arithmetic": dataclasses.asdict(tally.kernel.arithmetic),
                    "versions": tally.kernel.versions,
                    "like": self.earlier and self.earlier.counterpart(tally.kernel.name),
                }
                for tally in self.tallies
            },
        }
        self.folder = RunFolder(path, header)

    def search(self, on_progress: Callable[[Tally], None] = lambda _: None) -> None:
        search = Search(
            self.suite,
            self.device,
            self.seed,
            self.is_timed,
            self.folder,
            on_progress,
            self.adiffs.mark,
        )
        search.run(self.tallies)
        if self.folder:
            self.folder.finish({tally.kernel.name: _summary(tally) for tally in self.tallies})

    def known(self) -> list[str]:
        return [text.known(*each) for each in self._known()]

    def _known(self) -> list[tuple[Kernel, Entry, list[Case]]]:
        return [
            (tally.kernel, entry, tally.known[entry.name])
            for tally in self.tallies
            for entry in self.adiffs.entries(tally.kernel)
            if entry.name in tally.known
        ]

    def _unaccepted(self) -> list[Case]:
        return [cases[0] for _, entry, cases in self._known() if entry.blocks]

    def summary(self) -> str:
        return "\n\n".join([*self.known(), text.summary(self.tallies, len(self._unaccepted()))])

    def report(self) -> "Report":
        failures = [
            text.failure(tally.kernel, cause, self.device)
            for tally in self.tallies
            for cause in tally.causes
        ]
        cases = [cause.example.case for tally in self.tallies for cause in tally.causes]
        cases += self._unaccepted()
        return Report(
            counts={
                status: sum(tally.counts[status] for tally in self.tallies) for status in STATUSES
            },
            failures=cases,
            passed=not cases and all(tally.counts_as_tested for tally in self.tallies),
            text="\n\n".join([*failures, self.summary()]),
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `check` found. Printing it gives what the command prints."""

    counts: dict[str, int]  # cases by status
    failures: list[Case]  # the smallest case of each cause
    passed: bool  # every kernel was tested, and none failed
    text: str

    def __repr__(self) -> str:
        return self.text


def _summary(tally: Tally) -> dict[str, Any]:
    counts = {status: tally.counts[status] for status in STATUSES}
    return {**counts, "note": tally.note, "cut_short": tally.cut_short}


def _read(name: str, value: object, reader: Reader) -> Any:
    with about(name):
        return reader(value)
