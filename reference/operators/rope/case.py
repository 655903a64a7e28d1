"""A case of RoPE, its results, and its kernels' signature."""

from dataclasses import dataclass
from typing import Annotated

from attncheck.reference import fields
from attncheck.reference.base_case import BaseCase, Schema, Switch
from attncheck.reference.errors import InputError
from attncheck.reference.operators import contract
from attncheck.reference.operators.contract import Contract, Count, Feature, Flag, HeadDim
from attncheck.reference.tensors import TensorSpec

VALUES = ("normal", "outliers", "tiny")


@dataclass(frozen=True, kw_only=True, repr=False)
class RopeCase(BaseCase):
    dtype: contract.Dtype = "bf16"
    batch: Count = 1
    heads_q: Count = 1
    heads_kv: Count = contract.FOLLOWS
    seq: Count = 16
    head_dim: HeadDim = 64
    rotary_dim: Annotated[int | None, fields.optional(fields.integer(2, 1024))] = None  # or all
    interleaved: Feature = False  # it pairs neighbours, and not the two halves
    batched_tables: Feature = False  # each sequence has positions of its own
    table_dtype: Annotated[str, fields.choice("fp32", "input"), Switch()] = "fp32"
    strides: contract.Strides = "contiguous"
    values: Annotated[str, fields.choice(*VALUES)] = "normal"
    grad: Flag = True
    seed: contract.Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["heads_kv"] = self.heads_kv or self.heads_q
        contract.require_multiple(self, "heads_q", "heads_kv")
        if self.turned % 2 or self.turned > self.head_dim:
            raise InputError("the turned channels must be even in number, and at most head_dim")

    @property
    def turned(self) -> int:
        return self.rotary_dim or self.head_dim

    @property
    def partial(self) -> bool:
        return self.turned < self.head_dim

    @property
    def gqa(self) -> bool:
        return self.heads_q > self.heads_kv

    @property
    def longest(self) -> int:
        return self.seq

    @property
    def size(self) -> int:
        return self.batch * (self.heads_q + self.heads_kv) * self.seq * self.head_dim


_SIZES = frozenset({"dtype", "batch", "heads_q", "heads_kv", "seq", "head_dim", "seed"})
_TRAITS = dict.fromkeys(("gqa", "partial"), fields.flag)
RopeCase.schema = Schema(RopeCase, "rope", _SIZES, _TRAITS, (*_TRAITS,))

_AXES = ("batch", "head", "token", "dim")
RESULTS = {
    "out": TensorSpec(_AXES),
    "out_k": TensorSpec(_AXES),
    "dq": TensorSpec(_AXES, "q"),
    "dk": TensorSpec(_AXES, "k"),
}
CONTRACT = Contract(
    operands=("q", "k", "cos", "sin"),
    keywords={"interleaved": "interleaved", "rotary_dim": "partial"},
    built_in=("interleaved", "partial"),
    usual={"head_dim": (32, 64, 128)},
)
