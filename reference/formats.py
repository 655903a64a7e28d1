"""Floating-point formats, described as data. Reading a case needs these, and not torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attncheck.reference.errors import unknown

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals."""

    name: str
    torch_name: str
    fraction_bits: int
    min_exponent: int
    largest: float

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_name)
        return dtype

    @property
    def unit(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    def rounded(self, values: "torch.Tensor") -> "torch.Tensor":
        """Round by way of float32, as some devices do anyway, and never past the largest number."""
        return values.clamp(-self.largest, self.largest).float().to(self.dtype)


_FORMATS = (
    Format("fp32", "float32", 23, -126, (2 - 2.0**-23) * 2.0**127),
    Format("fp16", "float16", 10, -14, 65504.0),
    Format("bf16", "bfloat16", 7, -126, (2 - 2.0**-7) * 2.0**127),
    Format("e4m3fn", "float8_e4m3fn", 3, -6, 448.0),
    Format("e4m3fnuz", "float8_e4m3fnuz", 3, -7, 240.0),
    Format("e5m2", "float8_e5m2", 2, -14, 57344.0),
)
FORMATS = {each.name: each for each in _FORMATS}
DTYPES = ("bf16", "fp16", "fp32")
FP8_FORMATS = ("e4m3fn", "e4m3fnuz", "e5m2")

_SPELLINGS = {spelling: x.name for x in _FORMATS for spelling in (x.name, x.torch_name)}
_SPELLINGS |= {"float": "fp32", "half": "fp16", "e4m3": "e4m3fn"}


def format_name(spelling: object) -> str:
    """Return the short name of a format: `bf16` for `BF16`, `bfloat16` and `torch.bfloat16`."""
    name = str(spelling).strip().lower().removeprefix("torch.").removeprefix("fp8_")
    if name not in _SPELLINGS:
        raise unknown("number format", str(spelling), FORMATS)
    return _SPELLINGS[name]
