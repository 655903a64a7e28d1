"""A case of the gated delta rule, its results, and its kernels' signature."""

from dataclasses import dataclass
from typing import Annotated

from attncheck.reference import fields
from attncheck.reference.base_case import BaseCase, Qualifies, Schema, Switch
from attncheck.reference.errors import InputError
from attncheck.reference.operators import contract
from attncheck.reference.operators.contract import Contract, Count, Feature, Flag, HeadDim
from attncheck.reference.tensors import TensorSpec

DECAYS = ("usual", "none", "weak", "strong", "total", "resets")
BETAS = ("usual", "zero", "one", "two", "mixed")
VALUES = ("normal", "alike", "repeated", "one_key", "outliers", "tiny")
CHUNKS = (64, 16, 32, 128, 8, 256)

_read_scale = fields.optional(fields.real(lambda x: abs(x) <= 1e6, "a number from -1e6 to 1e6"))


def _read_chunk(value: object) -> int:
    if (size := fields.integer(1, 2**31)(value)) not in CHUNKS:
        raise InputError(f"expected a power of two from 8 to 256, got {size}")
    return int(size)


@dataclass(frozen=True, kw_only=True, repr=False)
class DeltaCase(BaseCase):
    dtype: contract.Dtype = "bf16"
    batch: Count = contract.FOLLOWS
    heads_k: Count = 1  # of q and k
    heads_v: Count = contract.FOLLOWS  # of v, g, beta and the state
    seq: Annotated[int | tuple[int, ...], fields.read_lengths] = 64
    head_dim: HeadDim = 64
    value_dim: HeadDim = contract.FOLLOWS
    chunk: Annotated[int | None, fields.optional(_read_chunk)] = None  # the kernel does not say
    scale: Annotated[float | None, _read_scale, Switch()] = None
    gate: Annotated[str, fields.choice("head", "channel"), Switch()] = "head"
    initial_state: Feature = False
    varlen: Annotated[str, fields.choice("none", "packed", on="packed"), Switch()] = "none"
    normalise: Feature = False  # the kernel divides q and k by their lengths
    state_layout: Annotated[str, fields.choice("kv", "vk"), Switch()] = "kv"
    #: The dtype of a pool of states, which the kernel updates in place.
    pool: Annotated[str, fields.choice("none", "fp32", "input", on="fp32"), Switch()] = "none"
    padded_slots: Annotated[bool, fields.flag, Qualifies("pool")] = False
    #: The loss depends on the final state too.
    final_grad: Annotated[bool, fields.flag, Switch(), Qualifies("grad", bool)] = False
    strides: contract.Strides = "contiguous"
    decay: Annotated[str, fields.choice(*DECAYS)] = "usual"
    beta: Annotated[str, fields.choice(*BETAS)] = "usual"
    values: Annotated[str, fields.choice(*VALUES)] = "normal"
    grad: Flag = True
    seed: contract.Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = len(self.seq) if isinstance(self.seq, tuple) else 1
        followed = {"batch": lengths, "heads_v": self.heads_k, "value_dim": self.head_dim}
        vars(self).update({x: y for x, y in followed.items() if getattr(self, x) is None})
        contract.require_multiple(self, "heads_v", "heads_k")
        if isinstance(self.seq, tuple):
            if len(self.seq) != self.batch:
                raise InputError(f"seq has {len(self.seq)} lengths, and batch is {self.batch}")
            if len({*self.seq}) == 1:
                vars(self)["seq"] = self.seq[0]
            elif self.varlen == "none":
                raise InputError("sequences of unequal lengths need varlen=packed")
        if not self.longest:
            raise InputError("some sequence must have a token")
        if self.pool != "none" and (self.initial_state or self.varlen != "none"):
            raise InputError("a pool holds the initial states, and its sequences are not packed")
        if self.padded_slots and self.batch < 2:
            raise InputError("padded_slots needs a batch of at least 2")
        if self.final_grad and self.pool != "none":
            raise InputError("a case with a pool has no gradients, so it cannot have final_grad")

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.seq if isinstance(self.seq, tuple) else (self.seq,) * self.batch

    @property
    def longest(self) -> int:
        return max(self.seq) if isinstance(self.seq, tuple) else self.seq

    @property
    def chunk_size(self) -> int:
        return self.chunk or CHUNKS[0]

    @property
    def group(self) -> int:
        return self.heads_v // self.heads_k

    @property
    def gqa(self) -> bool:
        return self.group > 1

    @property
    def unequal_dims(self) -> bool:
        return self.head_dim != self.value_dim

    @property
    def has_gradients(self) -> bool:
        return self.grad and self.pool == "none"

    @property
    def output_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def padded(self) -> list[bool]:
        """Whether each sequence only pads the batch, and has no slot in the pool."""
        return [self.padded_slots and (n + self.seed) % 2 == 1 for n in range(self.batch)]

    @property
    def size(self) -> int:
        """The elements of q, v, the chunks' matrices and their states, with sequences padded."""
        chunk = min(self.chunk_size, self.longest)
        width = self.head_dim * (4 if self.gate == "channel" else 1) + self.value_dim + chunk
        states = -(-self.longest // chunk) * self.head_dim * self.value_dim // 2
        return self.batch * self.heads_v * (self.longest * width + states)


_SIZES = frozenset({"dtype", "batch", "heads_k", "heads_v", "seq", "head_dim", "value_dim", "seed"})
_TRAITS = dict.fromkeys(("gqa", "unequal_dims"), fields.flag)
DeltaCase.schema = Schema(
    DeltaCase,
    "delta_rule",
    _SIZES,
    _TRAITS,
    (*_TRAITS,),
    exclusive=tuple(("pool", other) for other in ("initial_state", "varlen", "final_grad")),
)

_TOKENS, _STATE = ("sequence", "head", "token", "dim"), ("sequence", "head", "key dim", "value dim")
RESULTS = {
    "out": TensorSpec(_TOKENS),
    "final_state": TensorSpec(_STATE),
    **{f"d{name}": TensorSpec(_TOKENS, name) for name in ("q", "k", "v", "g")},
    "dbeta": TensorSpec(_TOKENS[:3], "beta"),
    "dstate": TensorSpec(_STATE, "initial_state"),
}
CONTRACT = Contract(
    operands=("q", "k", "v", "g", "beta"),
    keywords={
        **{name: name for name in ("scale", "initial_state", "normalise", "state_layout")},
        **{"chunk_size": "chunk", "cu_seqlens": "varlen"},
        **dict.fromkeys(("state_pool", "state_indices"), "pool"),
    },
    built_in=("normalise", "state_layout", "chunk", "gate"),
    storage={"varlen": "packed", "pool": "fp32"},
    usual={"head_dim": (32, 64, 128), "gate": "head", "chunk": (64, 16, 32)},
)


def independent_errors(case: DeltaCase, name: str, rows: int, columns: int) -> int:
    """One token's error moves a whole row of out, and all of the state. Equal keys err alike."""
    is_alike = case.values in ("alike", "repeated", "one_key") or case.decay in ("strong", "total")
    return 1 if is_alike else max(1, min(rows, columns, case.longest, case.head_dim) // 4)
