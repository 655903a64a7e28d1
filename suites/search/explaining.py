"""Diagnosing a failure through a runner, which outlives whatever the further calls do."""

import dataclasses
from functools import partial

from attncheck.properties.diagnosis import needs
from attncheck.properties.selection import selection_of
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.base_case import BaseCase
from attncheck.suites.workers.runners import Runner


def explained(
    runner: Runner, failure: Result, deadline: float, found_as: BaseCase | None = None
) -> Result:
    """Return the failure with its diagnosis. `found_as` is the case that it was shrunk from."""
    if failure.alone:
        return failure  # its replay command is that of the other case
    if failure.kind == "hang" or (failure.kind in FATAL and found_as is None):
        return failure  # each further call could cost a process, or a timeout
    selection = selection_of(failure.trial, failure.fits)
    sentences: list[str] = []
    if failure.measurements and failure.broken in (None, "autotune"):
        again = runner.check(failure.case, dataclasses.replace(selection, diagnose=True))
        failure = dataclasses.replace(failure, key_map=again.key_map)
        sentences += again.diagnosis
    check = partial(runner.check, selection=selection)
    sentences += needs.sentences(runner.kernel, failure, check, deadline, found_as)
    return dataclasses.replace(failure, diagnosis=tuple(sentences))
