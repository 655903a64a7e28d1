"""Changing a user's file. Their comments, order, spellings and line ends stay as they are."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from attncheck.adiffs.entry import Entry
from attncheck.adiffs.folders import ADIFFS_VERSION, Adiffs, parse
from attncheck.adiffs.versions import Versions
from attncheck.reference.errors import InputError, about
from attncheck.reference.fields import word
from attncheck.suites import files

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Draft:
    """Changes to one architecture's file. Nothing is written until `save`."""

    def __init__(self, adiffs: Adiffs, architecture: str, *, heading: str = "") -> None:
        self.path, self._architecture = adiffs.path_of(architecture), architecture
        if self.path.exists():
            self._text = self._before = files.read_text(self.path, "adiffs file")
        else:
            self._before = ""
            self._text = f"{heading}version = {ADIFFS_VERSION}\n"
            if heading or architecture not in adiffs.shipped:  # or it inherits the shipped tier
                self._text += 'tier = "supported"\n'
        self._first = self._text
        self._reread()

    def put(self, entry: Entry) -> None:
        """Append the entry, or update the one of its name."""
        names = [each.name for each in self.known.entries]
        if entry.name not in names:
            self.append("entry", entry.written())
            return
        place = names.index(entry.name)
        old = self.known.entries[place].written()
        changes = {key: value for key, value in entry.written().items() if value != old.get(key)}
        self._edit(lambda document: _update(_tables(document)[place], changes))

    def append(self, name: str, table: Mapping[str, Any]) -> None:
        """Add a table to the array of that name, spelled as the file spells it."""
        key = next(iter(re.findall(rf"(?im)^\s*\[\[\s*({name})\s*\]\]", self._text)), name)
        lines = [line for item in table.items() for line in _lines(*item)]
        self._text = "\n".join([self._text.rstrip("\n"), "", f"[[{key}]]", *lines, ""])
        self._reread()

    def mark_experimental(self, versions: Versions) -> None:
        if versions not in self.known.experimental_with:
            listed = [each.written() for each in (*self.known.experimental_with, versions)]
            self._edit(lambda document: _update(document, {"experimental_with": listed}))

    @property
    def is_changed(self) -> bool:
        return self._text != self._first

    def save(self) -> None:
        text, encoding = self._text, "utf-8"
        if self.path.exists():
            if files.read_text(self.path, "adiffs file") != self._before:
                raise InputError(f"{self.path} was changed meanwhile, so nothing was written")
            data = self.path.read_bytes()
            encoding = next((x for mark, x in _MARKS.items() if data.startswith(mark)), encoding)
            try:
                text = text.replace("\n", "\r\n") if "\r\n" in data.decode(encoding) else text
            except UnicodeDecodeError:
                raise InputError(
                    f"save {self.path} as UTF-8 first, or its text may be garbled"
                ) from None
        files.save(self.path, text, encoding)

    def _edit(self, change: Callable[[Any], None]) -> None:
        try:
            document = tomlkit.parse(self._text)
            change(document)
        except TOMLKitError as error:
            raise InputError(f"{self.path} cannot be changed as it is laid out: {error}") from None
        self._text = tomlkit.dumps(document)
        self._reread()

    def _reread(self) -> None:
        with about(f"{self.path} is unchanged: write each of its entries under [[entry]]"):
            self.known = parse(self._text, self._architecture)


def _tables(document: Any) -> list[Any]:
    found = (value for key, value in document.items() if word(key) == "entry")
    return [table for each in found for table in (each if isinstance(each, list) else [each])]


def _update(table: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        key = next((each for each in table if word(each) == name), name)
        if isinstance(value, Mapping) and isinstance(table.get(key), Mapping):
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = tomlkit.value(_inline(value))


def _lines(key: str, value: Any) -> list[str]:
    if key in (
        "when",
        "error",
        "drift",
    ):  # a line for each part, so that a diff shows which changed
        return [f"{key}.{name} = {_inline(part)}" for name, part in value.items()]
    if key == "examples" and len(value) > 1:
        return [f"{key} = [", *(f"    {_inline(each)}," for each in value), "]"]
    return [f"{key} = {_inline(value)}"]


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        items = (f"{tomlkit.key(key).as_string()} = {_inline(x)}" for key, x in value.items())
        return f"{{ {', '.join(items)} }}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str):  # JSON's escapes are TOML's, and tomlkit writes some that are newer
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(tomlkit.item(value).as_string())
