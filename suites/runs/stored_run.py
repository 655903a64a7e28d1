"""Reading a run folder. It needs neither torch nor the device that the run used."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from attncheck.kernels.naming import Identity
from attncheck.properties.verdict.key_map import KeyMap
from attncheck.properties.verdict.measurement import HeatMap, Measurement
from attncheck.properties.verdict.result import KINDS, STATUSES, Result
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError, about, unknown
from attncheck.reference.family import stored_case
from attncheck.reference.fields import require_version
from attncheck.suites import files
from attncheck.suites.runs import header as headers
from attncheck.suites.runs.run_folder import RUN_VERSION

Record = dict[str, Any]  # one line of results.jsonl

_TELLING_TIMES = 20  # two runs of fewer cases may take the same times by chance
_AS_STORED = (
    *("kind", "tensor", "unchecked", "trial", "reference", "fallback", "ran_out", "repeats"),
    *("retried", "alone"),
)


@dataclass(eq=False)
class StoredRun:
    path: Path
    header: dict[str, Any]
    #: After `records`: the failures that were still being confirmed when the run died.
    unconfirmed: list[Record] = field(default_factory=list, init=False)
    copies: list[Path] = field(default_factory=list, init=False)  # that were found beside it
    #: Its kernels whose names a run beside it gave to other files.
    ambiguous: set[str] = field(default_factory=set, init=False)
    #: Its own name for each kernel that the runs beside it call otherwise.
    synonyms: dict[str, str] = field(default_factory=dict, init=False)
    _counted: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)

    @classmethod
    def open(cls, path: Path) -> "StoredRun":
        file = path / "run.json"
        try:
            header = json.loads(files.read_text(file, "run's header"))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is damaged: {error}") from None
        if not isinstance(header, dict) or "version" not in header:
            raise InputError(f"{file} was not written by attncheck")
        require_version(f"{path}: run folder", header["version"], RUN_VERSION)
        with about(f"{file} is damaged"):
            return cls(path, headers.read(header))

    @functools.cached_property
    def id(self) -> str:
        """A name that every copy of the run has, and no other run.

        A run without a stored one is known by its results, whose times make them its own.
        """
        if "id" in self.header:
            return str(self.header["id"])
        has_times = self.header.get("by") != "pytest" and self._contents[1] >= _TELLING_TIMES
        return files.digest(self._contents[0] + ("" if has_times else str(self.header)))

    @property
    def digest(self) -> str:
        """It is the same for two folders only if they hold the same header and results."""
        return files.digest(self._contents[0] + str(self.header))

    @functools.cached_property
    def _contents(self) -> tuple[str, int]:
        """The digest of the results, whatever their line ends, and the number that have a time."""
        digest, timed = hashlib.sha256(), 0
        for _, line in self._lines():
            digest.update(line.strip().encode() if line.rstrip().endswith("}") else b"")
            timed += '"seconds"' in line
        return digest.hexdigest(), timed

    def identity(self, kernel: str) -> Identity:
        found = headers.identity(self.header, own := self.synonyms.get(kernel, kernel))
        return replace(found, is_ambiguous=own in self.ambiguous)

    def summary(self, kernel: str) -> dict[str, Any]:
        return dict(self.header.get("summary", {}).get(self.synonyms.get(kernel, kernel), {}))

    @property
    def architecture(self) -> str:
        return str(self.header["architecture"])

    @property
    def budget(self) -> int:
        """The version of the error budget that its sigmas are in."""
        return int(self.header.get("budget", 1))

    def versions(self, kernel: str) -> dict[str, str]:
        """Return the toolchain, with the libraries that the kernel declared."""
        return {**self.header["versions"], **self.about(kernel).get("versions", {})}

    def about(self, kernel: str) -> dict[str, Any]:
        return dict(self.header["kernels"].get(self.synonyms.get(kernel, kernel), {}))

    def address(self, kernel: str) -> str | None:
        """Return the `--kernel` value as it was typed, so that it serves in another checkout."""
        return kernel if ":" in kernel else self.about(kernel).get("address")

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield each result with its line number. A last line that was cut off is left out."""
        self._counted.clear()
        self.unconfirmed = self._side_files("unconfirmed", _require_result)
        for number, line in self._lines():
            try:
                record = json.loads(line)
                _require_result(record)
            except (ValueError, RecursionError) as error:
                if line.isspace() or not line.endswith("\n"):
                    continue
                raise self.damaged(number, error) from None
            if not record.get("shrunk"):
                self._require_own(number, record)
                self._counted[record["kernel"], _unmarked(record["status"])] += 1
            if self.unconfirmed:
                self.unconfirmed = [x for x in self.unconfirmed if _key(x) != _key(record)]
            yield number, record
        yield from ((0, record) for record in self.unconfirmed)

    def _lines(self) -> Iterator[tuple[int, str]]:
        file = self.path / "results.jsonl"
        try:
            with file.open(encoding="utf-8-sig", errors="replace") as lines:
                yield from enumerate(lines, 1)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None

    def _require_own(self, line: int, record: Record) -> None:
        is_listed = record["kernel"] in self.header["kernels"]
        if not is_listed or record.get("run") != self.header.get("id"):
            file = self.path / "results.jsonl"
            raise InputError(f"{file}: line {line} is from another run than the run.json beside it")

    def damaged(self, line: int, error: Exception) -> InputError:
        why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        return InputError(f"{self.path / 'results.jsonl'}: line {line} is damaged: {why}")

    def unfinished(self) -> str | None:
        """Return why the run is not whole, or None if it is. Ask after reading `records`."""
        if not self.header.get("finished"):
            launched = self._side_files("running", itemgetter("case", "kernel"))[:1]
            last = "".join(f"; it last launched {x['case']} on {x['kernel']}" for x in launched)
            return f"it stopped after {self._counted.total():,} results, or is still going{last}"
        summaries, written = self.header.get("summary", {}), Counter[tuple[str, str]]()
        for (kernel, summary), status in itertools.product(summaries.items(), STATUSES):
            written[kernel, _unmarked(status)] += summary.get(status, 0)
        if self._counted.total() < written.total():
            return f"results.jsonl has {self._counted.total():,} of its {written.total():,} results"
        for kernel, status in self._counted - written:
            has, wrote = self._counted[kernel, status], written[kernel, status]
            return (
                f"results.jsonl has {has:,} of status {status} for {kernel}, and the run {wrote:,}"
            )
        for kernel, summary in summaries.items():
            if summary.get("cut_short"):
                return f"{kernel}: {summary.get('note', 'it was cut short')}"
        return None

    def _side_files(self, stem: str, require: Callable[[Any], object]) -> list[Record]:
        """Return the side files that are whole. The run may have died while it wrote one."""
        found = []
        for file in sorted(self.path.glob(f"{stem}-*.json")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                require(record := json.loads(file.read_text("utf-8")))
                found.append(record)
        return found


def _unmarked(status: str) -> str:
    """Return the status without regard to entries, which may change while a run is resumed."""
    return "fail" if status == "known" else status


def _key(record: Record) -> tuple[object, ...]:
    return record["kernel"], record["case"], record.get("unit")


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
        earlier={int(version): each for version, each in record.get("earlier", {}).items()},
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
