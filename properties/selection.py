"""The properties by name, and which of their trials a check makes."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from attncheck.properties.autotuning import pins
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.choices import Choices
from attncheck.reference.errors import InputError, unknown
from attncheck.reference.fields import word

# What each asks, beyond the comparison of values that every case gets.
PROPERTIES = {
    "mask": "Each query sees exactly its keys, forward and backward",
    "dropout": "Dropout masks are independent across heads, sequences, positions and seeds",
    "hidden-keys": "Keys that a query does not see do not move its result",
    "other-sequences": "Other sequences and other heads do not move a result",
    "page-order": "Other pages, shared pages or pages of another size give the same results",
    "splits": "Another number of splits gives the same results",
    "decode": "The last query alone gives what it gave in prefill",
    "packing": "A sequence alone, or stored in another form, gives the same results",
    "merge": "Parts of the keys, merged by their LSE, give the whole",
    "views": "A mask, bias or block table may be a slice of a larger one",
    "one-gradient": "A gradient is the same when no other is asked for",
    "inference": "The output is the same when no gradient is asked for",
    "padding": "NaN in padding, page tails and unused pages reaches no result",
    "freed": "NaN in newly allocated memory reaches no result",
    "guards": "Memory beside the tensors is neither used nor written",
    "inputs": "The inputs are left as they were",
    "repeat": "The same call passes again, with the same bits if that is declared",
    "stale": "A call with one thing changed is not confused with this one",
    "graphs": "A CUDA graph of the call replays on new contents, if that is declared",
    "offsets": "Offsets past 2^16, 2^31 and 2^32 elements do not wrap",
    "lse-gradient": "A gradient of a differentiable LSE flows back to the inputs",
    "spare-room": "Spare tokens, sequences and pages, and a high max_seqlen, move no real row",
    "autotune": "Each configuration that a Triton autotuner could choose gives the right results",
    "batch-invariance": "A sequence has the same bits in any batch, if that is declared",
    "carry": "Cutting a sequence, and carrying the delta rule's state, changes nothing",
    "causality": "No token of the delta rule affects an earlier one",
    "reject-or-be-right": "Inconsistent metadata gives an error or the right answer",
}
OPT_IN = ("reject-or-be-right",)  # `all` has it only for a kernel that declares it
GROUPS = {
    "invariance": (
        *("hidden-keys", "other-sequences", "page-order", "splits", "decode", "packing", "merge"),
        *("views", "one-gradient", "inference", "carry", "causality"),
    ),
    "memory": ("padding", "freed", "guards", "inputs"),
    "state": ("repeat", "stale", "graphs"),
    "integer-width": ("offsets",),
    "all": tuple(name for name in PROPERTIES if name not in OPT_IN),
    "values": (),
}
DRAWN_TRIALS = 2  # for each drawn case, unless its suite says otherwise


def property_of(trial: str) -> str:
    """Return the property of a trial, which is named `property` or `property:detail`."""
    return trial.partition(":")[0]


def read_names(given: object) -> tuple[str, ...]:
    """Read properties, groups or trials, from a list or from text with commas."""
    listed = given if isinstance(given, list | tuple | set | frozenset) else [given]
    words = [x for each in listed for x in str(each).replace(",", " ").split()]
    names = [x if pins.is_pin(x) else word(x).replace("_", "-") for x in words]
    for name in names:
        if pins.is_pin(name):
            pins.require_form(name)
        if property_of(name) not in PROPERTIES and name not in GROUPS:
            raise unknown("property", name, [*PROPERTIES, *GROUPS])
    if not names:
        raise InputError("name at least one property, or `values` for none but the comparison")
    return tuple(dict.fromkeys(names))


def members(names: Iterable[str]) -> frozenset[str]:
    return frozenset(each for name in names for each in GROUPS.get(name, (name,)))


def unmet(asked: Iterable[str], made: Collection[str]) -> list[str]:
    """Return the names that none of the trials belongs to. For a group, one member is enough."""
    reached = {*made, *map(property_of, made)}
    return [name for name in asked if name != "values" and not members([name]) & reached]


@dataclass(frozen=True, kw_only=True)
class TrialSelection:
    """What one check does after it has compared the values."""

    names: frozenset[str] = frozenset(GROUPS["all"])  # properties, or single trials
    most: int | None = None  # trials that make further calls; the case decides which
    within: Choices | None = None  # what a drawn case came from, beyond which no trial varies it
    seconds: float = math.inf  # after so long, the trials begin no further call
    diagnose: bool = False
    likely: Sequence[Arithmetic] = ()  # looser arithmetics to try first, if the case fails

    def has(self, trial: str) -> bool:
        return trial in self.names or property_of(trial) in self.names


VALUES_ONLY = TrialSelection(names=frozenset())


def selection_of(trial: str | None, likely: Sequence[Arithmetic] = ()) -> TrialSelection:
    """Return the selection of that trial alone, or of none."""
    return TrialSelection(names=frozenset([trial] if trial else ()), likely=likely)
