"""How an operand is quantised, as data with a text form. It needs no torch."""

import functools
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import MAX_AXIS, Reader, choice, flag, integer, letters, word
from attncheck.reference.formats import FP8_FORMATS, format_name

INTEGERS = {"int8": 8, "int4": 4}  # by their bits
CODE_FORMATS = (*INTEGERS, *FP8_FORMATS, "e2m1")
SCALE_FORMATS = ("fp32", "bf16", "fp16", "e4m3fn", "e8m0")
_NAMED: dict[str, dict[str, Any]] = {
    "mxfp8": {"format": "e4m3fn", "tokens": 1, "dims": 32, "scale": "e8m0"},
    "mxfp4": {"format": "e2m1", "tokens": 1, "dims": 32, "scale": "e8m0"},
    "nvfp4": {"format": "e2m1", "tokens": 1, "dims": 16, "scale": "e4m3fn", "descale": True},
    "mla656": {"format": "e4m3fn", "tokens": 1, "dims": 128, "tail": 64},
}
_SPELLINGS = {"fp8": "e4m3fn", "fp4": "e2m1", "float4_e2m1fn_x2": "e2m1", "float8_e8m0fnu": "e8m0"}
_WHOLE_AXIS = "all"


@dataclass(frozen=True, repr=False)
class Quantised:
    """One operand's stored format, and the block of tokens and channels that shares a scale.

    Without `tokens` or `dims`, a block spans that whole axis. The formats `mxfp8`, `mxfp4`, `nvfp4`
    and `mla656` bring their own blocks and scales, which any further argument replaces.
    """

    format: str
    _: KW_ONLY
    tokens: int | None = None
    dims: int | None = None
    #: The format that can hold each scale exactly.
    scale: str = "fp32"
    #: Codes are unsigned, and a zero point is taken from them: each block's own, or this number.
    zero_point: bool | int = False
    #: The whole tensor has a float32 descale too.
    descale: bool = False
    #: So many last channels stay in bfloat16. A row then holds its codes, its scales and those.
    tail: int = 0

    def __post_init__(self) -> None:
        state, defaults = vars(self), _defaults()
        given = {name: each for name, each in state.items() if each is not defaults.get(name)}
        given.pop("format", None)
        state.update(_NAMED.get(word(self.format), {}) | given)
        for name, reader in _READERS.items():
            with about(f"Quantised {name}"):
                state[name] = reader(state[name])
        if self.zero_point and self.format not in INTEGERS:
            raise InputError(f"Quantised: only integers have a zero point, not {self.format}")
        if self.zero_point >= 2**self.bits:
            raise InputError(f"Quantised: {self.format} has no code {self.zero_point}")
        if self.tail and (self.tokens != 1 or self.has_zero_points):
            raise InputError("Quantised: a tail needs tokens=1 and no zero points")

    @property
    def bits(self) -> int:
        return 4 if self.format in ("int4", "e2m1") else 8

    @property
    def has_zero_points(self) -> bool:
        """Whether each block has its own."""
        return self.zero_point is True

    def blocks(self, dim: int) -> int:
        """Return how many scales a row of so many channels has."""
        return -(-(dim - self.tail) // (self.dims or dim))

    def __str__(self) -> str:
        zero = "zero" if self.has_zero_points else f"zero{self.zero_point}"
        options = {
            self.scale: self.scale != "fp32",
            zero: self.zero_point,
            "descale": self.descale,
            f"tail{self.tail}": self.tail,
        }
        block = f"{self.tokens or _WHOLE_AXIS}x{self.dims or _WHOLE_AXIS}"
        return ":".join([self.format, block, *(x for x, is_on in options.items() if is_on)])

    def __repr__(self) -> str:
        given = (f"{x}={y!r}" for x, y in vars(self).items() if y != _defaults().get(x, y))
        return f"Quantised({', '.join([repr(self.format), *given])})".replace("'", '"')


def _defaults() -> dict[str, Any]:
    return {each.name: each.default for each in fields(Quantised)[1:]}


def _format_reader(names: tuple[str, ...]) -> Reader:
    def read(value: object) -> str:
        name = word(value).removeprefix("torch.")
        if (name := _SPELLINGS.get(name, name)) in names:
            return name
        try:
            return str(choice(*names)(format_name(name)))
        except InputError:
            raise unknown(
                "format", value, [*names, *_NAMED] if "int8" in names else names
            ) from None

    return read


def _extent(value: object) -> int | None:
    return None if value in (None, _WHOLE_AXIS) else int(integer(1, MAX_AXIS)(value))


_READERS: dict[str, Reader] = {
    "format": _format_reader(CODE_FORMATS),
    "tokens": _extent,
    "dims": _extent,
    "scale": _format_reader(SCALE_FORMATS),
    "zero_point": lambda value: value if isinstance(value, bool) else integer(1, 255)(value),
    "descale": flag,
    "tail": integer(0, 1023),
}


def _record(text: str) -> Quantised:
    name, *options = text.split(":")
    given: dict[str, Any] = {}
    for option in options:
        if block := re.fullmatch(rf"(\d+|{_WHOLE_AXIS})x(\d+|{_WHOLE_AXIS})", option):
            given |= {"tokens": block[1], "dims": block[2]}
        elif number := re.fullmatch(r"(zero|tail)(\d+)", option):
            given["zero_point" if number[1] == "zero" else "tail"] = number[2]
        elif option in ("zero", "descale"):
            given["zero_point" if option == "zero" else option] = True
        elif option in SCALE_FORMATS:
            given["scale"] = option
        else:
            known = ["TOKENSxDIMS", *SCALE_FORMATS, "zero", "zeroN", "descale", "tailN"]
            raise unknown("option", option, known)
    return Quantised(name, **given)


@functools.lru_cache(1024)
def records(text: str) -> Mapping[str, Quantised]:
    """Return each operand's record, from text such as `k:int8:1xall+v:mxfp4`, or `none`."""
    found: dict[str, Quantised] = {}
    for part in text.split("+") if text != "none" else ():
        operands, colon, rest = part.partition(":")
        if not colon:
            raise InputError(f"expected text such as kv:int8:1xall, got {brief(text)}")
        for operand in letters("qkv")(operands):
            if operand in found:
                raise InputError(f"{operand} is given twice")
            found[operand] = _record(rest)
    return found


def read_quantised(value: object) -> str:
    """Return the canonical text, from text or from a `Quantised` for each of `q`, `k` and `v`."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            if not isinstance(each, Quantised | str):
                raise InputError(f"{key}: expected attncheck.Quantised(...), got {brief(each)}")
        value = "+".join(f"{key}:{each}" for key, each in value.items()) or None
    elif isinstance(value, Quantised):
        raise InputError(f'name its operands, as in {{"k": attncheck.{value!r}}}')
    found = records("none" if word(value) in ("false", "off", "no") else word(value))
    shared: dict[str, str] = {}
    for operand in (x for x in "qkv" if x in found):
        shared[str(found[operand])] = shared.get(str(found[operand]), "") + operand
    return "+".join(f"{operands}:{text}" for text, operands in shared.items()) or "none"
