"""Letting `-k` choose items by their case's fields, although it takes no `=` or comma."""

import re
from collections.abc import Mapping

_SPELLING = str.maketrans("=,", ":+")
_WORD = re.compile(r"[^\s()]*=[^\s()]*")
_ONE_FIELD = re.compile(r"\w+=[^=\]]*[^=\]-]")


def keywords_of(name: str) -> set[str]:
    """Return an item's name as `-k` can spell it: as it is, and with a dash after each field."""
    spelled = name.translate(_SPELLING)
    return {spelled, spelled.removesuffix("]") + "-"}


def defaults_of(fields: Mapping[str, str], expression: str) -> set[str]:
    """Return those of a case's fields that a respelled expression asks for.

    An id leaves out the defaults. If all were keywords, `-k causal` would choose every item.
    """
    words = (f"-{name}={value}-".translate(_SPELLING) for name, value in fields.items())
    return {each for each in words if each in expression.lower()}


def respelled(expression: str) -> str:
    """Return a `-k` expression in that spelling. `head_dim=12` does not choose `head_dim=128`."""

    def word(match: re.Match[str]) -> str:
        return (f"-{match[0]}-" if _ONE_FIELD.fullmatch(match[0]) else match[0]).translate(
            _SPELLING
        )

    return _WORD.sub(word, expression)
