"""Reading a run folder. It needs neither torch nor the device that the run used."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path, PureWindowsPath
from typing import Any

from attncheck.properties.verdict.key_map import KeyMap
from attncheck.properties.verdict.measurement import HeatMap, Measurement
from attncheck.properties.verdict.result import KINDS, STATUSES, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.family import stored_case
from attncheck.reference.fields import require_version
from attncheck.suites import files
from attncheck.suites.runs.run_folder import RUN_VERSION

Record = dict[str, Any]  # one line of results.jsonl

_HEADER = {"architecture": str, "device": str, "versions": dict, "kernels": dict}
_AS_STORED = (
    *("kind", "tensor", "unchecked", "trial", "reference", "fallback", "ran_out", "repeats"),
    "retried",
)


@dataclass(eq=False)
class StoredRun:
    path: Path
    header: dict[str, Any]
    #: After `records`: the failures that were still being confirmed when the run died.
    unconfirmed: list[Record] = field(default_factory=list, init=False)
    _counted: int = field(default=0, init=False)  # results that `records` has read

    @classmethod
    def open(cls, path: Path) -> "StoredRun":
        file = path / "run.json"
        try:
            header = json.loads(files.read_text(file, "run's header"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{file} is damaged: {error}") from None
        if not isinstance(header, dict) or "version" not in header:
            raise InputError(f"{file} was not written by attncheck")
        require_version(f"{path}: run folder", header["version"], RUN_VERSION)
        for key, kind in _HEADER.items():
            if not isinstance(header.get(key), kind):
                raise InputError(f"{file} is damaged: it has no {key}")
        return cls(path, header)

    @property
    def architecture(self) -> str:
        return str(self.header["architecture"])

    def versions(self, kernel: str) -> dict[str, str]:
        """Return the toolchain, with the libraries that the kernel declared."""
        return {**self.header["versions"], **self.about(kernel).get("versions", {})}

    def about(self, kernel: str) -> dict[str, Any]:
        return dict(self.header["kernels"].get(kernel, {}))

    def address(self, kernel: str) -> str | None:
        """Return the `--kernel` value as it was typed, so that it serves in another checkout."""
        return kernel if ":" in kernel else self.about(kernel).get("address")

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield each result with its line number. A last line that was cut off is left out."""
        file, self._counted = self.path / "results.jsonl", 0
        self.unconfirmed = self._side_files("unconfirmed", _require_result)
        try:
            with file.open(encoding="utf-8-sig", errors="replace") as lines:
                for number, line in enumerate(lines, 1):
                    try:
                        record = json.loads(line)
                        _require_result(record)
                    except (ValueError, RecursionError) as error:
                        if line.isspace() or not line.endswith("\n"):
                            continue
                        raise self.damaged(number, error) from None
                    self._counted += not record.get("shrunk")
                    if self.unconfirmed:
                        self.unconfirmed = [x for x in self.unconfirmed if _key(x) != _key(record)]
                    yield number, record
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        yield from ((0, record) for record in self.unconfirmed)

    def damaged(self, line: int, error: Exception) -> InputError:
        why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        return InputError(f"{self.path / 'results.jsonl'}: line {line} is damaged: {why}")

    def unfinished(self) -> str | None:
        """Return why the run is not whole, or None if it is. Ask after reading `records`."""
        if not self.header.get("finished"):
            launched = self._side_files("running", itemgetter("case", "kernel"))[:1]
            last = "".join(f"; it last launched {x['case']} on {x['kernel']}" for x in launched)
            return f"it stopped after {self._counted:,} results, or is still going{last}"
        summaries = self.header.get("summary", {})
        written = sum(each.get(status, 0) for each in summaries.values() for status in STATUSES)
        if self._counted < written:
            return f"results.jsonl has {self._counted:,} of its {written:,} results"
        for kernel, summary in summaries.items():
            if summary.get("cut_short"):
                return f"{kernel}: {summary['note']}"
        return None

    def _side_files(self, stem: str, require: Callable[[Any], object]) -> list[Record]:
        """Return the side files that are whole. The run may have died while it wrote one."""
        found = []
        for file in sorted(self.path.glob(f"{stem}-*.json")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                require(record := json.loads(file.read_text("utf-8")))
                found.append(record)
        return found


def _key(record: Record) -> tuple[object, ...]:
    return record["kernel"], record["case"], record.get("unit")


def missing_shards(runs: Iterable[StoredRun]) -> Iterator[tuple[StoredRun, list[int], int]]:
    """Yield, for each divided run that lacks some, a shard of it, those absent and the total."""
    divided: dict[str, list[StoredRun]] = {}
    for run in runs:
        if run.header.get("shard"):
            same = [*map(run.header.get, ("architecture", "suite_digest", "seed", "cases"))]
            same.append(run.header["versions"].get("hypothesis"))  # another draws other cases
            kernels = sorted(map(short_name, run.header["kernels"]))
            divided.setdefault(str([same, kernels, run.header["shard"][1]]), []).append(run)
    for shards in divided.values():
        total, present = shards[0].header["shard"][1], {x.header["shard"][0] for x in shards}
        if absent := [number for number in range(1, total + 1) if number not in present]:
            yield shards[0], absent, total


def open_runs(paths: Iterable[Path]) -> list[StoredRun]:
    """Open the runs. Each path is a run folder, a file in one, or a folder of them."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no run folder {path}")
        if path.name in ("run.json", "results.jsonl"):
            path = path.parent
        names = ("run.json", "results.jsonl")
        folders = [path] if any((path / name).exists() for name in names) else []
        if not folders and path.is_dir():
            folders = sorted({file.parent for name in names for file in path.rglob(name)})
        if not folders:
            raise InputError(f"{path} is not a run folder: it has no run.json")
        # A run on several architectures holds the others' runs.
        further = (x.parent for each in folders for x in sorted(each.glob("also-*/run.json")))
        found |= {folder.resolve(): folder for folder in (*folders, *further)}
    return [StoredRun.open(folder) for folder in found.values()]


def short_name(kernel: str) -> str:
    """Return a kernel's name without its folder, which differs from one checkout to the next."""
    file, colon, function = kernel.rpartition(":")
    return f"{PureWindowsPath(file).name}:{function}" if colon and file.endswith(".py") else kernel


def namesake(kernel: str, among: Iterable[str]) -> str | None:
    """Return the name that this kernel has in another run."""
    names = list(among)
    alike = [name for name in names if short_name(name) == short_name(kernel)]
    return kernel if kernel in names else alike[0] if len(alike) == 1 else None


def result_of(record: Record, case: BaseCase, *, failing_only: bool = False) -> Result:
    """Return a stored result, as it was before any entry was applied."""
    status = "fail" if record["status"] == "known" else record["status"]
    if status == "fail" and record["kind"] not in KINDS:
        raise unknown("kind", record["kind"], KINDS)
    measurements = {
        name: _measurement(stored)
        for name, stored in record.get("measurements", {}).items()
        if "index" in stored or not failing_only
    }
    return Result(
        kernel=record["kernel"],
        case=case,
        status=status,
        message=str(record.get("message", "")),
        measurements=measurements,
        trials=tuple(record.get("trials", ())),
        variant=stored_case(record["variant"]) if "variant" in record else None,
        diagnosis=tuple(map(str, record.get("diagnosis", ()))),
        key_map=KeyMap(**record["key_map"]) if "key_map" in record else None,
        before=tuple(record.get("before", ())),
        fits=tuple(_arithmetic(tuple(each.items())) for each in record.get("fits", ())),
        heat_map=HeatMap(**record["heat_map"]) if record.get("heat_map") else None,
        empty_rows=bool(record.get("empty_rows")),
        **{key: record[key] for key in _AS_STORED if key in record},
    )


@functools.cache
def _arithmetic(departures: tuple[tuple[str, Any], ...]) -> Arithmetic:
    return Arithmetic(**dict(departures))


def _measurement(stored: dict[str, Any]) -> Measurement:
    if str in map(type, stored.values()):  # "nan" or "inf"
        stored = {key: float(x) if isinstance(x, str) else x for key, x in stored.items()}
    return Measurement(**stored)


def _require_result(record: Any) -> None:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for key in ("kernel", "case", "status"):
        if not isinstance(record.get(key), str):
            raise ValueError(f"it has no {key}")
    if record["status"] not in STATUSES:
        raise unknown("status", record["status"], STATUSES)
