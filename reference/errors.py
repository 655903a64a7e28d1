"""The errors that attncheck raises on purpose."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A case, suite, declaration or path cannot be used. The message says why."""


class Unsupported(Exception):
    """Raised by a kernel to decline one case. A declined case is counted and never passes."""


class Unavailable(Exception):
    """A kernel cannot be tested here: its device is missing, or the suite has no case for it."""


class Disagreement(Exception):
    """The reference's fused path has given a wrong result."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Start the message of any `InputError` with what was being read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """Return an error for a name that is not in `known`, with the nearest one or else them all."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    remedy = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(names)}"
    return InputError(f"unknown {what} {brief(name)}; {remedy}")


def brief(value: object) -> str:
    """Return `repr(value)`, cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
