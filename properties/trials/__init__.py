"""The properties beyond the comparison of values. Each is made of trials on a case that passed."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.autotuning import pins
from attncheck.properties.calling import raised
from attncheck.properties.checked_case import CheckedCase, NotApplicable, Trial, require
from attncheck.properties.expectations.memory import is_out_of_memory
from attncheck.properties.selection import (
    DRAWN_TRIALS,
    OPT_IN,
    TrialSelection,
    members,
    property_of,
    read_names,
)
from attncheck.properties.trials import (
    autotune,
    independence,
    invariance,
    lse_gradient,
    mask_offsets,
    offsets,
    poison,
    readback,
    result_offsets,
    serving,
    spare_room,
    state,
    views,
)
from attncheck.properties.verdict.result import Result
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, Unsupported, about, unknown

# `inputs` is not among them: it watches the call whose values are compared.
# Nor is `autotune`, whose trials are as many as that call's configurations, and take no draw.
_MODULES = (
    *(independence, readback, poison, invariance, views, state, offsets, lse_gradient),
    *(mask_offsets, result_offsets, spare_room, serving),
)
TRIALS: dict[str, Trial] = {name: x for module in _MODULES for name, x in module.TRIALS.items()}
# The scores and elements that the trials of one case may go through, in some seconds.
_WORK = {"cpu": 2**24, "cuda": 2**30}
# The properties whose trials judge only by the case's own expectation.
_BESIDE_UNDEFINED_ROWS = ("padding", "freed", "guards", "views", "repeat", "offsets", "spare-room")
_MOST_PENDING = 8  # verdicts, each of which holds its tensors
_WORTH_ALL_DRAWN = 32  # a drawn case that costs over this share of that gets one trial, or none


def read_selection(given: object) -> tuple[str, ...]:
    names = read_names(given)
    for name in names:
        if ":" in name and name not in TRIALS and not pins.is_pin(name):
            raise unknown("trial", name, TRIALS)
    return names


def exemptions(kernel: Kernel) -> frozenset[str]:
    with about(f"kernel {kernel.name}: exempt"):
        if any(map(pins.is_pin, kernel.exempt)):
            raise InputError("it takes autotune as a whole; prune a configuration to leave it out")
        return members(read_selection(kernel.exempt)) if kernel.exempt else frozenset()


def fitted(
    selection: TrialSelection, kernel: Kernel, case: Case, device: torch.device
) -> TrialSelection:
    """Drop what the kernel is exempt from. Unless trials were named, give a large case few."""
    if selection.names == TrialSelection().names:
        tokens = case.batch * (case.heads_q * case.max_q + case.heads_kv * case.max_k)
        affordable = _WORK[device.type] // (case.scores + tokens * (case.head_dim + case.value_dim))
        most = max(affordable, DRAWN_TRIALS) if selection.most is None else selection.most
        if selection.most == DRAWN_TRIALS and affordable < _WORTH_ALL_DRAWN:
            most = int(affordable > 1)
        names = selection.names | {*OPT_IN * kernel.rejects_bad_metadata}
        selection = dataclasses.replace(selection, most=most, names=names)
    if selection.most is not None and selection.most >= len(TRIALS):
        selection = dataclasses.replace(selection, most=None)
    if selection.within:  # a drawn case, which is not worth another compilation
        within = selection.within & kernel.configuration(case)
        selection = dataclasses.replace(selection, within=within)
    if not (exempt := TrialSelection(names=exemptions(kernel))).names:
        return selection
    every = (*TRIALS, "inputs", pins.PROPERTY, *filter(pins.is_pin, selection.names))
    names = frozenset(x for x in every if selection.has(x) and not exempt.has(x))
    return dataclasses.replace(selection, names=names)


def made(checked: CheckedCase, compared: Result, selection: TrialSelection) -> Result:
    """Return the comparison's result with the trials that passed, or the first that failed."""
    done, left = list(compared.trials), math.inf if selection.most is None else selection.most
    if compared.status == "pass" and selection.names:
        checked.observer.on_compared(compared)
        checked.deadline = time.monotonic() + selection.seconds
    if compared.failed and compared.measurements and selection.has("freed"):
        trials: Iterator[tuple[str, Trial, bool]] = iter([("freed", poison.BLAME_FREED, True)])
    else:
        trials = _in_order(checked, selection) if compared.status == "pass" else iter(())
    is_quick = compared.status == "pass" and checked.expectation.is_fused
    checked.pending, failure = [] if is_quick and not checked.observer.waits else None, None
    try:
        for name, trial, always in trials:
            if failure or (left <= 0 and not always):
                break
            with suppress(NotApplicable):
                failure = _make(checked, name, partial(_begun, checked, name, trial))
                done.append(name)
                left -= not always
            if len(checked.pending or ()) >= _MOST_PENDING:
                failure = _first_pending(checked) or failure
        if not (failure and failure.kind == "error" and raised.device_fault(checked.device)):
            failure = _first_pending(checked) or failure
    finally:
        checked.deadline, checked.pending = math.inf, None
        checked.begin(None)
    if failure and (failure.measurements or not compared.failed):
        before = itertools.takewhile(lambda name: name != failure.trial, done)
        return dataclasses.replace(failure, trials=(*before, str(failure.trial)))
    return compared if compared.failed else dataclasses.replace(compared, trials=tuple(done))


def _first_pending(checked: CheckedCase) -> Result | None:
    """Read the verdicts that were put off, and return the first failure among them."""
    if not (pending := checked.pending):
        return None
    checked.pending = None
    for trial, variant, finish in pending:
        checked.trial, checked.variant = trial, variant
        with suppress(NotApplicable):
            if failure := _make(checked, str(trial), finish):
                return failure
    checked.pending = []
    return None


def _in_order(checked: CheckedCase, selection: TrialSelection) -> Iterator[tuple[str, Trial, bool]]:
    """Yield the trials that are always made, and then a draw by weight that the case decides."""
    generator, ranks = random.Random(str(checked.case)), {}
    is_limited = checked.has_undefined_rows
    for name, trial in TRIALS.items():
        wait = generator.expovariate(1)
        if selection.has(name) and not (
            is_limited and property_of(name) not in _BESIDE_UNDEFINED_ROWS
        ):
            weight = trial.weight(checked) if callable(trial.weight) else trial.weight
            ranks[name] = wait / weight
    order = ranks if selection.most is None else sorted(ranks, key=ranks.__getitem__)
    drawn = [(name, TRIALS[name], not ranks[name]) for name in order]
    pinned = [(name, trial, True) for name, trial in autotune.trials(checked, selection)]
    # Where every trial is made, those that may each need a compilation come last.
    yield from drawn + pinned if selection.most is None else pinned + drawn


def _begun(checked: CheckedCase, name: str, trial: Trial) -> Result | None:
    checked.require_time()
    checked.begin(name)
    return trial.make(checked)


def _make(checked: CheckedCase, name: str, work: Callable[[], Result | None]) -> Result | None:
    """Return the failure of a trial's work, which may be an error that the kernel raised."""
    failure = _or_raised(checked, name, work)
    about_it: dict[str, Any] = {"case": checked.case, "variant": checked.variant, "trial": name}
    return failure and dataclasses.replace(failure, **about_it)


def _or_raised(checked: CheckedCase, name: str, work: Callable[[], Result | None]) -> Result | None:
    try:
        return work()
    except NotApplicable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise NotApplicable from None
        # A GPU reports a kernel's fault to whatever comes next, which may be the trial's own work.
        if not raised.device_fault(checked.device):
            if not raised.is_from_a_call(error):
                raise
            require(not checked.has_undefined_rows)
        failure = raised.result_of_raising(checked.kernel.name, checked.case, error)
        failure = dataclasses.replace(failure, trial=name)
        on = f", on {checked.variant}" if checked.variant else ""
        when = f"That was in a further call for the {failure.broken} property{on}."
        return dataclasses.replace(failure, message=f"{failure.message}\n{when}")
