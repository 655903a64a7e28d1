"""Running a kernel's code so that it cannot take the harness with it."""

import contextlib
import os
from collections.abc import Iterator

from attncheck.reference.errors import Unsupported

_SKIPS = ("Skipped", "SkipTest")  # pytest's and unittest's


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Undo a change of folder, end a forked child that returns here, and make a skip a decline.

    pytest's other outcomes are no `Exception`, so they are raised again as one.
    """
    process = os.getpid()
    try:
        with contextlib.chdir(os.curdir):
            yield
    except BaseException as error:
        if (name := type(error).__name__) in _SKIPS:
            raise Unsupported(f"the kernel skipped: {error}") from None
        if isinstance(error, Exception | KeyboardInterrupt | SystemExit):
            raise
        raise RuntimeError(f"{name}: {error}").with_traceback(error.__traceback__) from None
    finally:
        if os.getpid() != process:  # or it would answer, and write, beside its parent
            os._exit(0)
