"""Suite files: which cases a run draws, and how many. `docs/suites.md` gives the format."""

from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from attncheck.properties.family import CHECKS
from attncheck.properties.selection import DRAWN_TRIALS, TrialSelection, members
from attncheck.properties.trials import read_selection
from attncheck.reference.base_case import BaseCase
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, about, brief, unknown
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
    include: tuple[Case, ...] = ()
    draw: Choices

    def admits(self, case: BaseCase) -> bool:
        """Return whether it might draw the case."""
        cost = CHECKS[case.schema.op].cost
        fits = case.size <= self.max_elements or cost(case) <= (self.max_cost or 0)
        return fits and not self.draw.refusal(case)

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
        on_gpu = _settings(files.table(table.pop("gpu", {})))
        settings: dict[str, Any] = {"draw": Choices(), **_settings(table)}
    if gpu:
        settings |= on_gpu | {"draw": settings["draw"] | on_gpu.get("draw", Choices())}
    return Suite(name=name, **settings)


def _included(value: object) -> tuple[Case, ...]:
    cases = []
    for number, text in enumerate(files.listed(value), 1):
        with about(f"case {number}"):
            if not isinstance(text, str):
                raise InputError(f"expected a case as text, got {brief(text)}")
            cases.append(Case.parse(text))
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
    "include": _included,
    "draw": lambda value: Choices(files.table(value)),
}


def _settings(table: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in table.items():
        if key not in _READERS:
            if key in Case.__dataclass_fields__:
                raise InputError(f"{key} is a case field, so it belongs under [draw]")
            raise unknown("key", key, [*_READERS, "version", "gpu"])
        with about(key):
            settings[key] = _READERS[key](value)
    return settings
