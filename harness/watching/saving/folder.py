"""The folder of a watch, and the cap on its size. This file does not import torch."""

import json
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from attncheck.properties.verdict.result import Result
from attncheck.reference.errors import InputError
from attncheck.reference.wording import for_a_log, printable
from attncheck.suites.files import write_whole

if TYPE_CHECKING:
    from attncheck.watching.record import When

WATCH_VERSION = 1
_LOG = "calls.jsonl"
_OURS = (_LOG, "report.html", "suite.toml", "reproduce.py", "README.txt")


class Folder:
    """A disk that fails costs the files, and never the program. `troubles` says what was lost."""

    def __init__(self, path: Path, max_disk: int) -> None:
        self.path, self.troubles = path, dict[str, None]()
        self._log_room = max_disk * 2**20 // 4
        self.room = 3 * self._log_room  # for saved calls
        if taken := [name for name in _OURS if (path / name).exists()]:
            raise InputError(f"{path} already holds {taken[0]}; choose another folder")
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / _LOG).touch(exist_ok=False)
        except OSError as error:
            raise InputError(f"cannot write the folder {path}: {error.strerror}") from None

    def release(self) -> None:
        """Leave a folder that nothing was written to free for the next watch."""
        (self.path / _LOG).unlink(missing_ok=True)

    def log(self, when: "When", result: Result) -> None:
        tensors = {
            name: {
                x: y if math.isfinite(y) else None
                for x, y in (each.sigmas | {"error": each.max_abs_error}).items()
            }
            for name, each in result.measurements.items()
        }
        where = {"model": when.place.model, "layer": when.place.path, "step": when.step}
        what = {"backend": when.backend, "pass": when.phase, "shape": when.shape}
        verdict = {"status": result.status, "kind": result.kind, "tensors": tensors}
        line = json.dumps({"version": WATCH_VERSION, **where, **what, **verdict}) + "\n"
        self._log_room -= len(line)
        if self._log_room < 0:
            self.troubles[f"{_LOG} ends early, at its share of the cap on the disk."] = None
            return
        with self.writing(_LOG), (self.path / _LOG).open("a") as file:
            file.write(line)

    def write(self, name: str, text: str) -> None:
        with self.writing(name):
            write_whole(self.path / name, text)

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.troubles[f"Could not write {name}: {error.strerror}."] = None

    def shown(self, name: str) -> str:
        """Return a file's path as it goes into a command."""
        path, here = self.path / name, Path.cwd()
        return shlex.quote(
            f"./{path.relative_to(here)}" if path.is_relative_to(here) else str(path)
        )

    def described(self) -> list[str]:
        lines = [*self.troubles]
        if (self.path / "report.html").exists():
            lines.append(f"Report: {self.shown('report.html')}")
        if (self.path / "suite.toml").exists():
            lines.append(
                f"To fuzz these shapes: attncheck run {self.shown('suite.toml')} --kernel KERNEL"
            )
        return [for_a_log(printable(each)) for each in lines]
