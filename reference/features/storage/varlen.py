"""Sequences of several lengths in one batch: packed, padded or strided."""

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features import sizes
from attncheck.reference.features.feature import Form, Keywords, Limits, aligned
from attncheck.reference.features.storage.layouts import allow_no_batch_axis
from attncheck.reference.fields import VARLENS
from attncheck.reference.picker import Picker

PAGED = ("block_table", "kv_indptr")  # the keywords by which a kernel takes pages
_FLAT = {"cu_seqlens_q": "packed", "seq_starts_q": "strided"}
_MOST_RAGGED_SEQUENCES = 65


class Varlen(Form):
    field, percent, drawn_first, plainest = "varlen", 30, True, "packed"

    def keywords(self) -> Keywords:
        return {
            "cu_seqlens_q": [("cu_seqlens_k", *PAGED)],
            "cu_seqlens_k": [("cu_seqlens_q",)],
            **{name: [] for name in ("max_seqlen_q", "max_seqlen_k", "seqlens_k")},
            "seqlens_q": [("seqlens_k", "kv_indptr")],
            "seq_starts_q": [("seqlens_q",), ("seq_starts_k", *PAGED)],
            "seq_starts_k": [("seq_starts_q",)],
        }

    def expressible(self, named: frozenset[str]) -> Limits:
        flat = [form for keyword, form in _FLAT.items() if keyword in named]
        limits = {"varlen": ["none", *flat, *["padded"] * ("seqlens_k" in named)]}
        return limits if named & {"seqlens_q", "cu_seqlens_q"} else {**limits, "ragged_q": False}

    def claimed(self, named: frozenset[str]) -> Limits:
        flat = [form for keyword, form in _FLAT.items() if keyword in named]
        padded = "seqlens_q" in named or ("seqlens_k" in named and named.isdisjoint(PAGED))
        return {"varlen": flat or ("padded" if padded else "none")}

    def is_wanted(self, pick: Picker, case: Case, percent: int) -> bool:
        return pick.must_be_on("ragged_q") or super().is_wanted(pick, case, percent)

    def suits(self, pick: Picker, case: Case) -> bool:
        return allow_no_batch_axis(pick)

    def draw(self, pick: Picker, case: Case) -> Case:
        case = case.replace(varlen=pick.on("varlen", VARLENS))
        return ragged(pick, case, queries=pick.wants("ragged_q", 85))

    def without(self, case: Case) -> Changes:
        keys = {"seq_k": case.max_k} if "none" in (case.varlen, case.paging) else {}
        return {"varlen": "none", "seq_q": case.max_q, **keys}


def ragged(pick: Picker, case: Case, *, queries: bool) -> Case:
    """Shorten all sequences but one, some to nothing."""
    if case.batch == 1 and queries and pick.must_be_on("ragged_q"):
        case = case.replace(batch=pick.field("batch", (2, 3), lambda count: count > 1))
    if not 1 < case.batch <= _MOST_RAGGED_SEQUENCES and not pick.must_be_on("ragged_q"):
        return case

    def lengths(field: str, longest: int) -> tuple[int, ...]:
        full = pick.below(case.batch)
        empty = pick.choices.allows(field, 0)
        most = longest - 1 if pick.must_be_on("ragged_q") else longest
        others = [(sizes.length(pick, field, most), pick.chance(20)) for _ in range(case.batch - 1)]
        shorter = [0 if empty and (vanishes or not most) else n for n, vanishes in others]
        return (*shorter[:full], longest, *shorter[full:])

    seq_q = lengths("seq_q", case.max_q) if queries else case.lengths_q
    together = not case.unequal_lengths and all(pick.choices.allows("seq_k", n) for n in seq_q)
    if together and not (pick.may_be_on("unequal_lengths") and pick.chance(40)):
        return case.replace(seq_q=seq_q, seq_k=seq_q)
    if not pick.may_be_on("unequal_lengths"):
        return case
    both = case.replace(seq_q=seq_q, seq_k=lengths("seq_k", case.max_k))
    allowed = pick.choices.allows("unequal_lengths", both.unequal_lengths)
    return aligned(pick, both) if allowed else case
