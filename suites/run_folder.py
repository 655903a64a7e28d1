"""The run folder: `run.json` and `results.jsonl`. `docs/runs.md` gives the format."""

import dataclasses
import itertools
import json
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attncheck.properties.measurement import Measurement
from attncheck.properties.result import Result
from attncheck.reference.errors import InputError
from attncheck.suites.files import write_whole

RUN_VERSION = 1
DEFAULT_PARENT = Path("attncheck-runs")


class RunFolder:
    """A new folder to write to. Each result reaches the file before the next case starts."""

    def __init__(self, path: Path | None, header: dict[str, Any]) -> None:
        started = datetime.now(UTC)
        self._header = {"version": RUN_VERSION, "started": _stamp(started), "finished": None}
        self._header |= header
        try:
            self.path = _claim(path) if path else _claim_fresh(f"{started:%Y%m%d-%H%M%S}")
            self._write_header()
        except OSError as error:
            place = path or DEFAULT_PARENT
            raise InputError(f"cannot write the run folder {place}: {error.strerror}") from None

    def append(self, result: Result, *, shrunk: bool = False) -> None:
        record: dict[str, Any] = {
            "kernel": result.kernel,
            "case": str(result.case),
            "status": result.status,
        }
        optional = {
            "kind": result.kind,
            "tensor": result.tensor,
            "message": result.message,
            "fits": [each.departures() for each in result.fits],
            "unchecked": result.unchecked,
            "known": result.known,
            "shrunk": shrunk,
            "empty_rows": result.empty_rows,
            "heat_map": result.heat_map and dataclasses.asdict(result.heat_map),
            "measurements": {name: _stored(each) for name, each in result.measurements.items()},
        }
        record |= {key: value for key, value in optional.items() if value}
        with (self.path / "results.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def finish(self, summary: dict[str, Any]) -> None:
        self._header |= {"finished": _stamp(datetime.now(UTC)), "summary": summary}
        self._write_header()

    def _write_header(self) -> None:
        write_whole(self.path / "run.json", json.dumps(self._header, indent=2) + "\n")


def _claim(path: Path) -> Path:
    """Creating `results.jsonl` is the claim, so two runs cannot both have it."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and the run needs a folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        if (path / "run.json").exists():
            raise FileExistsError
        (path / "results.jsonl").touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{path} already holds a run; choose another folder") from None
    return path


def _claim_fresh(name: str) -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return _claim(path)


def _stamp(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")


def _stored(measured: Measurement) -> dict[str, object]:
    """Reading is quicker with fewer digits, and without the worst element of a passing tensor."""
    left_out = ("index", "got", "expected", "allowed") if measured.passed else ()
    return {key: _number(value) for key, value in vars(measured).items() if key not in left_out}


def _number(value: object) -> object:
    """JSON has no NaN or infinity, so they are written as the strings that `float` reads."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)
