"""How long to wait for a call of a kernel, when it may be compiling in a way that we cannot see."""

from dataclasses import dataclass

DEFAULT_TIMEOUT = 30.0
MOST_COMPILE_TIME = 3600.0  # even a compiler that we can see may hang
_GRACE_FACTOR, _LEAST_GRACE = 4, 15.0


@dataclass
class Patience:
    """A late call is given a grace period. If it ends in that, it is timed again, strictly.

    A kernel that has hung and has never needed the grace gets no more of it.
    """

    timeout: float
    slowest: float = 0.0  # of the calls that ended
    hangs: int = 0
    was_late_once: bool = False  # some call was late only the first time

    def limit(self, *, first_call: bool, hurried: bool) -> float:
        """While a hang is shrunk, a call is `hurried`: it needs only to be unusually slow."""
        hangs_needed = 1 if self.slowest else 3  # until a call ends, all may have been compiling
        if self.was_late_once or self.hangs < hangs_needed:
            return max(_GRACE_FACTOR * self.timeout, _LEAST_GRACE)
        limit = min(self.timeout, max(0.5, 5 * self.slowest)) if hurried else self.timeout
        return limit + first_call * 2 * self.slowest
