"""A whole check under one pin, and whether a failure is the fault of a configuration."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from attncheck.properties.autotuning import pins
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.calling.raised import device_fault
from attncheck.properties.observer import UNOBSERVED, Observer
from attncheck.properties.selection import TrialSelection, selection_of
from attncheck.properties.verdict.result import Result, with_configuration

Check = Callable[[Tuners, TrialSelection], Result]

_MOST_RIVALS = 3  # that must fail too, before a failure is taken to be every configuration's


def checked(check: Check, tuners: Tuners, selection: TrialSelection, observer: Observer) -> Result:
    """Make the check. A selection of just one pin holds for all its calls, the first too."""
    if len(selection.names) == 1 and pins.is_pin(*selection.names):
        return _under_its_pin(check, tuners, selection)
    result = check(tuners, selection)
    if not (result.failed and tuners.offered):
        return result
    if device_fault(tuners.device):  # no further call can be made
        return _laid_to(result, None if result.trial else tuners.raised_in)
    if not selection.has(pins.PROPERTY) and not pins.is_pin(result.trial):
        return result
    quiet = observer._replace(on_compared=UNOBSERVED.on_compared)

    def again(other: TrialSelection) -> Result:
        other = dataclasses.replace(other, likely=result.fits or selection.likely)
        return checked(check, Tuners(quiet, tuners.device, tuners.exempt), other, quiet)

    return with_configuration(_blamed(result, tuners, again))


def _under_its_pin(check: Check, tuners: Tuners, selection: TrialSelection) -> Result:
    (pin,) = selection.names
    with tuners.pinned(pin, holds_all=False) as pinning:
        result = check(tuners, selection)
    if pinning.is_used and not pinning.refusal:
        return _laid_to(result, tuners.raised_in or pin) if result.failed else result
    why = "no autotuner of the call offers it for this case"
    if pinning.refusal:
        why = f"the autotuner would skip it here, for {pinning.refusal}"
        values = dataclasses.replace(selection, names=frozenset())
        result = check(tuners, values)
    return dataclasses.replace(result, unchecked={**result.unchecked, pin: why})


def _laid_to(failure: Result, pin: str | None, before: Sequence[str] = ()) -> Result:
    if pin:
        failure = dataclasses.replace(failure, trial=pin, trials=(*before, pin))
    return with_configuration(failure)


def _blamed(failure: Result, tuners: Tuners, again: Callable[[TrialSelection], Result]) -> Result:
    """Return the failure under the pin of a configuration that fails where another passes."""
    passed = [each for each in failure.trials if each != failure.trial]
    is_pinned = pins.is_pin(failure.trial)
    # After another trial's failure, the winners of the case's own call are known to pass on it.
    is_own = is_pinned or failure.trial in (None, "freed")
    winners = (pin for pin, trial in tuners.chosen.items() if is_own or trial)
    suspects = dict.fromkeys([str(failure.trial)] * is_pinned + [*winners])
    for pin in (each for each in suspects if each in tuners.offered and each not in passed):
        rivals = pins.by_kernel(tuners.offered)[pins.kernel_of(pin)]
        if {*rivals} & {*passed} or _some_rival_passes(pin, rivals, again):
            shown = failure if pin == failure.trial else again(selection_of(pin))
            if shown.failed and shown.trial == pin:
                return _laid_to(shown, pin, passed)
    if is_pinned:  # it may be the second call, or the NaN, that every configuration fails in
        names = frozenset(x for x in ("repeat", "freed") if not tuners.exempt.has(x))
        if (plain := again(TrialSelection(names=names))).failed and plain.trial:
            return dataclasses.replace(plain, trials=(*passed, plain.trial))
    return failure


def _some_rival_passes(
    pin: str, rivals: Sequence[str], again: Callable[[TrialSelection], Result]
) -> bool:
    failures = 0
    for rival in _least_alike_first(pin, rivals):
        result = again(selection_of(rival))
        if result.status == "pass" and rival in result.trials:
            return True
        if (failures := failures + (rival not in result.unchecked)) == _MOST_RIVALS:
            break
    return False


def _least_alike_first(pin: str, rivals: Sequence[str]) -> Iterator[str]:
    """Yield each time the rival with the most settings that none so far has had."""
    seen, left = {*pins.settings_of(pin)}, [each for each in rivals if each != pin]
    while left:
        left.remove(rival := max(left, key=lambda each: len({*pins.settings_of(each)} - seen)))
        seen.update(pins.settings_of(rival))
        yield rival
