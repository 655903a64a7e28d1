"""Sizes: head dims, lengths, heads and batch, leaning to the edges of tiles."""

import bisect
import copy
from collections.abc import Sequence
from typing import Any

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.choices import Choices
from attncheck.reference.features.feature import Form, Limits
from attncheck.reference.fields import MAX_AXIS, MAX_HEAD_DIM
from attncheck.reference.formats import DTYPES
from attncheck.reference.picker import Picker

LONG_AXIS = 65_536  # one past a launch grid's limit, and past 16-bit indices

_DIMS = (8, 16, 32, 64, 128, 64, 128, 64, 128, 32, 96, 192, 256, 24, 40, 72, 80, 160, 512, 576)
_TILES = (16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_LENGTHS = (
    (1, 2, 3, 4, 5, 7, 8, 9, 1, 1),
    _TILES,  # whole tiles, and half of the next larger one
    tuple(tile + 1 for tile in _TILES),
    tuple(tile - 1 for tile in _TILES),
    tuple(tile + 1 for tile in _TILES[:6]),
    _TILES[:6],
)
_ORDINARY_LENGTH = 4200
# How far a case may go from `usual_elements` to `max_elements`, on a log scale.
_REACHES = (*[0.0] * 88, *[0.25] * 6, *[0.5] * 4, 0.75, 1.0)
LONG_FIELDS = ("seq_k", "batch", "heads_q", "seq_q")
# One axis far longer than the others: past where kernels split the keys, and past their limits.
_LONG = (
    *(("seq_k", size) for size in (2049, 3000, 4097, 4200, 5000, 8193, 9000, 16385) * 4),
    *(("batch", size) for size in (17, 33, 65, 129, 257) * 3),
    *(("seq_q", size) for size in (2049, 4097)),
    *((field, LONG_AXIS) for field in LONG_FIELDS),
)
_GROUPS = (2, 4, 2, 3, 8, 5, 7, 16, 2, 4, 6, 24, 3, 64)
_COUNTS = {"heads_kv": (1, 2, 1, 2, 3, 4, 8), "batch": (1, 2, 1, 2, 3, 4, 5)}


class SharedKv(Form):
    """`draw_shape` draws this and the next two."""

    field = "shared_kv"

    def claimed(self, named: frozenset[str]) -> Limits:
        return {"shared_kv": False}


class Gqa(Form):
    field = "gqa"

    def without(self, case: Case) -> Changes:
        return {"heads_kv": case.heads_q}


class UnequalDims(Form):
    field = "unequal_dims"

    def without(self, case: Case) -> Changes:
        return {"value_dim": case.head_dim}


def draw_shape(pick: Picker) -> Case:
    """Draw a case with sizes and a dtype, and no feature but GQA and shared K/V."""
    field, size = pick.one_of(_LONG)
    is_long, past = pick.chance(7), pick.below(2)
    if wanted := [each for each in LONG_FIELDS if each in pick.wanted]:
        is_long, field, size = True, wanted[0], LONG_AXIS
    size += past * (size == LONG_AXIS)
    is_long = is_long and pick.choices.allows(field, size)
    head_dim, value_dim, shared = draw_dims(_with_room(pick, field, size) if is_long else pick)
    sizes = _Sizes(pick, max(head_dim, value_dim))
    if is_long:
        sizes.lengthen(field, size)
    sizes.reach(pick.one_of(_REACHES))
    # Whichever axis is drawn first has the most room, so they take turns.
    turns = [sizes.draw_lengths, sizes.draw_heads, sizes.draw_batch]
    for draw in turns[::-1] if pick.chance(50) else turns:
        draw()
    dtype = draw_dtype(pick)
    axes: dict[str, Any] = {**sizes.now, "heads_kv": sizes.heads_kv}
    return Case(dtype=dtype, head_dim=head_dim, value_dim=value_dim, shared_kv=shared, **axes)


def _with_room(pick: Picker, field: str, size: int) -> Picker:
    """Return a picker of the head dims at which that axis fits, cheaply if it can."""
    for elements in (min(4 * pick.usual_elements, pick.max_elements), pick.max_elements):
        most = (elements // size - 2) // (1 if field.startswith("seq") else 2)
        dims = range(1, min(max(most, 1), MAX_HEAD_DIM) + 1)
        narrowed = copy.copy(pick)
        narrowed.choices = pick.choices & Choices({"head_dim": dims, "value_dim": dims})
        heads, values = (narrowed.choices.allowed[each] for each in ("head_dim", "value_dim"))
        if most >= 8 and not pick.must_be_on("unequal_dims") and any(x in values for x in heads):
            return narrowed
    return pick


def length(pick: Picker, field: str, most: int, least: int = 1) -> int:
    """Draw an allowed length from `least` to `most`, or failing that the shortest allowed."""
    allowed = _allowed(pick, field, least)
    within = allowed[: max(1, bisect.bisect_right(allowed, most))]
    kind = pick.below(len(_LENGTHS) + 3)
    if kind < len(_LENGTHS) and (edges := [each for each in _LENGTHS[kind] if each in within]):
        return pick.one_of(edges)
    if isinstance(within, range) and within[0] < _ORDINARY_LENGTH and kind % 3:
        within = within[: bisect.bisect_right(within, _ORDINARY_LENGTH)]
    return pick.one_of(within)


def _allowed(pick: Picker, field: str, least: int = 1) -> Sequence[int]:
    allowed = pick.choices.allowed.get(field, range(MAX_AXIS + 1))
    ordered = allowed if isinstance(allowed, range) else sorted(allowed)
    if not (rest := ordered[bisect.bisect_left(ordered, least) :]):
        raise pick.impossible(field)
    return rest


def draw_dtype(pick: Picker) -> str:
    return str(pick.field("dtype", (*DTYPES, "bf16", "fp16")))


def draw_dims(pick: Picker, favoured: Sequence[int] = _DIMS) -> tuple[int, int, bool]:
    """Draw the head dim, the value dim, and whether K holds V."""

    def dim(field: str, most: int, avoid: int = 0) -> list[int]:
        allowed = pick.choices.allowed.get(field, range(8, 577))
        if isinstance(allowed, range) and pick.chance(15):  # any legal one, however odd
            within = [each for each in allowed if each <= most and each != avoid]
            return within or pick.options(field, favoured, lambda each: avoid != each <= most)
        return pick.options(field, favoured, lambda each: avoid != each <= most)

    shared = pick.wants("shared_kv", 8)
    dims = dim("head_dim", MAX_AXIS)
    if not pick.may_be_on("unequal_dims"):
        dims = pick.choices.among("value_dim", dims)
    if not dims:
        raise pick.impossible("head_dim")
    head_dim = pick.one_of(dims)
    must_differ = pick.must_be_on("unequal_dims") or not pick.choices.allows("value_dim", head_dim)
    if pick.wants("unequal_dims", 60 if shared else 15) or must_differ:
        most = head_dim if pick.must_be_on("shared_kv") else MAX_AXIS
        if others := dim("value_dim", most, avoid=head_dim):
            mla = head_dim == 576 and 512 in others
            value_dim = 512 if mla and shared else pick.one_of(others)
            return head_dim, value_dim, shared and value_dim <= head_dim
        if must_differ:
            raise pick.impossible("value_dim")
    return head_dim, head_dim, shared


def head_pairs(pick: Picker, *, gqa: bool) -> list[tuple[int, int]]:
    """Return the allowed counts of query and KV heads, with GQA or without if there are any."""
    allows = pick.choices.allows
    groups = (*_GROUPS, 1)
    if "group" in pick.choices.allowed:
        groups = (*pick.options("group", groups),)
    favoured = [(kv * group, kv) for kv in _COUNTS["heads_kv"] for group in groups]
    pairs = favoured
    if pick.choices.allowed.keys() & {"heads_q", "heads_kv"}:
        pairs = [(q, kv) for q, kv in pairs if allows("heads_q", q) and allows("heads_kv", kv)]
    given = map(pick.choices.allowed.get, ("heads_q", "heads_kv"))
    if any(isinstance(each, tuple) for each in given) or not pairs:
        queries = pick.options("heads_q", [q for q, _ in favoured])
        keys = pick.options("heads_kv", [*_COUNTS["heads_kv"], *queries])
        queries += pick.choices.among("heads_q", (kv * n for kv in keys for n in groups))
        pairs = sorted({(q, kv) for q in queries for kv in keys if q % kv == 0})
    sizes = pick.choices.among("group", {q // kv for q, kv in pairs})
    possible = {group for group in sizes if allows("gqa", group > 1)}
    pairs = [(q, kv) for q, kv in pairs if q // kv in possible]
    if not pairs:
        raise pick.impossible("heads_q")
    return [(q, kv) for q, kv in pairs if (q > kv) == gqa] or pairs


class _Sizes:
    """Axes that start at their least, and grow while the case stays within `max_elements`.

    A case's elements are its scores plus its tokens times the head dim.
    """

    def __init__(self, pick: Picker, dim: int) -> None:
        self._pick, self._dim, self._most = pick, dim, pick.max_elements
        self.now = {field: _allowed(pick, field)[0] for field in ("batch", "seq_q", "seq_k")}
        self._equal = not pick.may_be_on("unequal_lengths")
        if self._equal:
            self.now["seq_q"] = self.now["seq_k"] = max(self.now["seq_q"], self.now["seq_k"])
        self._heads = head_pairs(pick, gqa=pick.wants("gqa", 45))
        self.now["heads_q"], self.heads_kv = min(self._heads)
        self._fixed: set[str] = set()

    def reach(self, far: float) -> None:
        """Limit the elements. Beside a long axis, the others keep a little room."""
        usual = self._pick.usual_elements * (self._most / self._pick.usual_elements) ** far
        self._most = min(self._most, max(round(usual), self._elements() * 5 // 4))

    def _fits(self, **changes: int) -> bool:
        return self._elements(**changes) <= self._most

    def _elements(self, **changes: int) -> int:
        sizes = self.now | changes
        queries, keys = sizes["seq_q"], sizes["seq_k"]
        each_head = queries * keys + (queries + keys) * self._dim
        return sizes["batch"] * sizes["heads_q"] * each_head

    def _room(self, *fields: str) -> int:
        """Return the largest size that these axes can have together."""
        sizes = range(1, MAX_AXIS + 1)

        def too_large(size: int) -> bool:
            return not self._fits(**dict.fromkeys(fields, size))

        return bisect.bisect(sizes, False, key=too_large)

    def lengthen(self, field: str, size: int) -> None:
        pick = self._pick
        if field != "heads_q" and not self._fits(**{field: size}):  # GQA may be in the way
            self._heads = head_pairs(pick, gqa=False)
            self.now["heads_q"], self.heads_kv = min(self._heads)
        if not self._fits(**{field: size}):
            return
        if field == "heads_q":
            keys = [kv for kv in (size, 1) if pick.choices.allows("gqa", kv < size)]
            keys = [kv for kv in keys if pick.choices.allows("group", size // kv)]
            if not (keys := pick.choices.among("heads_kv", keys)):
                return
            self.heads_kv = pick.one_of(keys)
        elif field != "batch" and self._equal:
            return
        self.now[field] = size
        self._fixed.add(field)

    def draw_lengths(self) -> None:
        pick, now = self._pick, self.now
        free = [field for field in ("seq_q", "seq_k") if field not in self._fixed]
        if len(free) == 2 and not pick.wants("unequal_lengths", 65):
            size = length(pick, "seq_q", self._room(*free), least=now["seq_q"])
            shared = [size] if pick.choices.allows("seq_k", size) else []
            if not shared and self._equal:
                allows = pick.choices.allows
                shared = pick.options("seq_k", [size], lambda n: n and allows("seq_q", n))
                if not shared:
                    raise pick.impossible("seq_k")
            if shared:
                now["seq_q"] = now["seq_k"] = pick.one_of(shared)
                return
        decodes = pick.chance(10)
        for field in free[::-1] if pick.chance(50) else free:
            most = 1 if decodes and field == "seq_q" else self._room(field)
            now[field] = length(pick, field, most)
        if now["seq_q"] == now["seq_k"] and pick.must_be_on("unequal_lengths"):
            field = "seq_k" if len(_allowed(pick, "seq_k")) > 1 else "seq_q"
            others = [each for each in _allowed(pick, field)[:2] if each != now[field]]
            if not others:
                raise pick.impossible(field)
            now[field] = others[0]

    def draw_heads(self) -> None:
        if "heads_q" not in self._fixed:
            room = max(self._room("heads_q"), self.now["heads_q"])
            pairs = [pair for pair in self._heads if pair[0] <= room]
            self.now["heads_q"], self.heads_kv = self._pick.one_of(pairs)

    def draw_batch(self) -> None:
        if "batch" not in self._fixed:
            room = max(self._room("batch"), self.now["batch"])
            self.now["batch"] = self._pick.field("batch", _COUNTS["batch"], lambda n: n <= room)
