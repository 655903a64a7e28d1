"""The values that each field of a case may take, and how they are read and written.

Case strings, suite files, kernel declarations and `Case(...)` all read values through here, so
they accept the same spellings.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.formats import DTYPES, FP8_FORMATS, format_name

Reader = Callable[[Any], Any]

MAX_AXIS = 2**24
MAX_HEAD_DIM = 1024

TENSORS = ("out", "lse", "dq", "dk", "dv", "dbias", "dsink")
ALIGNMENTS = ("bottom_right", "top_left")
MASKS = ("none", "random", "document", "block", "topk")
BIASES = ("none", "normal", "large", "fill", "lowest", "neg_inf")
VARLENS = ("none", "packed", "padded", "strided")
PAGINGS = ("none", "block_table", "csr")
PAGE_LAYOUTS = ("nhd", "hnd")
FP8_SCALES = ("tensor", "head", "page")
LAYOUTS = (
    "contiguous",
    "transposed",
    "sliced",
    "offset",
    "fused",
    "broadcast_heads",
    "broadcast_batch",
    "unaligned",
    "column_major",
)
LAYOUT_FIELDS = ("layout_q", "layout_k", "layout_v", "layout_do")
MODEL_VALUES = ("normal", "uniform", "peaked", "outliers", "offset", "first_key", "rising", "flat")
EXTREME_VALUES = (
    "negative",
    "sunken",
    "huge_equal",
    "sharp",
    "spikes",
    "ties",
    "signs",
    "tiny",
    "large",
    "abyss",
)

_YES = ("true", "yes", "on", "1")
_NO = ("false", "no", "off", "0")


def word(value: object) -> str:
    """A name as it is compared: lower case, with `_` for `-`."""
    return str(value).strip().lower().replace("-", "_")


def flag(value: object) -> bool:
    if word(value) not in _YES + _NO:
        raise InputError(f"expected true or false, got {brief(value)}")
    return word(value) in _YES


def integer(low: int, high: int) -> Reader:
    def read(value: object) -> int:
        if type(value) is int and low <= value <= high:
            return value
        match = re.fullmatch(r"([+-]?\d(?:_?\d){0,24})(\.0*)?", str(value).strip())
        if not match or not low <= int(match[1]) <= high:
            raise InputError(f"expected a whole number from {low} to {high:,}, got {brief(value)}")
        return int(match[1])

    return read


def require_version(what: str, given: object, newest: int) -> None:
    """Raise `InputError` unless this release reads the version. It reads all earlier ones."""
    with about(f"{what} version"):
        number = integer(1, 10**9)(given)
    if number > newest:
        raise InputError(f"{what} version {number} is not known here: it needs a newer attncheck")


def real(accepts: Callable[[float], bool], wanted: str) -> Reader:
    def read(value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or not accepts(number):
            raise InputError(f"expected {wanted}, got {brief(value)}")
        return number + 0.0  # -0.0 becomes 0.0

    return read


def choice(*names: str, on: str | None = None) -> Reader:
    """One of `names`. `false` means `none` where that is a name, and `true` means `on`."""

    def read(value: object) -> str:
        name = word(value)
        if name in _NO and "none" in names:
            return "none"
        if name in _YES and on:
            return on
        if name not in names:
            raise unknown("value", value, names)
        return name

    return read


def optional(reader: Reader) -> Reader:
    return lambda value: None if word(value) in ("none", "false", "off") else reader(value)


def _letters(alphabet: str) -> Reader:
    def read(value: object) -> str:
        letters = word(value)
        if not letters or not set(letters) <= set(alphabet):
            raise InputError(f"expected letters from {alphabet!r}, got {brief(value)}")
        return "".join(letter for letter in alphabet if letter in letters)

    return read


def _dtype(value: object) -> str:
    name = format_name(value)
    if name not in DTYPES:
        raise InputError(f"{name} is an FP8 format; write fp8={name} with fp8_operands=kv or qkv")
    return name


def _fp8(value: object) -> str:
    if word(value) in ("none", *_NO):
        return "none"
    name = format_name(value)
    if name not in FP8_FORMATS:
        raise unknown("FP8 format", value, FP8_FORMATS)
    return name


_length = integer(0, MAX_AXIS)


def _lengths(value: object) -> int | tuple[int, ...]:
    if isinstance(value, str) and "," in value:
        value = value.strip("[]()").split(",")
        if any(re.fullmatch(r"\s*0\d+\s*", each) for each in value):
            raise InputError("commas separate the lengths of sequences; write 4096, not 4,096")
    if isinstance(value, list | tuple):
        return tuple(_length(each) for each in value)
    return int(_length(value))


READERS: dict[str, Reader] = {
    "dtype": _dtype,
    "batch": integer(1, MAX_AXIS),
    "heads_q": integer(1, MAX_AXIS),
    "heads_kv": integer(1, MAX_AXIS),
    "seq_q": _lengths,
    "seq_k": _lengths,
    "head_dim": integer(1, MAX_HEAD_DIM),
    "value_dim": integer(1, MAX_HEAD_DIM),
    "shared_kv": flag,
    "scale": optional(real(lambda x: abs(x) <= 1e6, "a number from -1e6 to 1e6")),
    "causal": flag,
    "align": optional(choice(*ALIGNMENTS)),
    "window_left": optional(integer(0, 2**31 - 1)),
    "window_right": optional(integer(0, 2**31 - 1)),
    "sink_tokens": integer(0, 2**31 - 1),
    "sink_logits": flag,
    "softcap": optional(real(lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6, or none")),
    "alibi": flag,
    "mask": choice(*MASKS, on="random"),
    "mask_dims": _letters("bhqk"),
    "topk": integer(1, MAX_AXIS),
    "bias": choice(*BIASES, on="normal"),
    "bias_dims": _letters("bhqk"),
    "bias_dtype": lambda value: "input" if word(value) == "input" else _dtype(value),
    "dropout_p": real(lambda x: 0 <= x < 1, "a probability from 0 to just under 1"),
    "varlen": choice(*VARLENS, on="packed"),
    "paging": choice(*PAGINGS, on="block_table"),
    "page_size": integer(1, MAX_AXIS),
    "page_layout": choice(*PAGE_LAYOUTS),
    "num_splits": integer(1, 1024),
    "fp8": _fp8,
    "fp8_operands": _letters("qkv"),
    "fp8_scale": choice(*FP8_SCALES),
    **dict.fromkeys(LAYOUT_FIELDS, choice(*LAYOUTS)),
    "values": choice(*MODEL_VALUES, *EXTREME_VALUES),
    "grad": flag,
    "sample_rows": optional(integer(16, 2**16)),
    "seed": integer(0, 2**63 - 1),
}

# Facts that follow from several fields. Kernels and suites may restrict them like fields.
TRAITS = ("gqa", "unequal_lengths", "unequal_dims", "ragged_q")


def read_value(field: str, value: object) -> Any:
    """The canonical value of a field or trait, from text or from a Python or TOML value."""
    try:
        if field == "group":
            return READERS["heads_q"](value)
        return flag(value) if field in TRAITS else READERS[field](value)
    except InputError as error:
        raise InputError(f"{field}: {error}") from None


def write_value(value: object) -> str:
    """The text that `read_value` reads back as `value`."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower()
