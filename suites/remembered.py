"""Cases that failed before, kept in `.attncheck/failures` so that the next run tries them first."""

import contextlib
import hashlib
from pathlib import Path

from attncheck.kernels.contract import Kernel
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError

FOLDER = Path(".attncheck")
MOST = 50


class Remembered:
    """A file for each case, so that runs can share the folder. It is only a help: errors pass."""

    def __init__(self, kernel: Kernel) -> None:
        self._folder = FOLDER / "failures" / _digest(kernel.address or kernel.name)

    def cases(self) -> list[Case]:
        """The latest first."""
        found = []
        for file in self._folder.glob("*.case"):
            with contextlib.suppress(OSError, InputError, UnicodeDecodeError):
                found.append((file.stat().st_mtime, Case.parse(file.read_text())))
        return [case for _, case in sorted(found, key=lambda each: -each[0])[:MOST]]

    def add(self, case: Case) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (FOLDER / ".gitignore").write_text("*\n")
            self._file(case).write_text(f"{case}\n")

    def forget(self, case: Case) -> None:
        with contextlib.suppress(OSError):
            self._file(case).unlink()

    def _file(self, case: Case) -> Path:
        return self._folder / f"{_digest(str(case))}.case"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
