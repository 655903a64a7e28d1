"""The run folder: `run.json` and `results.jsonl`. `docs/runs.md` gives the format."""

import contextlib
import dataclasses
import errno
import io
import itertools
import json
import math
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attncheck.properties.verdict.measurement import Measurement
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError
from attncheck.suites.files import write_whole

RUN_VERSION = 1
DEFAULT_PARENT = Path("attncheck-runs")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
# The fields of a result that follow its unit in a line, in their order there.
_FIELDS = (
    *("kind", "tensor", "message", "trials", "trial", "variant", "diagnosis", "key_map"),
    *("reference", "fallback", "ran_out", "repeats", "before", "fits", "unchecked", "known"),
    *("retried", "alone", "earlier"),
)


class RunFolder:
    """A folder that this process alone writes to. Each result reaches the file as its case ends."""

    def __init__(self, path: Path | None, header: dict[str, Any], *, resume: bool = False) -> None:
        """Claim the folder. One that is resumed keeps its header until `write_header`."""
        started = datetime.now(UTC)
        own = {} if resume else {"id": secrets.token_hex(6), "started": _stamp(started)}
        self.header = {"version": RUN_VERSION, **own, **header, "finished": None}
        self._launches: dict[int, tuple[io.FileIO, int]] = {}  # each with its size, by slot
        try:
            self.path = path or fresh_folder(started)
            self._file = _claim(self.path, resume=resume)
        except OSError as error:
            message = f"cannot write the run folder {path or DEFAULT_PARENT}: {error.strerror}"
            if resume:
                raise OSError(f"{message}. The results so far are kept") from None
            raise (OSError if error.errno in _NO_ROOM else InputError)(message) from None
        if not resume:
            self.write_header()

    def note_launch(self, slot: int, kernel: str, device: str, case: BaseCase) -> None:
        """Record what is running, in case the whole process or machine dies."""
        text = json.dumps({"kernel": kernel, "case": str(case), "device": device})
        with self._writing():
            if slot not in self._launches:
                self._launches[slot] = io.FileIO(self.path / f"running-{slot}.json", "w"), 0
            # Spaces cover the rest of a longer line, since opening a file anew takes far longer.
            file, longest = self._launches[slot]
            file.seek(0)
            self._launches[slot] = file, file.write(f"{text}\n".encode().ljust(longest))

    def hold(self, slot: int, record: dict[str, Any] | None) -> None:
        """Keep a failure aside while it is confirmed, which may take minutes. None lets it go."""
        file = self.path / f"unconfirmed-{slot}.json"
        with self._writing():
            if record:
                file.write_text(json.dumps(record), encoding="utf-8")
            else:
                file.unlink(missing_ok=True)

    def append(self, record: dict[str, Any]) -> None:
        record = record | ({"run": self.header["id"]} if "id" in self.header else {})
        data = (json.dumps(record, allow_nan=False) + "\n").encode()
        with self._writing():
            end = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except BaseException:
                self._file.truncate(end)  # no half line is left
                raise

    def finish(self, summary: dict[str, Any]) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self.header |= {"finished": _stamp(datetime.now(UTC)), "summary": summary}
        self.write_header()
        self.tidy()
        self.close()

    def tidy(self) -> None:
        self._close_launches()
        for file in (*self.path.glob("running-*.json"), *self.path.glob("unconfirmed-*.json")):
            file.unlink()

    def write_header(self) -> None:
        with self._writing():
            write_whole(self.path / "run.json", json.dumps(self.header, indent=2) + "\n")

    def close(self) -> None:
        self._close_launches()
        self._file.close()

    def _close_launches(self) -> None:
        while self._launches:
            self._launches.popitem()[1][0].close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "The results so far are kept, and --resume goes on from them"
            raise OSError(f"cannot write to {self.path}: {error.strerror}. {remedy}") from None


def record_of(result: Result, *, unit: int | None = None, **place: Any) -> dict[str, Any]:
    """Return the result as a line of `results.jsonl`."""
    given = {name: getattr(result, name) for name in _FIELDS}
    optional = {
        **{name: list(x) if isinstance(x, tuple) else x for name, x in given.items()},
        "variant": result.variant and str(result.variant),
        "key_map": result.key_map and dataclasses.asdict(result.key_map),
        "fits": [each.departures() for each in result.fits],
        **place,
        "empty_rows": result.empty_rows,
        "heat_map": result.heat_map and dataclasses.asdict(result.heat_map),
        "measurements": {name: _stored(each) for name, each in result.measurements.items()},
    }
    record = {"kernel": result.kernel, "case": str(result.case), "status": result.status}
    number = {} if unit is None else {"unit": unit}
    return {**record, **number, **{key: value for key, value in optional.items() if value}}


def _claim(path: Path, *, resume: bool) -> io.FileIO:
    """Claim the folder by creating `results.jsonl`, and lock that while the process lasts."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and the run needs a folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        if not resume and (path / "run.json").exists():
            raise FileExistsError
        file = io.FileIO(path / "results.jsonl", "a+" if resume else "x+")
    except FileExistsError:
        remedy = "choose another folder, or --resume it"
        raise InputError(f"{path} already holds a run; {remedy}") from None
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"another run is writing to {path}") from None
    except (ImportError, OSError):
        pass  # this system, or this file system, has no locks
    _end_with_a_whole_line(file)
    return file


def _end_with_a_whole_line(file: io.FileIO) -> None:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 2**16))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            end = start + newline + 1
            break
        end = start
    file.seek(end)
    try:
        json.loads(file.read())
    except (ValueError, RecursionError):
        file.truncate(end)
    else:  # readers count such a line
        file.write(b"\n")


def fresh_folder(started: datetime) -> Path:
    name = f"{started:%Y%m%d-%H%M%S}"
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _stamp(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")


def _stored(measured: Measurement) -> dict[str, object]:
    """Return a measurement with fewer digits, and with its worst element only if it failed."""
    left_out = ("index", "got", "expected", "allowed") if measured.passed else ()
    return {key: _number(value) for key, value in vars(measured).items() if key not in left_out}


def _number(value: object) -> object:
    """Return a value for JSON, with NaN and infinity as the strings that `float` reads."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)
