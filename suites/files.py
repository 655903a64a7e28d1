"""Reading the files that people type, however they were saved, and writing a file whole."""

import codecs
import hashlib
import os
import shutil
import tomllib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from attncheck.reference.errors import InputError, brief
from attncheck.reference.fields import require_version, word

MAX_FILE_BYTES = 2**22


def read_text(path: Path | Traversable, what: str) -> str:
    """Return the text, with LF for every line end."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: the {what} may have at most {MAX_FILE_BYTES >> 20} MiB")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # only prose can hold such bytes
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def parse_toml(text: str, what: str, version: int) -> dict[str, Any]:
    """Return the top table, with its keys in lower case and its `version` checked and removed."""
    try:
        top: dict[str, Any] = _lowered(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(str(error)) from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except (ValueError, OverflowError):  # Python converts at most 4,300 digits
        raise InputError("a whole number in it has too many digits") from None
    if not text.strip() or (not top and what == "suite"):
        raise InputError("the file is empty")
    require_version(what, top.pop("version", 1), version)
    return top


def table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"expected a table, got {brief(value)}")
    return value


def listed(value: object) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return [_lowered(each) for each in value]
    if isinstance(value, int) and value.bit_length() > 1000:
        raise OverflowError
    if not isinstance(value, dict):
        return value
    lowered: dict[str, Any] = {}
    for key, each in value.items():
        name, each = word(key), _lowered(each)
        if name not in lowered:
            lowered[name] = each
        elif _is_tables(each) and _is_tables(lowered[name]):  # [[Entry]] beside [[entry]]
            lowered[name] += each
        else:
            raise InputError(f"{name} is given twice")
    return lowered


def _is_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def digest(content: str | bytes) -> str:
    """Return a short name for the content, which changes whenever that does."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


def save(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Write a file whole, at a path that the user chose. Raise `InputError` if that fails."""
    try:
        write_whole(path, text, encoding)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_whole(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Write the file so that, whatever happens meanwhile, it is either as it was or complete."""
    data = text.encode(encoding, "backslashreplace")
    is_stream = path.parent.as_posix() in ("/dev", "/dev/fd", "/proc/self/fd")
    if is_stream or (path.exists() and not path.is_file()):  # these must not be replaced
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
