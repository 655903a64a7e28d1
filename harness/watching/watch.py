"""`with attncheck.watch():`, and the object that it gives."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

from attncheck.api import not_passed
from attncheck.kernels.adapters.entry_point import Wrap
from attncheck.properties.verdict.result import STATUSES
from attncheck.reference.wording import for_a_log, printable
from attncheck.running.report import Report, tensors_of
from attncheck.watching import own, patching, text
from attncheck.watching.checker import Checker
from attncheck.watching.options import Options
from attncheck.watching.record import Failure, Row
from attncheck.watching.saving import page
from attncheck.watching.saving.folder import Folder


class Watch:
    """What was seen. Printing it gives what the command prints. It can be entered again."""

    def __init__(
        self,
        options: Options,
        folder: Folder | None,
        *,
        raises: bool = False,
        announce: Callable[[Failure], None] = lambda failure: None,
    ) -> None:
        self._options, self._folder, self._raises = options, folder, raises
        self._checker = Checker(options, folder, announce)
        self._record, self._stack = self._checker.record, ExitStack()
        self._declared = {x: own.declarations_of(y) for x, y in options.functions.items()}
        self._missing = [*options.functions]

    @property
    def passed(self) -> bool:
        """Some call was checked, and none failed."""
        return bool(self._record.checked and not self._record.failures and not self._missing)

    @property
    def rows(self) -> list[Row]:
        return text.rows(self._record)

    @property
    def failures(self) -> list[Failure]:
        """The first call that failed in each row, the earliest first."""
        return [*self._record.failures]

    @property
    def warnings(self) -> list[str]:
        return [*text.warnings(self._record, self._checker.places.silent)]

    @property
    def report(self) -> Report:
        """Its `tensors` are the first failure's, if any. `declined` counts what was not judged."""
        record = self._record
        counts = {"pass": record.checked - record.failed, "fail": record.failed}
        return Report(
            counts=dict.fromkeys(STATUSES, 0) | counts | {"declined": record.not_judged.total()},
            failures=[case for each in record.failures for case in each.report.failures],
            passed=self.passed,
            text=repr(self),
            tensors=record.failures[0].report.tensors
            if record.failures
            else tensors_of(record.nearest.values()),
        )

    def __repr__(self) -> str:
        summary = text.summary(self._record, self._checker.places.silent, self._missing)
        return "\n".join([summary, *(self._folder.described() if self._folder else ())])

    def start(self) -> None:
        functions = {each: partial(self._own, each) for each in self._options.functions}
        self._stack.enter_context(patching.listening(self._checker, cast(Any, functions)))
        self._checker.is_on = True

    def stop(self) -> None:
        self._checker.is_on = False
        self._stack.close()
        self.write()

    def write(self) -> None:
        if self._folder:
            conclusion = text.conclusion(self._record, self._missing)
            self._folder.write("report.html", page.page(self._record, conclusion, self.warnings))
            if suite := self._checker.workload.suite():
                self._folder.write("suite.toml", suite)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        self.stop()
        if error is not None:  # the program's own error stands
            for each in self._record.failures[:1]:
                error.add_note(f"Before that, attncheck found:\n{each.report.text}")
        elif not self.passed:
            not_passed(self.report, self._raises)
        elif self._raises:
            for warning in self.warnings:
                warnings.warn(for_a_log(printable(warning)), stacklevel=2)

    def _own(self, name: str, function: Callable[..., Any], wrap: Wrap) -> Callable[..., Any]:
        self._missing = [each for each in self._missing if each != name]
        return wrap(function, own.entry_point(function, self._declared[name]))


def watch(
    out: str | Path | None = None,
    *,
    layers: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | None = None,
    every: int | None = None,
    rows: int | str | None = None,
    max_disk: int | None = None,
    raises: bool = True,
) -> Watch:
    """Check the attention calls of a `with` block, forward and backward, on their own tensors.

    The block runs as it would have. At its end, `CheckFailed` is raised if a call failed or none
    was checked, unless `raises` is False. Files are written only if `out` names a folder, and take
    at most `max_disk` MiB. `layers` has patterns of module paths, and `functions` more entry
    points, as `module:name`. Each layer's first call of a kind is checked, and then one in `every`.
    `rows` is the most queries of a head to check, or "all" to check even a huge call whole.
    """
    options = Options.read(out, layers, functions, every, rows, max_disk)
    for words in options.functions.values():  # before the folder is taken
        own.declarations_of(words)
    folder = Folder(options.out, options.max_disk) if options.out else None
    return Watch(options, folder, raises=raises)
