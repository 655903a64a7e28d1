"""`run.json`: the type of each key, and how two headers differ in what they tested."""

from collections.abc import Callable, Mapping
from typing import Any

from attncheck.kernels.naming import Identity
from attncheck.properties.verdict.result import STATUSES
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.family import FAMILIES
from attncheck.reference.fields import Reader, choice, flag, integer, real
from attncheck.suites.claims import claims_of

Header = dict[str, Any]

_REQUIRED = ("architecture", "device", "versions", "kernels")
_SETTINGS = {
    "suite_digest": "the suite's cases",
    "seed": "the seed",
    "properties": "the properties",
    "architecture": "the architecture",
}


def read(given: object) -> Header:
    """Return the header without its nulls, or raise `InputError` for a key of the wrong type."""
    header: Header = _HEADER(given)
    for key in (each for each in _REQUIRED if each not in header):
        raise InputError(f"it has no {key}")
    return header


def identity(header: Header, kernel: str) -> Identity:
    about = header["kernels"].get(kernel, {})
    return Identity(
        kernel, about.get("address"), (*about.get("aliases", ()),), header.get("folder")
    )


def differences(first: Header, second: Header, *, across_machines: bool = False) -> list[str]:
    """Return a phrase for each difference that would keep two runs from being parts of one.

    Machines may differ in their driver, their patch of Python and what they compiled or installed.
    """
    found = [
        f"{what} changed" + (f" from {old} to {new}" if key != "suite_digest" else "")
        for key, what in _SETTINGS.items()
        if (old := first.get(key)) != (new := second.get(key))
    ]
    if (old := first.get("budget", 1)) != (new := second.get("budget", 1)):
        found.append(f"the budget changed from version {old} to {new}")
    versions = [_toolchain(each["versions"], across_machines) for each in (first, second)]
    found += _changes("the toolchain", *versions)
    olds, news = _by_short_name(first), _by_short_name(second)
    if olds.keys() != news.keys():
        return [*found, f"the kernels changed from {', '.join(olds)} to {', '.join(news)}"]
    for name, before in olds.items():
        if changed := changed_sources(before, news[name], across_machines=across_machines):
            found.append(f"the source of {name} changed ({', '.join(changed)})")
        for key, what in _OF_A_KERNEL.items():
            if key in before and key in news[name]:  # an earlier release recorded less
                found += _changes(f"the {what} of {name}", before[key], news[name][key])
    return found


def changed_sources(first: Header, second: Header, *, across_machines: bool = False) -> list[str]:
    """Return the modules whose digests differ between two tables of one kernel."""
    old, new = first.get("sources"), second.get("sources")
    if not (old and new):
        digests = {each.get("source_digest") for each in (first, second)} - {None}
        return ["its function's file"] * (len(digests) > 1)
    if across_machines:
        return [x for x in old if "(" not in x and old[x] != new.get(x, old[x])]
    return [name for name in old | new if old.get(name) != new.get(name)]


def _toolchain(versions: Mapping[str, str], across_machines: bool) -> Mapping[str, object]:
    python = ".".join(versions.get("python", "").split(".")[:2])
    return {**versions, "driver": None, "python": python} if across_machines else versions


def _by_short_name(header: Header) -> dict[str, Header]:
    every = [identity(header, name) for name in header["kernels"]]
    return {each.shortest(every): header["kernels"][each.name] for each in every}


def _changes(what: str, first: Any, second: Any) -> list[str]:
    if isinstance(first, list):
        first, second = (dict.fromkeys(each, "present") for each in (first, second))
    parts = [
        f"{key} from {first.get(key) or 'none'} to {second.get(key) or 'none'}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
    return [f"{what} changed: {', '.join(parts)}"] if parts else []


def _of_type(kind: type, wanted: str) -> Reader:
    def read(value: object) -> object:
        if not isinstance(value, kind):
            raise InputError(f"expected {wanted}, got {brief(value)}")
        return value

    return read


def _list(reader: Reader) -> Reader:
    return lambda value: [*map(reader, _of_type(list, "a list")(value))]


def _table(reader_of: Callable[[str], Reader | None], *, has_nulls: bool = False) -> Reader:
    def read(value: object) -> dict[str, Any]:
        found = {}
        for key, each in _of_type(dict, "an object")(value).items():
            if each is not None or not has_nulls:
                with about(key):
                    found[key] = reader(each) if (reader := reader_of(key)) else each
        return found

    return read


def _shard(value: object) -> list[int]:
    numbers: list[int] = _list(integer(1, 10**5))(value)
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise InputError(f"expected [I, N] with I from 1 to N, got {brief(value)}")
    return numbers


def _arithmetic(value: object) -> dict[str, Any]:
    given = _table(lambda _: None)(value)
    for key in given.keys() - vars(Arithmetic()):
        raise unknown("key", key, vars(Arithmetic()))
    return vars(Arithmetic(**given))


def _kernel(value: object) -> Header:
    found: Header = _table(_KERNEL.get, has_nulls=True)(value)
    with about("claims"):
        claims_of(found)
    return found


_text, _count = _of_type(str, "text"), integer(0, 2**63)
_texts, _seconds = _table(lambda _: _text), real(lambda seconds: seconds > 0, "seconds")
_OF_A_KERNEL = {
    "versions": "libraries",
    "arithmetic": "arithmetic",
    "declared": "declarations",
    "exempt": "exemptions",
    "claims": "claims",
    "features": "features",
}
_KERNEL: dict[str, Reader] = {
    **dict.fromkeys(("address", "source_digest", "like", "like_place"), _text),
    **dict.fromkeys(("aliases", "exempt", "features", "undrawn", "refused"), _list(_text)),
    **dict.fromkeys(("sources", "versions", "declared"), _texts),
    "entries": _table(lambda _: _table(lambda _: None)),
    "op": lambda value: choice(*FAMILIES)(value),
    "arithmetic": _arithmetic,
    "claims": _table(lambda _: None),
    "least_tested": _count,
}
_SUMMARY: dict[str, Reader] = {
    **dict.fromkeys(
        (*STATUSES, "left_out", "skipped", "retried", "steered", "avoided", "mishaps"), _count
    ),
    **dict.fromkeys(("cut_short", "timed_out"), flag),
    **dict.fromkeys(("pairs", "triples"), _list(_count)),
    "note": _text,
    **dict.fromkeys(("not_reached", "untried"), _list(_text)),
}
_KEYS: dict[str, Reader] = {
    **dict.fromkeys(("id", "started", "finished", "by", "folder", "suite", "suite_digest"), _text),
    **dict.fromkeys(("like", "adiffs", "reference", "reference_device"), _text),
    **dict.fromkeys(("device", "device_name", "architecture"), _text),
    **dict.fromkeys(("seed", "cases", "workers", "budget"), _count),
    **dict.fromkeys(("time", "timeout"), _seconds),
    **dict.fromkeys(("properties", "devices"), _list(_text)),
    **dict.fromkeys(("steer", "properties_by_suite"), flag),
    "shard": _shard,
    "versions": _texts,
    "kernels": _table(lambda _: _kernel),
    "summary": _table(lambda _: _table(_SUMMARY.get, has_nulls=True)),
}
_HEADER = _table(_KEYS.get, has_nulls=True)
