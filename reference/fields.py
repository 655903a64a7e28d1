"""The named values that the fields of a case may take, and how values are read and written.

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

ALIGNMENTS = ("bottom_right", "top_left")
MASKS = ("none", "random", "document", "block", "topk")
BIASES = ("none", "normal", "large", "fill", "lowest", "neg_inf")
VARLENS = ("none", "packed", "padded", "strided")
PAGINGS = ("none", "block_table", "csr")
PAGE_LAYOUTS = ("nhd", "hnd")
FP8_SCALES = ("tensor", "head", "page")
LAYOUTS = (
    *("contiguous", "transposed", "sliced", "offset", "fused"),
    *("broadcast_heads", "broadcast_batch", "unaligned", "column_major"),
)
RANGES = ("none", "prefix", "spans")
TREES = ("none", "random", "binary", "deep")
BLOCK_MASKS = ("none", "random", "sparse")
PAIRINGS = ("none", "half", "interleaved")
OUT_BUFFERS = ("none", "contiguous", "transposed", "sliced", "offset", "fused")
LAYOUT_FIELDS = ("layout_q", "layout_k", "layout_v", "layout_do")
MODEL_VALUES = ("normal", "uniform", "peaked", "outliers", "offset", "first_key", "rising", "flat")
EXTREME_VALUES = (
    *("negative", "sunken", "huge_equal", "sharp", "spikes"),
    *("ties", "signs", "tiny", "large", "abyss", "large_flat"),
)

_YES = ("true", "yes", "on", "1")
_NO = ("false", "no", "off", "0")


def word(value: object) -> str:
    """Return a name as it is compared: in lower case, with `_` for `-`."""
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
    """Return a reader of one of `names`. `false` means `none`, if named, and `true` means `on`."""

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


def letters(alphabet: str) -> Reader:
    def read(value: object) -> str:
        given = word(value)
        if not given or not set(given) <= set(alphabet):
            raise InputError(f"expected letters from {alphabet!r}, got {brief(value)}")
        return "".join(letter for letter in alphabet if letter in given)

    return read


def read_dtype(value: object) -> str:
    name = format_name(value)
    if name not in DTYPES:
        raise InputError(f"{name} is an FP8 format; write fp8={name} with fp8_operands=kv or qkv")
    return name


def read_dtype_or_input(value: object) -> str:
    return "input" if word(value) == "input" else read_dtype(value)


def read_fp8(value: object) -> str:
    if word(value) in ("none", *_NO):
        return "none"
    name = format_name(value)
    if name not in FP8_FORMATS:
        raise unknown("FP8 format", value, FP8_FORMATS)
    return name


_length = integer(0, MAX_AXIS)


def read_lengths(value: object) -> int | tuple[int, ...]:
    if isinstance(value, str) and "," in value:
        value = value.strip("[]()").split(",")
        if any(re.fullmatch(r"\s*0\d+\s*", each) for each in value):
            raise InputError("commas separate the lengths of sequences; write 4096, not 4,096")
    if isinstance(value, list | tuple):
        return tuple(_length(each) for each in value)
    return int(_length(value))


def write_value(value: object) -> str:
    """Return the text that a field's reader reads back as `value`."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower()


def read_sink_dtype(value: object) -> str:
    if (name := read_dtype_or_input(value)) not in ("fp32", "input"):
        raise InputError(f"expected fp32 or input, got {brief(value)}")
    return name


def read_out_dtype(value: object) -> str:
    name = "input" if word(value) in ("input", "none") else format_name(value)
    if name not in ("input", "fp32", *FP8_FORMATS):
        raise InputError(f"expected input, fp32 or an FP8 format, got {brief(value)}")
    return name
