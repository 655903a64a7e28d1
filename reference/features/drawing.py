"""Each feature as a step that switches it on in a case, and the mix of them that is a case."""

from attncheck.reference import fields
from attncheck.reference.case import Case
from attncheck.reference.features import sizes
from attncheck.reference.formats import FP8_FORMATS
from attncheck.reference.picker import Picker

_BROADCASTS = ("bhqk", "bhqk", "qk", "bqk", "hqk", "bk", "k", "hk", "bhk", "bhq")
_PAGE_SIZES = (16, 1, 2, 8, 16, 32, 64, 128, 256, 3, 48)
_LAYOUTS = (*fields.LAYOUTS, "transposed", "broadcast_heads")
# Reading a dropout mask takes one call for each `value_dim` keys.
_MOST_DROPOUT_CALLS = 32
_MOST_RAGGED_SEQUENCES = 65
_MOST_UNUSED_POOL_ELEMENTS = 2**22


def scale(pick: Picker, case: Case) -> Case:
    return case.replace(scale=pick.on("scale", (1.0, 0.3, 0.1, 0.0625, 0.02)))


def causal(pick: Picker, case: Case) -> Case:
    return aligned(pick, case.replace(causal=True))


def aligned(pick: Picker, case: Case) -> Case:
    if case.align is not None or not case.alignment_matters:
        return case
    return case.replace(align=pick.field("align", fields.ALIGNMENTS))


def window(pick: Picker, case: Case) -> Case:
    longest = max(case.max_q, case.max_k)
    sides = [name for name in ("window_left", "window_right") if pick.may_be_on(name)]
    if not sides:
        raise pick.impossible("window_left")
    wanted = pick.one_of([sides[:1], sides, sides[:1], sides, sides[-1:]])
    widths = {}
    for name in sides:
        if name in wanted or name in pick.wanted or pick.must_be_on(name):
            edges = [each for each in (15, 16, 31, 32, 63, 64, 127, 128, 1023) if each < longest]
            edges += [_grazing(pick, case, name)] * 12
            any_width = pick.below(longest)
            oversized = (longest - 1, longest, 2 * longest + 7)
            favoured = (0, 1, 2, 3, *edges, *[any_width] * 5, longest // 2, *oversized)
            widths[name] = pick.on(name, favoured)
    return aligned(pick, case.replace(**widths))


def _grazing(pick: Picker, case: Case, side: str) -> int:
    """A width at which a tile of queries only just reaches a tile of keys, or just fails to.

    What grazes a large tile grazes the smaller ones too, so the largest that the case holds leads.
    """
    shift = (case.max_k - case.max_q) * pick.choices.allows("align", "bottom_right")

    def gap(tile: int) -> int | None:
        """The least from the edge of a tile of queries to the start of a tile of keys."""
        last_rows, last_keys = ((each - 1) // tile * tile for each in (case.max_q, case.max_k))
        if side == "window_left":
            return shift % tile if last_keys and last_rows + shift >= tile else None
        return -shift % tile if case.max_q >= tile and last_keys >= tile + shift else None

    gaps = [each for each in map(gap, (128, 64, 32, 16)) if each is not None] or [0]
    return pick.one_of([gaps[0], gaps[0], *gaps[:3]]) + pick.one_of((1, 0, 1, 2, 1))


def sink_tokens(pick: Picker, case: Case) -> Case:
    """They matter only beside a left window, so the case gets one."""
    if case.window_left is None and pick.may_be_on("window_left"):
        width = pick.on("window_left", (0, 1, 3, 16, pick.below(case.max_k)))
        case = aligned(pick, case.replace(window_left=width))
    favoured = (1, 2, 4, 4, 16, 17, 65, 1 + pick.below(case.max_k), case.max_k + 3)
    return case.replace(sink_tokens=pick.on("sink_tokens", favoured))


def sink_logits(pick: Picker, case: Case) -> Case:
    return case.replace(sink_logits=True)


def softcap(pick: Picker, case: Case) -> Case:
    return case.replace(softcap=pick.on("softcap", (30.0, 50.0, 5.0, 1.0)))


def alibi(pick: Picker, case: Case) -> Case:
    return aligned(pick, case.replace(alibi=True))


def mask(pick: Picker, case: Case) -> Case:
    kind = pick.on("mask", fields.MASKS)
    if kind == "topk":
        return case.replace(mask=kind, topk=pick.field("topk", (1, 2, 16, 17, 32, 64, 100)))
    return case.replace(mask=kind, mask_dims=pick.field("mask_dims", _BROADCASTS))


def bias(pick: Picker, case: Case) -> Case:
    return case.replace(
        bias=pick.on("bias", (*fields.BIASES, "normal", "normal")),
        bias_dims=pick.field("bias_dims", _BROADCASTS),
        bias_dtype=pick.field("bias_dtype", ("input", "input", "input", "fp32", "fp32")),
    )


def dropout(pick: Picker, case: Case) -> Case:
    return case.replace(dropout_p=pick.on("dropout_p", (0.5, 0.1, 0.17, 0.9)))


def split(pick: Picker, case: Case) -> Case:
    return case.replace(num_splits=pick.on("num_splits", (2, 3, 4, 7, 16)))


def varlen(pick: Picker, case: Case) -> Case:
    case = case.replace(varlen=pick.on("varlen", fields.VARLENS))
    return _ragged(pick, case, queries=pick.wants("ragged_q", 85))


def paging(pick: Picker, case: Case) -> Case:
    most = _MOST_UNUSED_POOL_ELEMENTS // (case.batch * case.heads_kv * case.head_dim)
    page_sizes = pick.options("page_size", _PAGE_SIZES)
    case = case.replace(
        paging=pick.on("paging", fields.PAGINGS),
        page_size=pick.one_of([each for each in page_sizes if each <= most] or [min(page_sizes)]),
        page_layout=pick.field("page_layout", fields.PAGE_LAYOUTS),
    )
    return case if case.varlen != "none" else _ragged(pick, case, queries=False)


def _ragged(pick: Picker, case: Case, *, queries: bool) -> Case:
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
    ragged = case.replace(seq_q=seq_q, seq_k=lengths("seq_k", case.max_k))
    allowed = pick.choices.allows("unequal_lengths", ragged.unequal_lengths)
    return aligned(pick, ragged) if allowed else case


def fp8_operands(pick: Picker, case: Case) -> list[str]:
    def possible(operands: str) -> bool:
        halves_of_shared = case.shared_kv and ("k" in operands) != ("v" in operands)
        return not halves_of_shared and (
            "q" not in operands or pick.choices.allows("dtype", "bf16")
        )

    return pick.options("fp8_operands", ("kv", "qkv") * 6, possible)


def fp8(pick: Picker, case: Case) -> Case:
    if not (options := fp8_operands(pick, case)):
        raise pick.impossible("fp8_operands")
    operands = pick.one_of(options)
    if case.paging == "none" and not pick.choices.among("fp8_scale", ("tensor", "head")):
        case = paging(pick, case)
    paged = case.paging != "none"
    return case.replace(
        fp8=pick.on("fp8", ("e4m3fn", *FP8_FORMATS)),
        fp8_operands=operands,
        fp8_scale=pick.field("fp8_scale", fields.FP8_SCALES, lambda by: paged or by != "page"),
        dtype="bf16" if "q" in operands else case.dtype,
    )


def layouts(pick: Picker, case: Case, percent: int = 60) -> Case:
    """A layout for each operand. K and V often share one, as they do in use."""
    chosen = {}
    for name in fields.LAYOUT_FIELDS:
        options = _layouts_for(pick, name, batch_axis=case.has_batch_axis(name))
        if not options:
            raise pick.impossible(name)
        if name in ("layout_k", "layout_v") and case.heads_kv > 1:  # GQA, as `expand` spells it
            options += [each for each in options if each == "broadcast_heads"]
        layout = pick.one_of(options)
        chosen[name] = layout if pick.wants(name, percent) else "contiguous"
    if not pick.chance(45) and pick.choices.allows("layout_v", chosen["layout_k"]):
        chosen["layout_v"] = chosen["layout_k"]
    if case.shared_kv:
        del chosen["layout_v"]
    if not case.has_gradients:
        del chosen["layout_do"]
    return case.replace(**chosen)


def _layouts_for(pick: Picker, name: str, *, batch_axis: bool) -> list[str]:
    return pick.options(name, _LAYOUTS, lambda each: batch_axis or each != "broadcast_batch")


def values(pick: Picker, case: Case) -> Case:
    favoured = (*fields.MODEL_VALUES, *fields.EXTREME_VALUES)
    seed = pick.field("seed", [pick.below(1000)])
    return case.replace(values=pick.field("values", favoured), seed=seed)


# The percentage of cases that have each feature, among kernels that claim it. Faults often need
# three features at once, so none is rare. Storage comes first, since it changes the lengths.
_MIX = (
    ("varlen", varlen, 30),
    ("paging", paging, 25),
    ("fp8", fp8, 20),
    ("scale", scale, 30),
    ("causal", causal, 50),
    ("window_left", window, 35),
    ("sink_tokens", sink_tokens, 20),
    ("sink_logits", sink_logits, 25),
    ("softcap", softcap, 20),
    ("alibi", alibi, 15),
    ("mask", mask, 22),
    ("bias", bias, 28),
    ("dropout_p", dropout, 15),
    ("num_splits", split, 30),
)
# In this percentage of cases, what moves the edges of the mask is far more likely. That is where
# kernels skip tiles, and where most faults that need several features lie.
_CROWDED = 30
_MASKING = {causal: 70, window: 85, sink_tokens: 35}


def draw_case(pick: Picker) -> Case:
    case, is_crowded = sizes.draw_shape(pick), pick.chance(_CROWDED)
    for name, step, percent in _MIX:
        if is_crowded and step in _MASKING:
            percent = _MASKING[step]
        right = pick.must_be_on("window_right") or "window_right" in pick.wanted
        if step is window and (right or not pick.may_be_on(name)):
            name = "window_right"
        forced = pick.must_be_on(name) or (step is varlen and pick.must_be_on("ragged_q"))
        if forced or (_suits(pick, case, name) and pick.wants(name, percent)):
            case = step(pick, case)
    case = case.replace(grad=pick.field("grad", (False, True, True, True)))
    if "sample_rows" in pick.choices.allowed:
        case = case.replace(sample_rows=pick.field("sample_rows", (None, 256)))
    return values(pick, layouts(pick, case))


def _suits(pick: Picker, case: Case, feature: str) -> bool:
    if feature == "dropout_p":
        return case.max_k <= _MOST_DROPOUT_CALLS * case.value_dim
    if feature in ("varlen", "paging"):
        return all(_layouts_for(pick, name, batch_axis=False) for name in fields.LAYOUT_FIELDS)
    if feature == "fp8":
        scalable = pick.choices.among("fp8_scale", ("tensor", "head")) or pick.may_be_on("paging")
        return bool(scalable and fp8_operands(pick, case))
    return True
