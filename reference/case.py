"""The case: one attention problem, as frozen data with a short text form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, cast

from attncheck.reference import fields, rules
from attncheck.reference.base_case import DEFAULT_OP, BaseCase, Qualifies, Schema, Switch
from attncheck.reference.errors import InputError
from attncheck.reference.fields import choice, flag, integer, letters, optional, real
from attncheck.reference.formats import FP8_FORMATS
from attncheck.reference.quantisation.record import Quantised, read_quantised, records

# Facts that follow from several fields. Kernels and suites may restrict them like fields.
TRAITS = ("gqa", "unequal_lengths", "unequal_dims", "ragged_q", "padded_slots")
_FOLLOWS = cast(int, None)  # stands for "as another field says" until __post_init__ has run
_COUNT, _DIM = integer(1, fields.MAX_AXIS), integer(1, fields.MAX_HEAD_DIM)
_WIDTH = integer(0, 2**31 - 1)
_SCALE = real(lambda x: abs(x) <= 1e6, "a number from -1e6 to 1e6")
_CAP = real(lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6, or none")
_PROBABILITY = real(lambda x: 0 <= x < 1, "a probability from 0 to just under 1")
_OF_DENSE_MASK = Qualifies("mask", lambda mask: mask not in ("none", "topk"))
_OF_RANKS = Qualifies("cp_world_size", lambda ranks: ranks > 1)
_Layout = Annotated[str, choice(*fields.LAYOUTS), Switch("layouts")]


@dataclass(frozen=True, kw_only=True, repr=False)
class Case(BaseCase):
    """One attention problem. It fixes every input bit; the manual defines each field.

    `str(case)` is the text form, and `Case.parse` reads it. An impossible combination of fields
    raises `InputError`.
    """

    # The order is that of the text form, which a suite's digest hashes. New fields go last.
    dtype: Annotated[str, fields.read_dtype] = "bf16"
    batch: Annotated[int, _COUNT] = _FOLLOWS
    heads_q: Annotated[int, _COUNT] = 1
    heads_kv: Annotated[int, _COUNT] = _FOLLOWS
    seq_q: Annotated[int | tuple[int, ...], fields.read_lengths] = 128
    seq_k: Annotated[int | tuple[int, ...], fields.read_lengths] = _FOLLOWS
    head_dim: Annotated[int, _DIM] = 64
    value_dim: Annotated[int, _DIM] = _FOLLOWS
    shared_kv: Annotated[bool, flag, Switch()] = False
    scale: Annotated[float | None, optional(_SCALE), Switch()] = None
    causal: Annotated[bool, flag, Switch()] = False
    align: Annotated[str | None, optional(choice(*fields.ALIGNMENTS))] = None
    window_left: Annotated[int | None, optional(_WIDTH), Switch()] = None
    window_right: Annotated[int | None, optional(_WIDTH), Switch()] = None
    sink_tokens: Annotated[int, _WIDTH, Switch()] = 0
    sink_logits: Annotated[bool, flag, Switch()] = False
    softcap: Annotated[float | None, optional(_CAP), Switch()] = None
    alibi: Annotated[bool, flag, Switch()] = False
    mask: Annotated[str, choice(*fields.MASKS, on="random"), Switch()] = "none"
    mask_dims: Annotated[str, letters("bhqk"), _OF_DENSE_MASK] = "bhqk"
    topk: Annotated[int, _COUNT, Qualifies("mask", lambda mask: mask == "topk")] = 16
    bias: Annotated[str, choice(*fields.BIASES, on="normal"), Switch()] = "none"
    bias_dims: Annotated[str, letters("bhqk"), Qualifies("bias")] = "bhqk"
    bias_dtype: Annotated[str, fields.read_dtype_or_input, Qualifies("bias")] = "input"
    dropout_p: Annotated[float, _PROBABILITY, Switch()] = 0.0
    varlen: Annotated[str, choice(*fields.VARLENS, on="packed"), Switch()] = "none"
    paging: Annotated[str, choice(*fields.PAGINGS, on="block_table"), Switch()] = "none"
    page_size: Annotated[int, _COUNT, Qualifies("paging")] = 16
    page_layout: Annotated[str, choice(*fields.PAGE_LAYOUTS), Qualifies("paging")] = "nhd"
    num_splits: Annotated[int, integer(1, 1024), Switch()] = 1
    fp8: Annotated[str, fields.read_fp8, Switch()] = "none"
    fp8_operands: Annotated[str, letters("qkv"), Qualifies("fp8")] = "kv"
    fp8_scale: Annotated[str, choice(*fields.FP8_SCALES), Qualifies("fp8")] = "tensor"
    layout_q: _Layout = "contiguous"
    layout_k: _Layout = "contiguous"
    layout_v: _Layout = "contiguous"
    layout_do: _Layout = "contiguous"
    values: Annotated[str, choice(*fields.MODEL_VALUES, *fields.EXTREME_VALUES)] = "normal"
    grad: Annotated[bool, flag] = True
    sample_rows: Annotated[int | None, optional(integer(16, 2**16))] = None
    seed: Annotated[int, integer(0, 2**63 - 1)] = 0
    sink_dtype: Annotated[str, fields.read_sink_dtype, Qualifies("sink_logits", bool)] = "fp32"
    attention_chunk: Annotated[int | None, optional(_COUNT), Switch()] = None
    bidirectional_ranges: Annotated[str, choice(*fields.RANGES, on="spans"), Switch()] = "none"
    tree_mask: Annotated[str, choice(*fields.TREES, on="random"), Switch()] = "none"
    block_mask: Annotated[str, choice(*fields.BLOCK_MASKS, on="random"), Switch()] = "none"
    block_rows: Annotated[int, _COUNT, Qualifies("block_mask")] = 64
    block_keys: Annotated[int, _COUNT, Qualifies("block_mask")] = 64
    mask_mod: Annotated[bool, flag, Switch()] = False
    score_mod: Annotated[bool, flag, Switch()] = False
    quantised: Annotated[str, read_quantised, Switch()] = "none"
    append: Annotated[bool, flag, Switch()] = False
    rotary: Annotated[str, choice(*fields.PAIRINGS, on="half"), Switch()] = "none"
    rotary_dim: Annotated[int | None, optional(_DIM), Qualifies("rotary")] = None
    rotary_dtype: Annotated[str, fields.read_sink_dtype, Qualifies("rotary")] = "fp32"
    out_buffer: Annotated[str, choice(*fields.OUT_BUFFERS, on="contiguous"), Switch()] = "none"
    out_dtype: Annotated[str, fields.read_out_dtype, Switch()] = "input"
    max_logit: Annotated[bool, flag, Switch()] = False
    fp8_backward: Annotated[bool, flag, Switch(), Qualifies("fp8")] = False
    cp_world_size: Annotated[int, integer(1, 1024), Switch()] = 1
    cp_rank: Annotated[int, integer(0, 1023), _OF_RANKS] = 0
    cp_interleave: Annotated[int, _COUNT, _OF_RANKS] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        state = vars(self)
        lists = [each for each in (self.seq_q, self.seq_k) if isinstance(each, tuple)]
        followed = {
            "batch": len(lists[0]) if lists else 1,
            "heads_kv": self.heads_q,
            "seq_k": self.seq_q,
            "value_dim": self.head_dim,
        }
        state.update({name: value for name, value in followed.items() if state[name] is None})
        for name in ("seq_q", "seq_k"):
            if isinstance(lengths := state[name], tuple):
                if not lengths or len(lengths) != self.batch:
                    raise InputError(f"{name} lists {len(lengths)} lengths, batch is {self.batch}")
                if len(set(lengths)) == 1:
                    state[name] = lengths[0]
        for reason in rules.broken(self):
            raise InputError(reason)

    @classmethod
    def _unwritten(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        return DEFAULTS | {"value_dim": state["head_dim"]}

    def depends_on(self, field: str) -> bool:
        if field == "align":
            return self.align is not None and self.alignment_matters
        if field in ("layout_v", "layout_do"):
            return not self.shared_kv if field == "layout_v" else self.has_gradients
        return super().depends_on(field)

    def has_batch_axis(self, layout_field: str) -> bool:
        """Return whether that operand is stored as one full block for each sequence."""
        pooled = self.paging != "none" and layout_field in ("layout_k", "layout_v")
        return self.varlen == "none" and not pooled

    @property
    def lengths_q(self) -> tuple[int, ...]:
        return self.seq_q if isinstance(self.seq_q, tuple) else (self.seq_q,) * self.batch

    @property
    def lengths_k(self) -> tuple[int, ...]:
        return self.seq_k if isinstance(self.seq_k, tuple) else (self.seq_k,) * self.batch

    @property
    def max_q(self) -> int:
        return max(self.seq_q) if isinstance(self.seq_q, tuple) else self.seq_q

    @property
    def max_k(self) -> int:
        return max(self.seq_k) if isinstance(self.seq_k, tuple) else self.seq_k

    @property
    def scores(self) -> int:
        """The number of scores, padding included."""
        return self.batch * self.heads_q * self.max_q * self.max_k

    size = scores

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.heads_q, self.max_q, self.max_k, self.head_dim

    @property
    def is_sampled(self) -> bool:
        """Whether only some of the queries are checked."""
        return self.sample_rows is not None and self.sample_rows < self.max_q

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads_q // self.heads_kv

    @property
    def queries_per_kv_head(self) -> int:
        """How many terms an element of dK or dV adds up."""
        return self.max_q * self.group

    @property
    def extra_queries(self) -> int:
        """By how much the longest queries outnumber the longest keys, if they do."""
        return max(self.max_q - self.max_k, 0)

    @property
    def softmax_scale(self) -> float:
        return float(self.head_dim**-0.5) if self.scale is None else self.scale

    @property
    def has_dropout(self) -> bool:
        return self.dropout_p > 0

    @property
    def keep_p(self) -> float:
        """The chance that a weight is kept. Those that are kept are divided by it."""
        return 1 - self.dropout_p

    @property
    def gqa(self) -> bool:
        return self.group > 1

    @property
    def unequal_lengths(self) -> bool:
        return self.seq_q != self.seq_k

    @property
    def unequal_dims(self) -> bool:
        return self.value_dim != self.head_dim

    @property
    def ragged_q(self) -> bool:
        return isinstance(self.seq_q, tuple)

    @property
    def has_diagonal(self) -> bool:
        """Whether a key's distance from the diagonal counts for more than causality."""
        widths = self.window_left, self.window_right, self.attention_chunk
        by_position = self.bidirectional_ranges != "none" or self.rotary != "none"
        return any(each is not None for each in widths) or self.alibi or by_position

    @property
    def alignment_matters(self) -> bool:
        """Whether the two alignments give different problems."""
        return self.unequal_lengths and (self.causal or self.has_diagonal)

    @property
    def has_gradients(self) -> bool:
        """Whether it has a backward pass. What only servers do is forward only."""
        is_plain = self.quantised == self.rotary == self.out_buffer == "none"
        is_plain = is_plain and not (self.append or self.has_fp8_out)
        return self.grad and is_plain and (self.fp8 == "none" or self.fp8_backward)

    @property
    def has_fp8_out(self) -> bool:
        return self.out_dtype in FP8_FORMATS

    @property
    def has_functions(self) -> bool:
        """Whether the kernel has a user's function built in, which sees raw indices."""
        return self.mask_mod or self.score_mod

    @property
    def has_short_keys(self) -> bool:
        """Whether some sequence has fewer keys than queries."""
        return any(k < q for q, k in zip(self.lengths_q, self.lengths_k, strict=True))

    @property
    def padded_slots(self) -> bool:
        """Whether some new token stands before key 0, and so must not be written."""
        return self.append and self.has_short_keys

    @property
    def records(self) -> Mapping[str, Quantised]:
        """How each quantised operand is stored."""
        return records(self.quantised)

    @property
    def turned_dim(self) -> int:
        """How many of the first channels `rotary` turns."""
        return self.rotary_dim or self.head_dim // 2 * 2

    @property
    def own_lengths_k(self) -> tuple[int, ...]:
        """How many keys of each sequence this rank holds."""
        if self.cp_world_size == 1:
            return self.lengths_k
        run = self.cp_interleave
        rounds = (divmod(length, run * self.cp_world_size) for length in self.lengths_k)
        return tuple(n * run + min(max(rest - self.cp_rank * run, 0), run) for n, rest in rounds)

    def format_of(self, operand: str) -> str:
        """Return the format in which `q`, `k`, `v`, `bias`, `sink_logits` or `out` is stored.

        A quantised operand counts as having the case's dtype.
        """
        if operand == "out":
            return self.dtype if self.out_dtype == "input" else self.out_dtype
        if operand == "sink_logits":
            return self.dtype if self.sink_dtype == "input" else self.sink_dtype
        if operand == "bias":
            return self.dtype if self.bias_dtype == "input" else self.bias_dtype
        return self.fp8 if self.fp8 != "none" and operand in self.fp8_operands else self.dtype

    def shape_of(self, dims: str) -> tuple[int, ...]:
        """Return the shape of a mask or bias that varies along `dims`, with 1 for the rest."""
        full = (self.batch, self.heads_q, self.max_q, self.max_k)
        return tuple(size if axis in dims else 1 for axis, size in zip("bhqk", full, strict=True))


Case.schema = Schema(
    Case,
    DEFAULT_OP,
    frozenset({"dtype", "batch", "heads_q", "heads_kv", "seq_q", "seq_k", "head_dim", "seed"}),
    traits={**dict.fromkeys(TRAITS, flag), "group": _COUNT},
    trait_switches=("gqa", "unequal_dims"),
    counts=("group", "queries_per_kv_head", "extra_queries"),
    exclusive=tuple(rules.EXCLUSIVE),
)
DEFAULTS, READERS, OFF = Case.schema.defaults, Case.schema.readers, Case.schema.off
