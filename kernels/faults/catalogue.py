"""The list of planted faults, and the decorator that adds to it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attncheck.kernels.contract import Function, Kernel, kernel


@dataclass(frozen=True)
class Planted:
    """A kernel that is sound but for one fault, which its docstring's first line gives."""

    kernel: Kernel
    fault_class: str
    library: str | None  # that shipped the fault on which this one is modelled


PLANTED: dict[str, Planted] = {}


def planted(
    fault_class: str,
    library: str | None = None,
    maker: Callable[..., Kernel] = kernel,
    **declarations: Any,
) -> Callable[[Function], Kernel]:
    """Return a decorator like `@kernel`, which also lists the kernel in `PLANTED`."""

    def declare(function: Function) -> Kernel:
        address = f"{__package__}:{function.__name__}"
        declared = dataclasses.replace(maker(function, **declarations), address=address)
        PLANTED[declared.name] = Planted(declared, fault_class, library)
        return declared

    return declare
