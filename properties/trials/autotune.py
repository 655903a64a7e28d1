"""The case again, with an autotuner held to each configuration that it could have chosen."""

import dataclasses
import math
import random
from collections.abc import Iterator
from functools import partial

from attncheck.properties.autotuning import pins
from attncheck.properties.autotuning.tuners import Tuners
from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.selection import TrialSelection
from attncheck.properties.trials import poison
from attncheck.properties.verdict.judge import copied
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase

POISONED = "and with NaN in newly allocated memory"
# A case with few trials gets this many of a kernel's configurations, or this share if that is
# more. Each configuration then has a quarter of the cases, however many there are.
_LEAST, _SHARE = 3, 1 / 4


def trials(checked: CheckedCase, selection: TrialSelection) -> Iterator[tuple[str, Trial]]:
    """Yield a trial for each of the case's pins. Which won makes no difference to them."""
    if (tuners := checked.tuners) is not None:
        for pin in chosen(tuners, checked.case, selection):
            yield pin, Trial(partial(_pinned, tuners, pin))


def chosen(tuners: Tuners, case: BaseCase, selection: TrialSelection) -> Iterator[str]:
    for offered in pins.by_kernel(filter(selection.has, tuners.offered)).values():
        drawn = sorted(offered, key=lambda pin: random.Random(f"{case} {pin}").random())
        if (most := selection.most) is not None:
            del drawn[most if most < 2 else max(_LEAST, math.ceil(_SHARE * len(offered))) :]
        yield from (pin for pin in offered if pin in drawn or pin in selection.names)


def _pinned(tuners: Tuners, pin: str, checked: CheckedCase) -> Result | None:
    require(not (checked.is_random and checked.has_undefined_rows))
    # The verdict is read at once, since the calls that label a failure need the pin too.
    checked = dataclasses.replace(checked, pending=None)
    when = f"with {pins.described(pin)}"
    with tuners.pinned(pin) as pinning:
        if tuners.exempt.has("freed"):
            got = copied(checked.call().run())
        else:  # or rows that it never writes would hold what the last configuration left there
            got, when = poison.with_fresh_memory_of(checked, 0xFF), f"{when}, {POISONED}"
        require(pinning.is_used and not pinning.refusal)
        if checked.is_random:  # the mask may follow the tiles
            return checked.right_for(checked.problem, got, when)
        return checked.unchanged(got, when)
