"""Configurations: sets of cases for which a library compiles once."""

from collections.abc import Iterable
from typing import Any

from attncheck.reference.base_case import BaseCase
from attncheck.reference.case import READERS
from attncheck.reference.choices import Choices
from attncheck.reference.features import BY_FIELD

NEVER_COMPILED_IN = ("seed", "values", "sample_rows")
FIELDS = (*(name for name in READERS if name not in NEVER_COMPILED_IN), "group", "gqa")
# The values that a feature takes while its presence is held fixed. Messages list numbers first.
_WHEN_ON = [(name, feature.when_on) for name, feature in BY_FIELD.items() if feature.when_on]
WHEN_ON = dict(sorted(_WHEN_ON, key=lambda each: isinstance(each[1][0], str)))


def like(case: BaseCase, fields: Iterable[str], features: Iterable[str]) -> Choices:
    """Return the cases that share this one's values of `fields`, and its use of `features`."""
    allowed: dict[str, Any] = {}
    for name in features:
        value, on = getattr(case, name), WHEN_ON[name]
        is_off = value == case.schema.off[name]
        allowed[name] = [value] if is_off else on if isinstance(on, range) else [*on, value]
    for name in fields:
        value = getattr(case, name)
        if case.uses(name) and (name != "align" or value):
            allowed[name] = value if isinstance(value, tuple) else [value]
    return Choices(allowed, case.schema)
