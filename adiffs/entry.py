"""One known problem. `docs/adiffs.md` gives the format."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck.adiffs.predicate import Predicate
from attncheck.adiffs.versions import Versions
from attncheck.kernels.naming import Identity
from attncheck.properties.selection import TrialSelection, members, read_names
from attncheck.properties.verdict.result import KINDS
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.family import TENSORS, parse_case
from attncheck.reference.fields import Reader, choice, flag, integer, real
from attncheck.suites import files

SYMPTOMS = tuple(kind for kind in KINDS if kind != "imprecise")
FIGURES = {  # with the wording of each
    "worst": "{:g} sigma",
    "rms": "RMS {:g}",
    "mean": "mean {:g}",
    "absolute": "{:g} absolute",
}
_EXTENT = (
    *("kind", "when", "properties", "symptoms", "message", "tensors"),
    *("error", "budget", "examples"),
)
_IN_VALUES = {"wrong": "wrong values", "nan": "NaN"}

Errors = Mapping[str, Mapping[str, float]]  # by tensor, then by figure


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An accuracy gap, which raises limits, or a defect, which never does."""

    name: str
    kind: str
    kernel: tuple[str, ...]
    versions: Versions = field(default_factory=lambda: Versions({}))
    when: Predicate = field(default_factory=lambda: Predicate({}))
    properties: tuple[str, ...] = ()  # if it shows only under these
    symptoms: tuple[str, ...] = ()
    message: str = ""  # part of the error that the kernel raises
    tensors: tuple[str, ...] = ()
    error: Errors = field(default_factory=dict)
    budget: int = 1  # the version that its sigmas are in
    flaky: bool = False  # the same case may pass in one run and fail in the next
    accepted: bool = False
    reason: str
    link: str = ""
    source: str = ""
    examples: tuple[str, ...] = ()
    shipped: bool = False

    @property
    def is_gap(self) -> bool:
        return self.kind == "gap"

    @property
    def blocks(self) -> bool:
        return not self.is_gap and not self.accepted

    @property
    def label(self) -> str:
        return "accuracy gap" if self.is_gap else "defect" if self.accepted else "unaccepted defect"

    @property
    def extent(self) -> dict[str, Any]:
        """The keys of its table that decide which failures of its kernel it covers."""
        return {key: value for key, value in self.written().items() if key in _EXTENT}

    def names(self, kernel: Identity) -> bool:
        return any(map(kernel.is_named_by, self.kernel))

    def applies(self, kernel: Identity, versions: Mapping[str, str]) -> bool:
        return self.names(kernel) and self.versions.hold(versions)

    def is_about(self, trial: str | None) -> bool:
        return not self.properties or bool(
            trial and TrialSelection(names=members(self.properties)).has(trial)
        )

    def effect(self) -> str:
        """Describe what a user of the kernel would see."""
        under = f", under {' or '.join(self.properties)}" if self.properties else ""
        return self._symptoms() + under

    def _symptoms(self) -> str:
        if self.is_gap:
            return "; ".join(f"{name} {_size(each)}" for name, each in self.error.items())
        values = " or ".join(x for key, x in _IN_VALUES.items() if key in self.symptoms)
        parts = [f"{values} in {', '.join(self.tensors)}"] if values else []
        if sizes := [each["absolute"] for each in self.error.values() if "absolute" in each]:
            parts = [f"{each}, off by up to {max(sizes):g}" for each in parts]
        others = dict.fromkeys(KINDS[each] for each in self.symptoms if each not in _IN_VALUES)
        parts += [f"{each} ({self.message})" if self.message else each for each in others]
        return "; or ".join(parts)

    def written(self) -> dict[str, Any]:
        """Return the entry's table as it stands in a file."""
        table = {key: getattr(self, key) for key in _READERS}
        table |= {key: list(value) for key, value in table.items() if isinstance(value, tuple)}
        table |= {
            "kernel": self.kernel[0] if len(self.kernel) == 1 else list(self.kernel),
            "versions": self.versions.written(),
            "when": self.when.written(),
            "error": {name: dict(figures) for name, figures in self.error.items()},
            "budget": self.budget if self.budget > 1 else None,
            "flaky": self.flaky or None,
            "accepted": None if self.is_gap else self.accepted,
        }
        return {key: value for key, value in table.items() if value or value is False}


def read_entry(given: object, default_name: str, *, shipped: bool) -> Entry:
    values: dict[str, Any] = {"name": default_name}
    for key, value in files.table(given).items():
        if key not in _READERS:
            if key in Case.__dataclass_fields__:
                raise InputError(f"{key} is a case field, so write it as when.{key}")
            raise unknown("key", key, _READERS)
        with about(key):
            values[key] = _READERS[key](value)
    for key in ("name", "kind", "kernel", "reason"):
        if not values.get(key):
            raise InputError(f"it needs a {key}")
    errors, tensors = values.get("error", {}), values.get("tensors", ())
    if values["kind"] == "gap":
        for key in sorted(values.keys() & {"symptoms", "message", "accepted"}):
            raise InputError(f"{key} is for defects; a gap only raises limits")
        if not errors or (tensors and {*tensors} != errors.keys()):
            raise InputError(
                "a gap needs each tensor's measured error, as error.dq = { worst = 8 }"
            )
        values["tensors"] = tuple(errors)
    elif not values.get("symptoms"):
        raise InputError(f"a defect needs its symptoms, from {', '.join(SYMPTOMS)}")
    elif not tensors and {"wrong", "nan"} & {*values["symptoms"]}:
        raise InputError("a defect with wrong or NaN results needs its tensors")
    return Entry(**values, shipped=shipped)


def rounded_up(figure: float) -> float:
    """Return the figure rounded up to three significant digits."""
    if not figure:
        return 0.0
    nearest = float(f"{figure:.3g}")
    step = 10.0 ** (math.floor(math.log10(figure)) - 2)
    return nearest if nearest >= figure else float(f"{nearest + step:.3g}")


def _size(figures: Mapping[str, float]) -> str:
    parts = (wording.format(figures[key]) for key, wording in FIGURES.items() if key in figures)
    return f"up to {', '.join(parts)}"


def read_text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"expected text in quotes, got {brief(value)}")
    return value.strip()


def read_link(value: object) -> str:
    link = read_text(value)
    if link and not re.fullmatch(r"https?://\S+", link, re.IGNORECASE):
        raise InputError(f"expected an http or https address, got {brief(value)}")
    return link


def read_each(reader: Reader) -> Reader:
    return lambda value: tuple(dict.fromkeys(map(reader, files.listed(value))))


def _errors(value: object) -> Errors:
    errors: dict[str, dict[str, float]] = {}
    size = real(lambda figure: figure >= 0, "a number of 0 or more")
    for name, figures in files.table(value).items():
        if name not in TENSORS:
            raise unknown("tensor", name, TENSORS)
        with about(name):
            if not files.table(figures):
                raise InputError(f"give some of {', '.join(FIGURES)}")
            for key in figures.keys() - FIGURES:
                raise unknown("key", key, FIGURES)
            errors[name] = {key: size(figure) for key, figure in figures.items()}
    return errors


_READERS: dict[str, Reader] = {  # in the order in which they are written
    "name": read_text,
    "kind": choice("gap", "defect"),
    "kernel": read_each(read_text),
    "versions": Versions.read,
    "when": Predicate.read,
    "properties": read_names,
    "symptoms": read_each(choice(*SYMPTOMS)),
    "message": read_text,
    "tensors": read_each(choice(*TENSORS, "dropout")),
    "error": _errors,
    "budget": integer(1, 1000),
    "flaky": flag,
    "accepted": flag,
    "reason": read_text,
    "link": read_link,
    "source": read_text,
    "examples": read_each(lambda value: str(parse_case(read_text(value)))),
}
