"""The steps from an attention case to its neighbours: simpler ones, and harder ones."""

import itertools
import math
from collections.abc import Iterator
from random import Random

from attncheck.kernels.contract import Kernel
from attncheck.reference.base_case import Changes, features_of
from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.features import BY_FIELD, FEATURES, removals
from attncheck.reference.fields import EXTREME_VALUES, MODEL_VALUES

# Shrinking resets these first, in this order, and then any other field that qualifies a feature.
_QUALIFIERS = (
    *("mask_dims", "bias_dims", "bias_dtype", "page_layout", "page_size"),
    *("fp8_scale", "fp8_operands"),
)
_MOST_TO_ENLARGE = 2**15  # scores


def _below(size: int, least: int = 1) -> list[int]:
    """Return smaller sizes, the smallest first: powers of 2, their neighbours, and steps down."""
    powers = [1 << bit for bit in range(size.bit_length())]
    sizes = {0, *(power + nudge for power in powers for nudge in (0, 1))}
    sizes |= {size - power for power in powers} | {size % power for power in powers}
    return sorted(each for each in sizes if least <= each < size)


def _fewer_sequences(kernel: Kernel, case: Case) -> Iterator[Changes]:
    queries, keys = case.lengths_q, case.lengths_k
    kept = [range(count) for count in _below(case.batch)]
    if isinstance(case.seq_q, tuple) or isinstance(case.seq_k, tuple):
        kept += [range(n, n + 1) for n in range(1, case.batch)] + [range(1, case.batch)]
    for part in (slice(each.start, each.stop) for each in kept):
        yield {"batch": len(queries[part]), "seq_q": queries[part], "seq_k": keys[part]}


def _fewer_heads(kernel: Kernel, case: Case) -> Iterator[Changes]:
    for heads_kv in _below(case.heads_kv):
        yield {"heads_kv": heads_kv, "heads_q": heads_kv * case.group}
    for group in _below(case.group):
        yield {"heads_q": case.heads_kv * group}


def _fewer_features(kernel: Kernel, case: Case) -> Iterator[Changes]:
    if case.grad:
        yield {"grad": False, "layout_do": "contiguous"}
    yield from removals(case).values()


def _shorter(kernel: Kernel, case: Case) -> Iterator[Changes]:
    def capped(lengths: tuple[int, ...], cap: int) -> tuple[int, ...]:
        return tuple(min(length, cap) for length in lengths)

    queries, keys = case.lengths_q, case.lengths_k
    for cap in _below(max(case.max_q, case.max_k)):
        shorter = {"seq_q": capped(queries, cap), "seq_k": capped(keys, cap)}
        yield shorter
        if case.window_left or case.window_right:  # a window matters only while it is the shorter
            windows = ("window_left", "window_right")
            yield shorter | {name: 0 for name in windows if getattr(case, name)}
    for cut in reversed(_below(min(case.max_q, case.max_k))):  # this keeps the diagonal in place
        yield {"seq_q": capped(queries, case.max_q - cut), "seq_k": capped(keys, case.max_k - cut)}
    for name, lengths in (("seq_q", queries), ("seq_k", keys)):
        yield from ({name: capped(lengths, cap)} for cap in _below(max(lengths)))


def _narrower(kernel: Kernel, case: Case) -> Iterator[Changes]:
    def smaller(field: str) -> list[int]:
        allowed = kernel.choices.allowed.get(field, kernel.choices.allowed["head_dim"])
        usual = (8, 16, 24, 32, 64, 128, 256) if isinstance(allowed, range) else sorted(allowed)
        return [dim for dim in usual if dim < getattr(case, field)]

    yield from ({"head_dim": dim} for dim in smaller("head_dim"))
    if case.unequal_dims:
        yield from ({"value_dim": dim} for dim in smaller("value_dim"))


def _smaller_numbers(kernel: Kernel, case: Case) -> Iterator[Changes]:
    for feature in FEATURES:
        if feature.least is not None and feature.is_on(case):
            values = _below(getattr(case, feature.field), feature.least)
            yield from ({feature.field: value} for value in values)


def _plainer(kernel: Kernel, case: Case) -> Iterator[Changes]:
    """Yield the defaults that are easiest to think about, though they take no feature away."""
    names = dict.fromkeys(("values", *_QUALIFIERS, *case.schema.qualifiers, "dtype", "seed"))
    yield from ({x: DEFAULTS[x]} for x in names if x not in BY_FIELD and case.uses(x))
    if not case.is_sampled:
        yield {"sample_rows": None}
    if case.window_right is not None:
        yield {"window_right": None, "causal": True}
    for name, feature in BY_FIELD.items():
        if feature.plainest and getattr(case, name) != DEFAULTS[name]:
            yield {name: feature.plainest}


def _fewer_features_with_more_room(kernel: Kernel, case: Case) -> Iterator[Changes]:
    """Yield the removals again, with more elements: a faint fault may pass on a few by chance."""
    if case.size <= _MOST_TO_ENLARGE:
        for changes in removals(case).values():
            if (plainer := kernel.changed(case, changes)) and features_of(plainer) < features_of(
                case
            ):
                yield (
                    changes
                    | {"values": "normal"}
                    | {x: 8 * getattr(plainer, x) for x in ("heads_q", "heads_kv")}
                )


_FEWER = (_fewer_sequences, _fewer_heads, _fewer_features)
SHRINKING = (
    *_FEWER,
    _shorter,
    _smaller_numbers,
    _narrower,
    _plainer,
    _fewer_features_with_more_room,
)


def needs(case: Case) -> dict[str, Changes]:
    """Return the changes that take away each feature, an unusual recipe and unequal lengths."""
    found = removals(case)
    if case.values != "normal":
        found[f"values={case.values}"] = {"values": "normal"}
    if case.unequal_lengths and not case.ragged_q and isinstance(case.seq_k, int):
        found["unequal_lengths"] = dict.fromkeys(("seq_q", "seq_k"), max(case.max_q, case.max_k))
    return found


def probing(case: Case, generator: Random) -> list[Changes]:
    """Return changes that lengthen the sums, with which errors grow, or give other values."""
    queries, keys = (tuple(2 * n for n in each) for each in (case.lengths_q, case.lengths_k))
    steps: list[Changes] = [{"seq_q": queries}, {"seq_k": keys}, {"seq_q": queries, "seq_k": keys}]
    values, seed = generator.choice((*MODEL_VALUES, *EXTREME_VALUES)), generator.randrange(1000)
    steps += [{"heads_q": 2 * case.heads_q}, {"values": values}, {"seed": seed}]
    generator.shuffle(steps)
    return steps


def halvings(kernel: Kernel, case: Case) -> dict[str, list[Case]]:
    """Return ever smaller cases along each axis that is long enough, the longest first."""
    queries, keys = case.lengths_q, case.lengths_k

    def along(axis: str, size: int) -> Iterator[Changes]:
        shorter = {
            x: tuple(min(n, size) for n in y) for x, y in (("seq_q", queries), ("seq_k", keys))
        }
        if axis == "batch":
            yield {"batch": size, "seq_q": queries[:size], "seq_k": keys[:size]}
        elif axis == "heads_q":
            yield {"heads_q": size, "heads_kv": math.gcd(size, case.heads_kv)}
        else:
            yield from ({axis: shorter[axis]}, shorter)

    sizes = {"batch": case.batch, "heads_q": case.heads_q, "seq_q": case.max_q, "seq_k": case.max_k}
    found = {}
    for axis in sorted(sizes, key=sizes.__getitem__, reverse=True):
        steps = (along(axis, sizes[axis] >> n) for n in range(1, sizes[axis].bit_length()))
        cases = (
            next(filter(None, (kernel.changed(case, x) for x in each)), None) for each in steps
        )
        if len(smaller := [*itertools.takewhile(bool, cases)]) >= 3:
            found[axis] = [each for each in smaller if each]
    return found
