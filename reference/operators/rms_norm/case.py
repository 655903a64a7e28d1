"""A case of RMS norm, its results, and its kernels' signature."""

from dataclasses import dataclass
from typing import Annotated

from attncheck.reference import fields
from attncheck.reference.base_case import BaseCase, Schema, Switch
from attncheck.reference.operators import contract
from attncheck.reference.operators.contract import Contract, Count, Flag
from attncheck.reference.tensors import TensorSpec

VALUES = ("normal", "outliers", "offset", "tiny", "large", "zero_rows")

_read_eps = fields.real(lambda eps: eps >= 1e-30, "a number of at least 1e-30")


@dataclass(frozen=True, kw_only=True, repr=False)
class RmsNormCase(BaseCase):
    dtype: contract.Dtype = "bf16"
    batch: Count = 1
    seq: Count = 16
    dim: Count = 64
    eps: Annotated[float, _read_eps] = 1e-6
    offset: Annotated[float, fields.real(lambda _: True, "a number"), Switch()] = 0.0
    weight_dtype: Annotated[str, fields.choice("input", "fp32"), Switch()] = "input"
    strides: contract.Strides = "contiguous"
    values: Annotated[str, fields.choice(*VALUES)] = "normal"
    grad: Flag = True
    seed: contract.Seed = 0

    @property
    def longest(self) -> int:
        return self.seq

    @property
    def size(self) -> int:
        return self.batch * self.seq * self.dim


_SIZES = frozenset({"dtype", "batch", "seq", "dim", "seed"})
RmsNormCase.schema = Schema(RmsNormCase, "rms_norm", _SIZES)

_AXES = ("batch", "token", "dim")
RESULTS = {
    "out": TensorSpec(_AXES),
    "dx": TensorSpec(_AXES, "x"),
    "dweight": TensorSpec(("row", "dim"), "weight"),
}
CONTRACT = Contract(
    operands=("x", "weight"),
    keywords={"eps": "eps", "offset": "offset"},
    built_in=("eps", "offset"),
    usual={"weight_dtype": "input"},
)
