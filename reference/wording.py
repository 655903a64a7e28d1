"""Small pieces of the text that attncheck prints."""

import re
from collections.abc import Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# GitHub Actions obeys `::` at the start of a line, however it is indented. It and others obey the
# rest anywhere.
_CI_COMMAND = re.compile(r"(?m)(^[^\S\n]*:)(?=:)|(#)(?=#(?:vso|teamcity)?\[)")


def printable(text: str) -> str:
    """Return the text with escapes for the characters that a terminal obeys or XML cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def for_a_log(text: str) -> str:
    """Return the text with a backslash inside whatever a CI system would read as a command."""
    return _CI_COMMAND.sub(r"\g<0>\\", text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(names: Sequence[str], word: str = "and", most: int = 8) -> str:
    """Return the names as a phrase, with a count in place of any beyond `most`."""
    names = [*names[: most - 1], f"{len(names) - most + 1:,} more"] if names[most:] else names
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def paragraph(headline: str, lines: Sequence[str]) -> str:
    return for_a_log("\n  ".join("\n".join([headline, *lines]).splitlines()))
