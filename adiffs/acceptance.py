"""A change from the baseline that may ship: a weaker declaration, or drift."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attncheck.adiffs.entry import read_each, read_text
from attncheck.kernels.naming import Identity
from attncheck.reference.errors import InputError, about, unknown
from attncheck.reference.family import TENSORS
from attncheck.reference.fields import Reader, real
from attncheck.suites import files


class Growth(NamedTuple):
    """How many times larger a tensor's RMS errors are than the baseline's."""

    mean: float  # geometric, over all cases
    largest: float  # in the group of cases that drifted most

    def allows(self, other: "Growth") -> bool:
        """Return whether the other is no larger, but for the noise of another run."""
        return other.mean <= 1.05 * self.mean and other.largest <= 1.25 * self.largest


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    kernel: tuple[str, ...]
    baseline: str = ""  # the only one that it holds against
    declares: tuple[str, ...] = ()
    drift: Mapping[str, Growth] = field(default_factory=dict)
    reason: str

    def applies(self, kernel: Identity, baseline: str) -> bool:
        return self.baseline in ("", baseline) and any(map(kernel.is_named_by, self.kernel))

    def has(self, declaration: str) -> bool:
        return _plain(declaration) in map(_plain, self.declares)

    def written(self) -> dict[str, Any]:
        """Return its table as it stands in a file."""
        drift = {name: growth._asdict() for name, growth in self.drift.items()}
        kernel = self.kernel[0] if len(self.kernel) == 1 else self.kernel
        table = vars(self) | {"kernel": kernel, "drift": drift}
        return {key: value for key, value in table.items() if value}


def read_acceptance(given: object) -> Acceptance:
    values = {}
    for key, value in files.table(given).items():
        if key not in _READERS:
            raise unknown("key", key, _READERS)
        with about(key):
            values[key] = _READERS[key](value)
    for key in (each for each in ("kernel", "reason") if not values.get(each)):
        raise InputError(f"it needs a {key}")
    if not (values.get("declares") or values.get("drift")):
        raise InputError("it needs what the kernel now declares, or its drift")
    return Acceptance(**values)


def _plain(declaration: str) -> str:
    return re.sub(r"[\s\"']", "", declaration.lower())


def _drift(value: object) -> dict[str, Growth]:
    found, factor = {}, real(lambda number: number > 0, "a factor above 0")
    for name, figures in files.table(value).items():
        if name not in TENSORS:
            raise unknown("tensor", name, TENSORS)
        with about(name):
            if files.table(figures).keys() != {*Growth._fields}:
                raise InputError("give both factors, as { mean = 1.1, largest = 2 }")
            found[name] = Growth(**{key: factor(each) for key, each in figures.items()})
    return found


_READERS: dict[str, Reader] = {
    "kernel": read_each(read_text),
    "baseline": lambda value: read_text(value).lower(),
    "declares": read_each(read_text),
    "drift": _drift,
    "reason": read_text,
}
