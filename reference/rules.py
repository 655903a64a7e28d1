"""The combinations of fields that no case can have."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attncheck.reference.fields import LAYOUT_FIELDS

if TYPE_CHECKING:
    from attncheck.reference.case import Case

#: Pairs of features that never go together, each with the reason.
EXCLUSIVE = {
    ("fp8", "quantised"): "fp8 and quantised each say how the operands are stored; give one",
    ("fp8_backward", "quantised"): "fp8_backward needs fp8, so it cannot go with quantised",
    ("dropout_p", "score_mod"): "the dropout mask cannot be read from under a score_mod",
    ("rotary", "shared_kv"): "shared_kv takes V from K, so rotary would turn V too",
    **{
        (x, "fp8_backward"): f"a case with {x} is forward only, so it cannot have fp8_backward"
        for x in ("append", "rotary", "out_buffer")
    },
}


def broken(case: "Case") -> Iterator[str]:
    """Yield a sentence for each rule that the case breaks."""
    yield from _of_shapes(case)
    yield from _of_storage(case)
    off = case.schema.off
    for (first, second), reason in EXCLUSIVE.items():
        if getattr(case, first) != off[first] and getattr(case, second) != off[second]:
            yield reason
    if case.tree_mask != "none" and case.has_short_keys:
        yield "tree_mask is over the last seq_q keys, so seq_k cannot be less than seq_q"
    if case.fp8_backward and case.has_fp8_out:
        yield "a case with an FP8 out_dtype is forward only, so it cannot have fp8_backward"
    if case.rotary != "none":
        yield from _of_rotary(case)
    if case.quantised != "none":
        yield from _of_quantised(case)
    if case.cp_world_size > 1:
        yield from _of_ranks(case)


def _of_shapes(case: "Case") -> Iterator[str]:
    if case.heads_q % case.heads_kv:
        yield f"heads_q={case.heads_q} is not a multiple of heads_kv={case.heads_kv}"
    if not (case.max_q and case.max_k):
        yield "seq_q and seq_k need at least one query and one key"
    if case.ragged_q and case.varlen == "none":
        yield "several lengths in seq_q need varlen=packed, padded or strided"
    if isinstance(case.seq_k, tuple) and case.varlen == case.paging == "none":
        yield "several lengths in seq_k need varlen or paging"
    if case.shared_kv and case.value_dim > case.head_dim:
        yield "shared_kv takes V from K, so value_dim cannot exceed head_dim"


def _of_storage(case: "Case") -> Iterator[str]:
    fp8 = case.fp8_operands if case.fp8 != "none" else ""
    if case.shared_kv and case.layout_v != "contiguous":
        yield "shared_kv takes V from K, so layout_v cannot be set"
    if case.shared_kv and ("k" in fp8) != ("v" in fp8):
        yield "shared_kv takes V from K, so fp8_operands needs both or neither"
    if "q" in fp8 and case.dtype != "bf16":
        yield "an FP8 q gives a bfloat16 output, so it needs dtype=bf16"
    if case.fp8_scale == "page" and case.paging == "none":
        yield "fp8_scale=page needs paging"
    for name in LAYOUT_FIELDS:
        if reason := against_layout(case, name, getattr(case, name)):
            yield reason


def against_layout(case: "Case", field: str, layout: str) -> str | None:
    """Return why an operand of the case cannot have that layout, if it cannot."""
    if not layout.startswith("broadcast"):
        return None
    if layout == "broadcast_batch" and not case.has_batch_axis(field):
        return f"{field}=broadcast_batch cannot go with varlen or paging"
    if case.append and field in ("layout_k", "layout_v"):
        return "append writes to K and V, so they cannot be broadcast"
    is_turned = field == "layout_q" and case.rotary != "none"
    if is_turned and layout == "broadcast_batch" and isinstance(case.seq_k, tuple):
        return "rotary gives each sequence its own Q, so layout_q cannot be broadcast_batch"
    return None


def _of_rotary(case: "Case") -> Iterator[str]:
    if case.turned_dim % 2 or not 2 <= case.turned_dim <= case.head_dim:
        yield f"rotary turns pairs, so rotary_dim must be even and from 2 to {case.head_dim}"
    if case.has_short_keys and not case.append:
        yield "rotary has no angle before key 0, so seq_k cannot be less than seq_q"
    if case.format_of("q") != case.dtype or "q" in case.records:
        yield "rotary turns Q, which therefore cannot be in FP8 or quantised"


def _of_quantised(case: "Case") -> Iterator[str]:
    records = case.records
    if "q" in records and case.dtype != "bf16":
        yield "a quantised q gives a bfloat16 output, so it needs dtype=bf16"
    if case.shared_kv and records.get("k") != records.get("v"):
        yield "shared_kv takes V from K, so both must be quantised alike, or neither"
    for name, record in records.items():
        field = "value_dim" if name == "v" else "head_dim"
        scaled = getattr(case, field) - record.tail * (name != "v" or not case.shared_kv)
        if record.bits == 4 and scaled % 2:
            yield f"{record.format} holds two channels in a byte, so {field} must be even"
        if record.tail and (scaled <= 0 or scaled % 8):
            yield f"{field} must exceed the tail of {record.tail} by a multiple of 8"
        if case.shared_kv and name == "v" and case.value_dim > case.head_dim - record.tail:
            yield "shared_kv takes V from K, so value_dim cannot reach into the tail"
        if name != "q" and case.paging != "none" and case.page_size % (record.tokens or 1):
            yield f"a page must hold whole blocks of {record.tokens} tokens"


def _of_ranks(case: "Case") -> Iterator[str]:
    if case.cp_rank >= case.cp_world_size:
        yield f"cp_rank must be less than cp_world_size={case.cp_world_size}"
    elif not any(case.own_lengths_k):
        yield f"cp_rank={case.cp_rank} would hold no key of any sequence"
    by_blocks = (x.tokens not in (1, None) for name, x in case.records.items() if name != "q")
    if case.fp8_scale == "page" or any(by_blocks):
        yield "a scale for each page or block of keys cannot be divided among ranks"
