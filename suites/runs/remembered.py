"""Cases that failed before, kept in `.attncheck/failures` so that the next run tries them first."""

import contextlib
from pathlib import Path

from attncheck.kernels.contract import Kernel
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError
from attncheck.reference.family import parse_case
from attncheck.suites.files import digest
from attncheck.suites.suite import Suite

FOLDER = Path(".attncheck")
MOST = 50


class Remembered:
    """A file for each case, so that runs can share the folder. It is only a help: errors pass."""

    def __init__(self, kernel: Kernel, suite: Suite) -> None:
        self._folder = FOLDER / "failures" / digest(kernel.address or kernel.name)
        self._suite, self._mark = suite, digest(suite.name)

    def cases(self) -> list[BaseCase]:
        """Return this suite's cases and any others that it could have drawn, the latest first."""
        found = []
        for file in self._folder.glob("*.case"):
            with contextlib.suppress(OSError, InputError, UnicodeDecodeError):
                case = parse_case(file.read_text())
                if file.stem.endswith(self._mark) or self._suite.admits(case):
                    found.append((file.stat().st_mtime, case))
        return [case for _, case in sorted(found, key=lambda each: -each[0])[:MOST]]

    def add(self, case: BaseCase) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (FOLDER / ".gitignore").write_text("*\n")
            (self._folder / f"{digest(str(case))}-{self._mark}.case").write_text(f"{case}\n")

    def forget(self, case: BaseCase) -> None:
        with contextlib.suppress(OSError):
            for file in self._folder.glob(f"{digest(str(case))}-*.case"):
                file.unlink()
