"""Configurations: sets of cases for which a library compiles once."""

from collections.abc import Iterable
from typing import Any

from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.choices import Choices
from attncheck.reference.fields import BIASES, MASKS, READERS

FIELDS = (
    *(name for name in READERS if name not in ("seed", "values", "sample_rows")),
    "group",
    "gqa",
)
# The values that a feature takes while its presence is held fixed.
WHEN_ON: dict[str, Any] = {
    "window_left": range(2**31),
    "window_right": range(2**31),
    "sink_tokens": range(1, 2**31),
    "softcap": (30.0, 50.0, 5.0, 1.0),
    "dropout_p": (0.5, 0.1, 0.17, 0.9),
    "num_splits": range(2, 1025),
    "mask": MASKS[1:],
    "bias": BIASES[1:],
}


def like(case: Case, fields: Iterable[str], features: Iterable[str]) -> Choices:
    """With the case's values of those fields, and with those features on where it has them on."""
    allowed: dict[str, Any] = {}
    for name in features:
        value, on = getattr(case, name), WHEN_ON[name]
        is_off = value == DEFAULTS[name]
        allowed[name] = [value] if is_off else on if isinstance(on, range) else [*on, value]
    for name in fields:
        value = getattr(case, name)
        if case.uses(name) and (name != "align" or value):
            allowed[name] = value if isinstance(value, tuple) else [value]
    return Choices(allowed)
