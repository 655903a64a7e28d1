"""Suite files: which cases a run draws, and how many. `docs/suites.md` gives the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from attncheck.properties.family import CHECKS
from attncheck.properties.selection import DRAWN_TRIALS, TrialSelection, members
from attncheck.properties.trials import read_selection
from attncheck.reference.base_case import DEFAULT_OP, BaseCase
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.family import FAMILIES, op_of, parse_case, read_op, require_own_fields
from attncheck.reference.fields import Reader, flag, integer, real, word
from attncheck.reference.picker import DEFAULT_MAX_ELEMENTS
from attncheck.suites import files
from attncheck.suites.workers.timeouts import DEFAULT_TIMEOUT

SUITE_VERSION = 1
UNLIMITED = 10**9  # cases, when only the time bounds a run

read_seconds = real(lambda seconds: seconds > 0, "a number of seconds above 0")


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A suite, as it stands for one kind of device."""

    name: str
    description: str = ""
    cases: int = 500  # drawn for each kernel
    least_tested: int | None = None  # for each kernel; with fewer, it counts as not tested
    time: float = 60.0  # for the whole search
    shrink_time: float = 10.0  # for each cause
    timeout: float = DEFAULT_TIMEOUT  # for one call of the kernel
    fit: bool = False  # whether the included cases are fitted to what each kernel claims
    max_elements: int = DEFAULT_MAX_ELEMENTS
    usual_elements: int | None = None  # for most cases
    max_cost: int | None = None  # of the cases with long keys. Without it, none are drawn
    long_sums: int = 0  # small cases with one long sum, whatever lengths `draw` allows
    properties: tuple[str, ...] | None = None  # None is all that apply
    trials: int | None = None  # for each case. None is a few if it is drawn, and else all
    include: tuple[BaseCase, ...] = ()
    draw: Choices  # its schema says which family the suite is of
    #: For each further family that it serves, the settings that differ.
    families: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def serves(self, op: str) -> bool:
        """A suite that says nothing of its cases serves every family."""
        is_open = not (self.include or self.draw.allowed or self.families)
        is_open = is_open and self.draw.schema.op == DEFAULT_OP
        return is_open or op == self.draw.schema.op or op in self.families

    @property
    def of_attention(self) -> list[Case]:
        """The included cases, if they are attention's."""
        return [each for each in self.include if isinstance(each, Case)]

    def of(self, op: str) -> "Suite":
        """Return the suite as it stands for kernels of that family."""
        if op == self.draw.schema.op:
            return self
        anything = Choices(schema=FAMILIES[op].case.schema)
        bare = replace(self, draw=anything, include=(), fit=False, max_cost=None, long_sums=0)
        return replace(bare, **self.families.get(op, {}))

    def admits(self, case: BaseCase) -> bool:
        """Return whether it might draw the case."""
        cost, own = CHECKS[case.schema.op].cost, self.of(case.schema.op)
        fits = case.size <= own.max_elements or cost(case) <= (own.max_cost or 0)
        return fits and not own.draw.refusal(case)

    def selection(self, *, is_drawn: bool) -> TrialSelection:
        most = DRAWN_TRIALS if self.trials is None and is_drawn else self.trials
        names = members(self.properties or ["all"])
        return TrialSelection(names=names, most=most, within=self.draw if is_drawn else None)

    @property
    def digest(self) -> str:
        """It changes whenever the cases would."""
        text = repr([self.max_elements, self.fit, sorted(self.draw.allowed.items()), self.include])
        long = (self.max_cost, self.long_sums) if self.max_cost or self.long_sums else ""
        return files.digest(f"{text}{self.usual_elements or ''}{long}")


def shipped() -> list[str]:
    names = (file.name for file in resources.files("attncheck.suites").iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def load(given: str | Path, *, gpu: bool = False) -> Suite:
    """Load a shipped suite by name, or a file."""
    if isinstance(given, str) and (name := word(given).replace("_", "-")) in shipped():
        return _parse(resources.files("attncheck.suites") / f"{name}.toml", name, gpu)
    path = Path(given).expanduser()
    if not path.suffix and len(path.parts) == 1 and not path.exists():
        raise unknown("suite", str(given), shipped())
    return _parse(path, str(path), gpu)


def _parse(path: Path | Traversable, name: str, gpu: bool) -> Suite:
    text = files.read_text(path, "suite")
    with about(name):
        table = files.parse_toml(text, "suite", SUITE_VERSION)
        with about("op"):
            op = read_op(table.pop("op", DEFAULT_OP))
        others = {x: table.pop(x) for x in FAMILIES if x in table and x != op}
        settings, families = _on_the_device(table, op, gpu), {}
        for other, each in others.items():
            with about(other):
                families[other] = _on_the_device(files.table(each), other, gpu)
                for key in sorted(families[other].keys() - {*_OF_A_FAMILY}):
                    raise InputError(f"{key} is for the whole suite, so it belongs at the top")
    return Suite(name=name, families=families, **settings)


def _on_the_device(table: dict[str, Any], op: str, gpu: bool) -> dict[str, Any]:
    anything = Choices(schema=FAMILIES[op].case.schema)
    on_gpu = _settings(files.table(table.pop("gpu", {})), op)
    settings: dict[str, Any] = {"draw": anything, **_settings(table, op)}
    if gpu:
        settings |= on_gpu | {"draw": settings["draw"] | on_gpu.get("draw", anything)}
    return settings


def _draw(op: str, value: object) -> Choices:
    require_own_fields(table := files.table(value), op)
    return Choices(table, FAMILIES[op].case.schema)


def _included(op: str, value: object) -> tuple[BaseCase, ...]:
    cases = []
    for number, text in enumerate(files.listed(value), 1):
        with about(f"case {number}"):
            if not isinstance(text, str):
                raise InputError(f"expected a case as text, got {brief(text)}")
            if op_of(text) != op:
                raise InputError(f"it is of op={op_of(text)}, and the suite of op={op}")
            cases.append(parse_case(text))
    return tuple(cases)


_READERS: dict[str, Reader] = {
    "description": str,
    "cases": integer(0, UNLIMITED),
    "least_tested": integer(1, UNLIMITED),
    "time": read_seconds,
    "shrink_time": real(lambda seconds: seconds >= 0, "a number of seconds"),
    "timeout": read_seconds,
    "fit": flag,
    "max_elements": integer(1, 2**40),
    "usual_elements": integer(1, 2**40),
    "max_cost": integer(1, 2**40),
    "long_sums": integer(0, 100),
    "properties": read_selection,
    "trials": integer(0, 1000),
}
_OF_A_FAMILY = ("max_elements", "usual_elements", "draw", "include")


def _settings(table: dict[str, Any], op: str) -> dict[str, Any]:
    settings, readers = {}, dict(_READERS)
    readers["include"], readers["draw"] = partial(_included, op), partial(_draw, op)
    for key, value in table.items():
        if key not in readers:
            if key in FAMILIES[op].case.schema.readers:
                raise InputError(f"{key} is a case field, so it belongs under [draw]")
            if key == op:
                raise InputError(f"it is of op={op} already, so those keys need no [{op}] table")
            if key in ("op", *FAMILIES):
                raise InputError(f"{key} belongs at the top of the suite, outside any other table")
            raise unknown("key", key, [*readers, "version", "gpu", "op", *FAMILIES])
        with about(key):
            settings[key] = readers[key](value)
    return settings
