"""A whole run, from the user's arguments to its report. The command and `check` share it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncheck import text
from attncheck.kernels import registry
from attncheck.kernels.architecture import architecture
from attncheck.kernels.contract import Function
from attncheck.properties import memory
from attncheck.properties.result import STATUSES
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about
from attncheck.reference.fields import Reader, integer
from attncheck.suites import devices, stream
from attncheck.suites.run_folder import RunFolder
from attncheck.suites.search import Search, Tally
from attncheck.suites.suite import Suite, load, read_seconds


@dataclass
class Run:
    """Making one checks every argument, so that bad input stops it before anything is written."""

    suite: Suite
    device: torch.device
    seed: int
    tallies: list[Tally]
    folder: RunFolder | None = None

    @classmethod
    def plan(
        cls,
        kernels: Sequence[str | Function],
        suite: str | Path,
        *,
        device: str | torch.device | None,
        time: float | None,
        cases: int | None,
        seed: int,
    ) -> "Run":
        chosen = devices.resolve(device)
        settings = load(suite, gpu=chosen.type == "cuda")
        if time is not None:
            settings = dataclasses.replace(settings, time=_read("time", time, read_seconds))
            if cases is None and settings.cases:  # the time alone bounds the search
                cases = 10**9
        if cases is not None:
            count = _read("cases", cases, integer(0, 10**9))
            settings = dataclasses.replace(settings, cases=count)
        if settings.cases:
            stream.require_possible(settings)
        for case in settings.include:
            if shortage := memory.shortage(case, chosen):
                raise InputError(f"{settings.name}: {case}: {shortage}")
        resolved = [registry.resolve(each, chosen) for each in kernels or registry.defaults(chosen)]
        tallies = [Tally(each) for each in {each.name: each for each in resolved}.values()]
        return cls(settings, chosen, _read("seed", seed, integer(0, 2**63 - 1)), tallies)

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
                }
                for tally in self.tallies
            },
        }
        self.folder = RunFolder(path, header)

    def search(self, on_progress: Callable[[Tally], None] = lambda _: None) -> None:
        Search(self.suite, self.device, self.seed, self.folder, on_progress).run(self.tallies)
        if self.folder:
            self.folder.finish({tally.kernel.name: _summary(tally) for tally in self.tallies})

    def report(self) -> "Report":
        failures = [
            text.failure(tally.kernel, cause, self.device)
            for tally in self.tallies
            for cause in tally.causes
        ]
        return Report(
            counts={
                status: sum(tally.counts[status] for tally in self.tallies) for status in STATUSES
            },
            failures=[cause.example.case for tally in self.tallies for cause in tally.causes],
            passed=all(
                tally.counts_as_tested and not tally.counts["fail"] for tally in self.tallies
            ),
            text="\n\n".join([*failures, text.summary(self.tallies)]),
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
    return {status: tally.counts[status] for status in STATUSES} | {"note": tally.note}


def _read(name: str, value: object, reader: Reader) -> Any:
    with about(name):
        return reader(value)
