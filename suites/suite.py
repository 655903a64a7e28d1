"""Suite files: which cases a run draws, and how many. `docs/suites.md` gives the format."""

import codecs
import tomllib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from attncheck.properties.strategies.picker import DEFAULT_MAX_ELEMENTS
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import Reader, integer, real, word

SUITE_VERSION = 1
MAX_FILE_BYTES = 2**22

read_seconds = real(lambda seconds: seconds > 0, "a number of seconds above 0")


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A suite, as it stands for one kind of device."""

    name: str
    description: str = ""
    cases: int = 500  # drawn for each kernel
    time: float = 60.0  # for the whole search
    shrink_time: float = 10.0  # for each cause
    max_elements: int = DEFAULT_MAX_ELEMENTS
    include: tuple[Case, ...] = ()
    draw: Choices


def shipped() -> list[str]:
    files = resources.files("attncheck.suites").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def load(given: str | Path, *, gpu: bool = False) -> Suite:
    """A shipped suite by name, or a file."""
    if isinstance(given, str) and word(given) in shipped():
        name = word(given)
        return _parse(
            (resources.files("attncheck.suites") / f"{name}.toml").read_bytes(), name, gpu
        )
    path = Path(given).expanduser()
    if not path.suffix and len(path.parts) == 1 and not path.exists():
        raise unknown("suite", str(given), shipped())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the suite {path}: {error.strerror}") from None
    return _parse(data, str(path), gpu)


def _parse(data: bytes, name: str, gpu: bool) -> Suite:
    try:
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"a suite file may have at most {MAX_FILE_BYTES >> 20} MiB")
        table = _lowered(tomllib.loads(_decode(data)))
        if not table:
            raise InputError("the file is empty")
        if str(version := table.pop("version", SUITE_VERSION)) != str(SUITE_VERSION):
            raise InputError(f"suite version {brief(version)} is not known to this attncheck")
        on_gpu = _settings(_table(table.pop("gpu", {})))
        settings: dict[str, Any] = {"draw": Choices(), **_settings(table)}
    except (InputError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name}: {error}") from None
    if gpu:
        settings |= on_gpu | {"draw": settings["draw"] | on_gpu.get("draw", Choices())}
    return Suite(name=name, **settings)


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # only prose can hold such bytes
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"expected a table, got {brief(value)}")
    return value


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {}
    for key, value in table.items():
        if word(key) in lowered:
            raise InputError(f"{word(key)} is given twice")
        lowered[word(key)] = _lowered(value) if isinstance(value, dict) else value
    return lowered


def _included(value: object) -> tuple[Case, ...]:
    cases = []
    for number, text in enumerate(value if isinstance(value, list) else [value], 1):
        with about(f"case {number}"):
            if not isinstance(text, str):
                raise InputError(f"expected a case as text, got {brief(text)}")
            cases.append(Case.parse(text))
    return tuple(cases)


_READERS: dict[str, Reader] = {
    "description": str,
    "cases": integer(0, 10**9),
    "time": read_seconds,
    "shrink_time": real(lambda seconds: seconds >= 0, "a number of seconds"),
    "max_elements": integer(1, 2**40),
    "include": _included,
    "draw": lambda value: Choices(_table(value)),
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
