"""The list of sound kernels, and the decorator that adds to it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from attncheck.kernels.contract import Function, Kernel, kernel

EVERY_DTYPE = ("bf16", "fp16", "fp32")
DIMS = (8, 16, 40, 64, 128)

SOUND: dict[str, Kernel] = {}


def sound(
    maker: Callable[..., Kernel] = kernel, **declarations: Any
) -> Callable[[Function], Kernel]:
    """Return a decorator like `@kernel`, which also lists the kernel in `SOUND`."""

    def declare(function: Function) -> Kernel:
        given = {"head_dims": DIMS, **declarations}
        declared = maker(function, **{x: y for x, y in given.items() if y is not None})
        address = f"{__package__}:{declared.name}"
        SOUND[declared.name] = dataclasses.replace(declared, address=address)
        return SOUND[declared.name]

    return declare
