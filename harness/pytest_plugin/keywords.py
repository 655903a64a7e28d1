"""Letting `-k` choose items by their case's fields, although it takes no `=` or comma."""

import re

_SPELLING = str.maketrans("=,", ":+")
_WORD = re.compile(r"[^\s()]*=[^\s()]*")
_ONE_FIELD = re.compile(r"\w+=[^=\]]*[^=\]-]")


def keywords_of(name: str) -> set[str]:
    """Return an item's name as `-k` can spell it: as it is, and with a dash after each field."""
    spelled = name.translate(_SPELLING)
    return {spelled, spelled.removesuffix("]") + "-"}


def respelled(expression: str) -> str:
    """Return a `-k` expression in that spelling. `head_dim=12` does not choose `head_dim=128`."""

    def word(match: re.Match[str]) -> str:
        return (f"-{match[0]}-" if _ONE_FIELD.fullmatch(match[0]) else match[0]).translate(
            _SPELLING
        )

    return _WORD.sub(word, expression)
