"""Which toolchains an entry is about."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from attncheck.reference.errors import InputError, about, brief
from attncheck.reference.fields import word
from attncheck.suites import files

_RELEASE = re.compile(r"\d+(\.\d+)*((a|b|rc)\d*)?")


@dataclass(frozen=True)
class Versions:
    """For each library, its alternatives: a version's leading parts, or a range as pip has them."""

    wanted: Mapping[str, tuple[str, ...]]

    @classmethod
    def read(cls, given: object) -> "Versions":
        wanted = {}
        for library, entry in files.table(given).items():
            with about(library):
                wanted[library] = tuple(map(_read, files.listed(entry)))
                if not wanted[library]:
                    raise InputError("the list is empty")
        return cls(wanted)

    def hold(self, versions: Mapping[str, str]) -> bool:
        found = {word(library): str(version).lower() for library, version in versions.items()}
        return all(
            library in found and any(_matches(each, found[library]) for each in alternatives)
            for library, alternatives in self.wanted.items()
        )

    def written(self) -> dict[str, Any]:
        return {key: each[0] if len(each) == 1 else list(each) for key, each in self.wanted.items()}

    def __str__(self) -> str:
        return ", ".join(f"{key} {' or '.join(each)}" for key, each in self.wanted.items())


def _read(value: object) -> str:
    if type(value) not in (str, int) or not str(value).strip():
        raise InputError(f'write the version in quotes, such as "2.10", not {brief(value)}')
    text = str(value).strip().lower()
    if text[0] not in "<>=!~" and re.search("[, ]", text):
        raise InputError(f'list several versions as ["2.9", "2.13"], not as {text!r}')
    if text[0] in "<>=!~":
        try:
            SpecifierSet(text)
        except InvalidSpecifier:
            raise InputError(f'expected a range such as ">=2.9,<2.12", got {text!r}') from None
    return text


def _matches(wanted: str, found: str) -> bool:
    if wanted[0] not in "<>=!~":
        return re.match(rf"{re.escape(wanted.removesuffix('.*'))}(?!\d)", found) is not None
    release = _RELEASE.match(found)  # builds add all sorts of suffixes
    return release is not None and SpecifierSet(wanted).contains(release[0], prereleases=True)
