"""A kernel's arithmetic, declared as data: where it rounds, and to what."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from attncheck.reference.errors import about
from attncheck.reference.fields import Reader, choice, flag, integer, letters, word
from attncheck.reference.formats import format_name
from attncheck.reference.quantisation.record import Quantised, read_quantised


@dataclass(frozen=True, kw_only=True, repr=False)
class Arithmetic:
    """The roundings that a kernel makes. The defaults describe FlashAttention.

    A format is `"input"` (the case's dtype) or a name such as `"fp32"`.
    """

    #: The format of the scores and of every elementwise step on them.
    scores: str = "fp32"
    #: The format of P, dP and dS around the matrix products. With an FP8 q, "input" is FP8.
    weights: str = "input"
    #: The format in which the output and the row sum are accumulated over keys.
    accumulator: str = "fp32"
    #: The format in which gradients are accumulated over tiles.
    gradient_accumulator: str = "fp32"
    #: The format in which the results of KV splits wait to be merged.
    partials: str = "fp32"
    #: How numbers become 16-bit or FP8: "nearest" or "truncate".
    rounding: str = "nearest"
    #: How fp32 matrices are multiplied: "ieee", "tf32" or "tf32x3".
    matmul: str = "ieee"
    #: Q or K is multiplied by a scale, and rounded to the input dtype, before their product.
    prescaled: bool = False
    #: FP8 operands are multiplied by their descales, and rounded to the input dtype, before use.
    dequantised: bool = False
    #: The softmax denominator adds up the weights after their rounding.
    rounded_sum: bool = False
    #: Subnormal inputs, weights and results become zero, as on gfx90a.
    flush_subnormals: bool = False
    #: With 16-bit inputs, exp may be a cubic polynomial, as in FlashAttention 4.
    fast_exp: bool = True
    #: The soft cap uses the hardware's approximate tanh.
    fast_tanh: bool = True
    #: Fraction bits that a product of FP8 matrices keeps while it adds: 13 on Hopper and Ada.
    fp8_accumulator_bits: int = 13
    #: The factor by which weights are raised before they are rounded to FP8.
    fp8_weight_scale: int = 128
    #: Weights may be divided by their row's sum before they are rounded, and so be far smaller.
    normalised_weights: bool = True
    #: The keys may be split, asked or not, and the parts merged by their float32 LSEs.
    merged_splits: bool = True
    #: A bias is rounded to the input dtype, perhaps after it is multiplied by log2(e).
    rounded_bias: bool = False
    #: With fp32 inputs, a long sum may be truncated, or take its terms one at a time. False says
    #: that it rounds to nearest, and that tiles of 64 to 1,024 terms are summed apart.
    drifting_sums: bool = True
    #: Autograd may go through a running maximum, and hand it the errors of out's fp32 additions.
    differentiated_maximum: bool = True
    #: Where a row's weights lie within a rounding, their errors may follow the scores, and so V.
    level_weights: bool = True
    #: A sink logit may join the denominator at the end, measured from the keys' largest score.
    late_sink: bool = True
    #: The format of the tables and products with which Q and new keys are turned.
    rotation: str = "fp32"
    #: The operands that the kernel quantises itself, each with its `Quantised`. It is kept as text.
    quantises: str | Mapping[str, Quantised] = "none"
    #: The operands from which the mean over their tokens is taken before that, as in "k".
    smoothed: str = "none"
    #: That mean is over the tokens of all sequences together.
    smoothed_together: bool = False
    #: Zero points are taken away after the products with the codes, which may be made in TF32.
    late_zero_points: bool = False

    def __post_init__(self) -> None:
        state = vars(self)
        for name, value in state.items():
            with about(f"Arithmetic {name}"):
                state[name] = _READERS.get(name, _format)(value)

    def departures(self) -> dict[str, object]:
        """Return the fields that differ from the defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def looser_than(self, other: "Arithmetic") -> dict[str, object]:
        """Return the fields that differ from the other's, unless they surely allow less error."""
        return {
            name: value
            for name, value in vars(self).items()
            if value != getattr(other, name) and not _is_tighter(value, getattr(other, name))
        }

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.departures().items())
        return f"Arithmetic({listed})".replace("'", '"')


def _is_tighter(value: object, other: object) -> bool:
    if type(value) is int and type(other) is int:
        return value > other
    is_tightest = value in (False, "fp32", "nearest", "ieee", "none")
    return is_tightest or (value, other) == ("tf32x3", "tf32")


def _format(value: object) -> str:
    return "input" if word(value) == "input" else format_name(value)


_READERS: dict[str, Reader] = {
    "rounding": choice("nearest", "truncate"),
    "matmul": choice("ieee", "tf32", "tf32x3"),
    **{each.name: flag for each in dataclasses.fields(Arithmetic) if each.type is bool},
    "fp8_accumulator_bits": integer(8, 23),
    "fp8_weight_scale": integer(1, 57344),
    "quantises": read_quantised,
    "smoothed": lambda value: "none" if word(value) == "none" else letters("kv")(value),
}
