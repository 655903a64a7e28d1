"""Diagnosing a failure through a runner, which outlives whatever the further calls do."""

import dataclasses

from attncheck.properties.diagnosis import needs
from attncheck.properties.selection import VALUES_ONLY, selection_of
from attncheck.properties.verdict.result import FATAL, Result
from attncheck.reference.case import Case
from attncheck.suites.workers.runners import Runner


def explained(
    runner: Runner, failure: Result, deadline: float, found_as: Case | None = None
) -> Result:
    """With its diagnosis. `found_as` is the case that it was shrunk from."""
    if failure.kind == "hang" or (failure.kind in FATAL and found_as is None):
        return failure  # each further call could cost a process, or a timeout
    selection = selection_of(failure.trial)
    sentences: list[str] = []
    if failure.measurements and not failure.trial:
        again = runner.check(
            failure.case, failure.fits, dataclasses.replace(VALUES_ONLY, diagnose=True)
        )
        failure = dataclasses.replace(failure, key_map=again.key_map)
        sentences += again.diagnosis

    def check(case: Case) -> Result:
        return runner.check(case, failure.fits, selection)

    sentences += needs.sentences(runner.kernel, failure, check, deadline, found_as)
    return dataclasses.replace(failure, diagnosis=tuple(sentences))
