"""What the cases of these families have in common, and how a kernel is told one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

from attncheck.reference import fields
from attncheck.reference.base_case import Switch
from attncheck.reference.errors import InputError

FOLLOWS = cast(int, None)  # the default of a field that follows from another
STRIDES = ("contiguous", "transposed", "sliced")

Dtype = Annotated[str, fields.read_dtype]
Count = Annotated[int, fields.integer(1, fields.MAX_AXIS)]
HeadDim = Annotated[int, fields.integer(1, fields.MAX_HEAD_DIM)]
Flag = Annotated[bool, fields.flag]
Feature = Annotated[bool, fields.flag, Switch()]
Strides = Annotated[str, fields.choice(*STRIDES), Switch("layouts")]
Seed = Annotated[int, fields.integer(0, 2**63 - 1)]


@dataclass(frozen=True, kw_only=True)
class Contract:
    """A kernel's signature. The keywords that it names are the features that it claims."""

    operands: tuple[str, ...]
    #: Each with the field that it tells. Without its keywords, a field keeps its default.
    keywords: Mapping[str, str] = field(default_factory=dict)
    #: Fields that `accepts` may set all the same, to a value that is built into the kernel.
    built_in: tuple[str, ...] = ()
    #: Forms of storage, each with its value when it is on. It is never off, unless its keywords
    #: have defaults.
    storage: Mapping[str, str] = field(default_factory=dict)
    #: The limits of a kernel that does not give its own.
    usual: Mapping[str, Any] = field(default_factory=dict)


def require_multiple(case: object, many: str, few: str) -> None:
    if getattr(case, many) % getattr(case, few):
        raise InputError(f"{many} must be a multiple of {few}")
