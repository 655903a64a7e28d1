"""What a worker or a reproducer's recording is told while a case is checked."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from attncheck.reference.base_case import BaseCase


class Observer(NamedTuple):
    #: Told of each `Call` before a pass of it runs, with "forward", "backward" or "replay".
    on_pass: Callable[[Any, str], None] = lambda call, direction: None
    #: Entered around each pass, so that a worker can time it.
    around_pass: Callable[[], AbstractContextManager[object]] = nullcontext
    #: Told of each trial and any other case that it runs, so that a crash is laid to the right one.
    on_trial: Callable[[str | None, BaseCase | None], None] = lambda trial, variant: None
    #: Told the `Result` of values that passed, if trials may follow.
    on_compared: Callable[[Any], None] = lambda result: None
    #: Told when the fused path is entered and safely left, so that its crash blames no kernel.
    on_fused: Callable[[bool], None] = lambda is_in_use: None
    #: Told that the case has rows which the kernel leaves undefined, so that a crash declines it.
    on_undefined: Callable[[], None] = lambda: None
    #: The host waits for the GPU after each pass, so that the call at fault is the one to raise.
    waits: bool = True


UNOBSERVED = Observer()
