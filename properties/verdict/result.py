"""The result of one case on one kernel, and the sentences that explain a measurement."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from attncheck.properties.autotuning import pins
from attncheck.properties.selection import property_of
from attncheck.properties.verdict.key_map import KeyMap
from attncheck.properties.verdict.measurement import WORST_LIMIT, HeatMap, Measurement
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.base_case import BaseCase

STATUSES = ("pass", "fail", "known", "declined", "uninformative", "oom")
TESTED = ("pass", "fail", "known")
KINDS = {
    "wrong": "wrong result",
    "imprecise": "less accurate than declared",
    "nan": "NaN or infinity",
    "shape": "malformed result",
    "dtype": "malformed result",
    "overwrite": "memory overwritten",
    "nondeterministic": "not deterministic as declared",
    "error": "the kernel raised an error",
    "crash": "the kernel crashed",
    "hang": "the kernel hung",
    "leak": "the kernel leaks memory",
}
LSE_GRADIENT = "LSE's gradient"  # as a result that may go unchecked
SOME_TRIALS = "some trials"  # likewise, when their time runs out
FATAL = ("crash", "hang")  # the process does not outlive these
UNREPEATED = {
    "flaky": "It is flaky: it did not fail every time in a fresh process.",
    "order": "It depends on order: in a fresh process it fails only after other calls.",
}
# Quoted text, a list, a size with its unit, and any word with a digit or a slash in it.
_VARYING = re.compile(
    r"""'[^']*'|"[^"]*"|[(\[][-\d\s,.]*[)\]]|[\d.]+ ?(?:[KMGT]i?B|bytes)\b|[-\w.]*[\d/][-\w./]*"""
)
#: With more kinds of error message than this, the rest are told apart only by their type.
MOST_GISTS = 8


@dataclass(frozen=True, kw_only=True)
class Result:
    kernel: str
    case: BaseCase
    #: pass, fail, known (a failure that adiffs entries cover), declined (by the kernel),
    #: uninformative (zeros would pass), or oom.
    status: str
    kind: str | None = None  # for a failure: a key of KINDS
    tensor: str | None = None  # for a failure: the first tensor at fault, if there is one
    message: str = ""
    measurements: dict[str, Measurement] = field(default_factory=dict)
    #: Results that the case could have had and the kernel did not give, each with the reason.
    unchecked: dict[str, str] = field(default_factory=dict)
    #: For an imprecise result: the looser arithmetics that it fits, the tightest first.
    fits: tuple[Arithmetic, ...] = ()
    trials: tuple[str, ...] = ()  # the trials that were made after the comparison of values
    trial: str | None = None  # the one that failed; the measurements are then its own
    variant: BaseCase | None = None  # the case that this trial gave the kernel, if it was another
    diagnosis: tuple[str, ...] = ()  # sentences on what is wrong, as far as further calls showed it
    key_map: KeyMap | None = None
    heat_map: HeatMap | None = None  # where the first tensor at fault is wrong
    empty_rows: bool = False  # some query of the case sees no key
    in_empty_row: bool = False  # the worst element is in a row that sees no key
    misaligned: bool = False  # the results would be right under the other alignment
    known: tuple[str, ...] = ()  # the names of the adiffs entries that cover a known failure
    under_defect: bool = False  # one of them is a defect, and not a gap
    #: "fused" or "shared", if the values passed against an expectation that came that way.
    reference: str | None = None
    fallback: str | None = None  # why the reference did not take its usual path or device
    ran_out: str | None = None  # of memory, the kernel or the harness; or time, in a slow case
    #: For an imprecise result: each failing tensor's sigmas under each earlier budget version.
    earlier: dict[int, dict[str, dict[str, float]]] = field(default_factory=dict)
    #: Whether it passes without the room for normalised weights, where that room is large.
    fits_tighter: bool | None = None
    #: The trial's other case, or its strides, fail by themselves, so the property is not to blame.
    alone: bool = False
    retried: str | None = None  # why an earlier attempt, in another process, does not count
    #: What a fresh process showed of a failure: confirmed, flaky or order.
    repeats: str | None = None
    #: For the last two: cases that ran before it in its process, the earliest first.
    before: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.status == "fail"

    @property
    def broken(self) -> str | None:
        """The property that failed, unless it was the comparison of values."""
        return property_of(self.trial) if self.trial and not self.alone else None

    @property
    def blamed(self) -> str | None:
        """The property that a report names. A race may strike in any trial's calls, by chance."""
        return None if self.repeats == "flaky" and self.broken != "repeat" else self.broken

    @property
    def title(self) -> str:
        """The words in which a failure is announced."""
        return KINDS[str(self.kind)] + f", found by the {self.blamed} property" * bool(self.blamed)

    @property
    def failing(self) -> list[str]:
        return [name for name, each in self.measurements.items() if not each.passed]

    @property
    def worst_tensor(self) -> str | None:
        """The tensor that is furthest beyond its limits, and which a message starts with."""
        return worst_of(self.measurements) if self.failing else self.tensor

    @property
    def load(self) -> float:
        """The largest share of a limit that is used."""
        return max((each.load for each in self.measurements.values()), default=0.0)

    @property
    def gist(self) -> str:
        """The first line of the message, without the numbers and names that vary with the case."""
        kind, colon, text = self.message.partition("\n")[0][:500].partition(": ")
        kind, text = (kind + colon, text) if kind.isidentifier() else ("", kind + colon + text)
        return kind + re.sub(r"_(?:[\s,x]*_)+", "_", _VARYING.sub("_", text))[:80]

    @property
    def error_type(self) -> str:
        """The name of the exception that the message starts with, if it does."""
        name = self.message.partition(":")[0]
        return name if name.isidentifier() else ""


def with_configuration(failure: Result) -> Result:
    """Return the failure with a message that names its autotuner's configuration, if it has one."""
    if not (failure.failed and failure.trial and pins.is_pin(failure.trial)):
        return failure
    if (described := pins.described(failure.trial)) in failure.message:
        return failure
    return replace(failure, message=f"{failure.message}\nThat was with {described}.")


def worst_of(measurements: Mapping[str, Measurement]) -> str:
    """Return the name of a failing tensor that is not finite, or else of the one with most load."""
    failing = {name: each for name, each in measurements.items() if not each.passed}
    return max(failing, key=lambda x: (not math.isfinite(failing[x].got), failing[x].load))


def subjects(failures: Iterable[Result]) -> Callable[[Result], str]:
    """Return what to file an error under: its gist if that is a common one, or else its type."""
    gists = Counter(each.gist for each in failures if not each.tensor)
    crowded = len(gists) > MOST_GISTS
    kept = {gist for gist, times in gists.most_common(MOST_GISTS) if times > crowded}
    return lambda x: x.gist if x.gist in kept else f"{x.error_type} with varying text".strip()


def replay_command(failure: Result, address: str | None, device: str) -> str:
    """Return what runs the case again. `address` is the kernel's `--kernel` value."""
    if address is None:
        pin = f", properties={failure.trial!r}" * pins.is_pin(failure.trial)
        return f"attncheck.check_case(kernel, {str(failure.case)!r}, device={device!r}{pin})"
    if failure.kind == "leak":  # one call does not show it
        return shlex.join(["attncheck", "run", "--kernel", address, "--device", device])
    if failure.alone and failure.variant:
        failure = replace(failure, case=failure.variant, trial=None)
    words = ["attncheck", "replay", str(failure.case), "--kernel", address, "--device", device]
    if failure.trial:
        words += ["--property", failure.trial]
    for case in failure.before if failure.repeats == "order" else ():
        words += ["--after", case]
    return shlex.join(words)


def explain(name: str, axes: tuple[str, ...], measured: Measurement) -> str:
    """Say where a failing tensor is worst, what it holds there, and what was allowed."""
    place = ", ".join(f"{axis} {n}" for axis, n in zip(axes, measured.index, strict=False))
    values = f"got {measured.got:.7g}, expected {measured.expected:.7g}"
    element = f"{place}: {values}, allowed ±{measured.allowed:.2g}"
    if math.isinf(measured.worst) or measured.worst > 1e6:
        return f"{name} at {element}"
    if measured.worst > WORST_LIMIT:
        return f"{name} at {element} ({measured.worst:,.1f} sigma, limit {WORST_LIMIT:g})"
    if measured.rms > measured.rms_limit:
        overall = f"an RMS error of {measured.rms:.2f} sigma (limit {measured.rms_limit:.2f})"
    else:
        overall = f"a mean error of {measured.mean:+.2f} sigma (limit ±{measured.mean_limit:.2f})"
    return f"{name} has {overall}; its worst element is at {element}"


class Nearest(dict[tuple[str, str, bool], Result]):
    """By tensor, status and whether it was informative: the result with the most load there."""

    def add(self, result: Result) -> None:
        for name, each in () if result.failed else result.measurements.items():
            so_far = self.setdefault(at := (name, result.status, each.informative), result)
            if each.load > so_far.measurements[name].load:
                self[at] = result
