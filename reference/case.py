"""The case: one attention problem, as frozen data with a short text form."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Any, cast

from attncheck.reference.errors import InputError, brief, unknown
from attncheck.reference.fields import (
    LAYOUT_FIELDS,
    READERS,
    read_value,
    require_version,
    word,
    write_value,
)

# The version of the text form and of the inputs that a case gives. Text without `version=` is
# version 1 for good.
CASE_VERSION = 1

_FOLLOWS = cast(int, None)  # stands for "as another field says" until __post_init__ has run
_ALWAYS_WRITTEN = {"dtype", "batch", "heads_q", "heads_kv", "seq_q", "seq_k", "head_dim", "seed"}

# Fields that only qualify another field, and mean nothing while that one is `none`.
_QUALIFIES = {
    "mask_dims": "mask",
    "topk": "mask",
    "bias_dims": "bias",
    "bias_dtype": "bias",
    "page_size": "paging",
    "page_layout": "paging",
    "fp8_operands": "fp8",
    "fp8_scale": "fp8",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """One attention problem. It fixes every input bit; `docs/cases.md` defines each field.

    `str(case)` is the text form, and `Case.parse` reads it. An impossible combination of fields
    raises `InputError`.
    """

    dtype: str = "bf16"
    batch: int = _FOLLOWS
    heads_q: int = 1
    heads_kv: int = _FOLLOWS
    seq_q: int | tuple[int, ...] = 128
    seq_k: int | tuple[int, ...] = _FOLLOWS
    head_dim: int = 64
    value_dim: int = _FOLLOWS
    shared_kv: bool = False
    scale: float | None = None
    causal: bool = False
    align: str | None = None
    window_left: int | None = None
    window_right: int | None = None
    sink_tokens: int = 0
    sink_logits: bool = False
    softcap: float | None = None
    alibi: bool = False
    mask: str = "none"
    mask_dims: str = "bhqk"
    topk: int = 16
    bias: str = "none"
    bias_dims: str = "bhqk"
    bias_dtype: str = "input"
    dropout_p: float = 0.0
    varlen: str = "none"
    paging: str = "none"
    page_size: int = 16
    page_layout: str = "nhd"
    num_splits: int = 1
    fp8: str = "none"
    fp8_operands: str = "kv"
    fp8_scale: str = "tensor"
    layout_q: str = "contiguous"
    layout_k: str = "contiguous"
    layout_v: str = "contiguous"
    layout_do: str = "contiguous"
    values: str = "normal"
    grad: bool = True
    sample_rows: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        state = vars(self)
        for name, value in state.items():
            if value is not DEFAULTS[name]:
                state[name] = read_value(name, value)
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
        self._reject_impossible()

    def _reject_impossible(self) -> None:
        for name, parent in _QUALIFIES.items():
            if not self.uses(name) and getattr(self, name) != DEFAULTS[name]:
                raise InputError(f"{name} means nothing with {parent}={getattr(self, parent)}")
        fp8 = self.fp8_operands if self.fp8 != "none" else ""
        paged, varlen = self.paging != "none", self.varlen != "none"
        rules = {
            f"heads_q={self.heads_q} is not a multiple of heads_kv={self.heads_kv}": (
                self.heads_q % self.heads_kv
            ),
            "seq_q and seq_k need at least one query and one key": not (self.max_q and self.max_k),
            "several lengths in seq_q need varlen=packed, padded or strided": (
                self.ragged_q and not varlen
            ),
            "several lengths in seq_k need varlen or paging": (
                isinstance(self.seq_k, tuple) and not (varlen or paged)
            ),
            "shared_kv takes V from K, so value_dim cannot exceed head_dim": (
                self.shared_kv and self.value_dim > self.head_dim
            ),
            "shared_kv takes V from K, so layout_v cannot be set": (
                self.shared_kv and self.layout_v != "contiguous"
            ),
            "shared_kv takes V from K, so fp8_operands needs both or neither": (
                self.shared_kv and ("k" in fp8) != ("v" in fp8)
            ),
            "an FP8 q gives a bfloat16 output, so it needs dtype=bf16": (
                "q" in fp8 and self.dtype != "bf16"
            ),
            "fp8_scale=page needs paging": self.fp8_scale == "page" and not paged,
        }
        for message, broken in rules.items():
            if broken:
                raise InputError(message)
        for name in LAYOUT_FIELDS:
            if getattr(self, name) == "broadcast_batch" and not self.has_batch_axis(name):
                raise InputError(f"{name}=broadcast_batch cannot go with varlen or paging")

    @classmethod
    def parse(cls, text: str) -> "Case":
        """Read the text form. Letter case, spacing, a BOM and enclosing quotes do not matter."""
        text = text.replace("\ufeff", "").strip().strip("\"'\u201c\u201d\u2018\u2019")
        text = " ".join(text.split())
        text = re.sub(r" ?[,;] ?(?=[A-Za-z]|$)", " ", text)  # commas between fields
        text = re.sub(r" ?([=,]) ?", r"\1", text)
        given: dict[str, Any] = {}
        for item in text.split():
            key, equals, value = item.partition("=")
            name = word(key)
            if not equals or not value:
                raise InputError(f"expected field=value in the case, got {brief(item)}")
            if name not in READERS and name != "version":
                raise unknown("case field", key, READERS)
            if name in given:
                raise InputError(f"the case gives {name} twice")
            given[name] = value.strip("\"'")
        if not given:
            raise InputError("the case is empty; write fields such as 'seq_q=128 causal=true'")
        require_version("case", given.pop("version", 1), CASE_VERSION)
        return cls(**given)

    @classmethod
    def stored(cls, text: str) -> "Case":
        """`parse`, ten times as fast, for text that `str` wrote. It trusts the combination."""
        try:
            given = dict(map(_read_item, text.split()))
        except (InputError, KeyError):
            return cls.parse(text)
        if not given.keys() >= _ALWAYS_WRITTEN:
            return cls.parse(text)
        case = object.__new__(cls)
        object.__setattr__(case, "__dict__", {**DEFAULTS, "value_dim": given["head_dim"], **given})
        return case

    def written(self) -> dict[str, Any]:
        """The fields of the text form: the sizes, the seed, and all that is not at its default."""
        defaults = DEFAULTS | {"value_dim": self.head_dim}
        return {
            name: value
            for name, value in vars(self).items()
            if name in _ALWAYS_WRITTEN or value != defaults[name]
        }

    def replace(self, **changes: Any) -> "Case":
        """A copy with other values. Switching a feature off resets the fields that qualify it."""
        for name in changes.keys() - READERS.keys():
            raise unknown("case field", name, READERS)
        state = vars(self) | {name: read_value(name, value) for name, value in changes.items()}
        kept = {name: value for name, value in self.written().items() if _uses(state, name)}
        return Case(**kept | changes)

    def __str__(self) -> str:
        return " ".join(f"{name}={write_value(value)}" for name, value in self.written().items())

    def __repr__(self) -> str:
        return f"Case.parse({str(self)!r})"

    def uses(self, field: str) -> bool:
        """False for a field that qualifies a feature that is off."""
        return _uses(vars(self), field)

    def has_batch_axis(self, layout_field: str) -> bool:
        """Whether that operand is stored as one full block for each sequence."""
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
        """How many there are, padding included."""
        return self.batch * self.heads_q * self.max_q * self.max_k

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
    def alignment_matters(self) -> bool:
        """Whether the two alignments give different problems."""
        windowed = self.window_left is not None or self.window_right is not None
        return self.unequal_lengths and (self.causal or windowed or self.alibi)

    @property
    def has_gradients(self) -> bool:
        """FP8 cases are forward only."""
        return self.grad and self.fp8 == "none"

    def format_of(self, operand: str) -> str:
        """The number format in which `q`, `k`, `v` or `bias` is stored."""
        if operand == "bias":
            return self.dtype if self.bias_dtype == "input" else self.bias_dtype
        return self.fp8 if self.fp8 != "none" and operand in self.fp8_operands else self.dtype

    def shape_of(self, dims: str) -> tuple[int, ...]:
        """The shape of a mask or bias that varies along `dims` and is broadcast along the rest."""
        full = (self.batch, self.heads_q, self.max_q, self.max_k)
        return tuple(size if axis in dims else 1 for axis, size in zip("bhqk", full, strict=True))


DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Case)}


@functools.lru_cache(2**16)
def _read_item(item: str) -> tuple[str, Any]:
    name, _, value = item.partition("=")
    return name, READERS[name](value)


def _uses(state: dict[str, Any], field: str) -> bool:
    if field == "topk":
        return bool(state["mask"] == "topk")
    if field == "mask_dims":
        return state["mask"] not in ("none", "topk")
    return field not in _QUALIFIES or state[_QUALIFIES[field]] != "none"
