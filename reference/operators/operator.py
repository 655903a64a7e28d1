"""What a family has to say so that it can be drawn, called and judged."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from attncheck.reference.base_case import BaseCase
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.operators.rounder import Rounder
from attncheck.reference.picker import Picker

Tensors = dict[str, Tensor]


class Overwritten(Exception):
    """The kernel wrote to a part of this argument that is not its to write."""

    def __init__(self, argument: str, message: str) -> None:
        super().__init__(message)
        self.argument = argument


class Operator:
    """Where an argument is `Any`, it is a case of the family.

    Tensors are in the reference's layout, whose last two axes are rows and columns. A family needs
    the first four methods, and the others only where its kernels differ from that.
    """

    #: The inputs that a case's `strides` apply to.
    strided: ClassVar[tuple[str, ...]] = ()
    #: Fields of the arithmetic that sound kernels loosen, each with its looser value.
    shortcuts: ClassVar[Mapping[str, Any]] = {"weights": "input"}
    #: The share of a matrix's RMS by which any of its elements may err, even an exact 0.
    least_error: ClassVar[float] = 0.0
    #: The results that a kernel need not return.
    optional: ClassVar[tuple[str, ...]] = ()
    #: The arguments that a kernel updates in place.
    updated: ClassVar[tuple[str, ...]] = ()

    def draw(self, pick: Picker) -> BaseCase:
        raise NotImplementedError

    def inputs(self, case: Any, noise: Noise) -> Tensors:
        """Return them in the dtypes in which the kernel gets them."""
        raise NotImplementedError

    def shapes(self, case: Any) -> dict[str, tuple[int, ...]]:
        """Return the shapes of what the kernel returns, in that order."""
        raise NotImplementedError

    def compute(self, case: Any, x: Tensors, rounded: Rounder) -> Tensors:
        """Compute in float64, through `rounded` wherever a sound kernel may round.

        Every tensor has one more axis in front, for the samples of those roundings. The rounding of
        the results themselves is left out.
        """
        raise NotImplementedError

    def variants(self, case: Any) -> list[Any]:
        """Return up to four cases with the same results, whose roundings a kernel may have."""
        return [case]

    def authority(self, case: Any, x: Tensors) -> Tensors | None:
        """Compute in a plainer way, if there is one. Only that can then fail a kernel."""
        return None

    def arguments(self, case: Any, x: Tensors) -> dict[str, Any]:
        """Return the operands and every keyword."""
        return {name: self.stored(case, name, each) for name, each in x.items()}

    def stored(self, case: Any, name: str, tensor: Tensor) -> Tensor:
        """Return an input or a result in the kernel's layout."""
        return tensor

    def gathered(self, case: Any, name: str, tensor: Tensor) -> Tensor:
        """Undo `stored`."""
        return tensor

    def collected(self, case: Any, before: dict[str, Any], after: dict[str, Any]) -> Tensors:
        """Return the results that lie in the updated arguments, or raise `Overwritten`."""
        return {}

    def differentiated(self, case: Any) -> tuple[str, ...]:
        """Return the results that get a gradient from the loss."""
        return (*self.shapes(case),) if case.grad else ()

    def dtype_of(self, case: Any, result: str) -> torch.dtype:
        return FORMATS[case.dtype].dtype

    def undefined(self, case: Any, result: str, device: torch.device) -> Tensor | None:
        """Return a mask of the elements for which any answer will do."""
        return None
