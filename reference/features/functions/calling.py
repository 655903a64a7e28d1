"""Calling a user's function of one score on a block of them, in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attncheck.reference.attention.blocks import Block
from attncheck.reference.errors import InputError
from attncheck.reference.features.masks.positions import indices
from attncheck.reference.problem import Problem

# These choose or move numbers, and round none.
_EXACT = (
    *("getitem", "where", "abs", "neg", "clamp", "maximum", "minimum", "masked_fill", "relu"),
    *("_like", "clone", "tensor", "__get__", "double"),
)


class FunctionError(InputError):
    """A `mask_mod` or `score_mod` cannot be used. That is no failure of the kernel."""


class Steps(TorchFunctionMode):
    """It lets a tensor be indexed by a mapped number, and watches each step that rounds.

    With `exact`, every result becomes float64. `nudge` may then change that of each such step.
    """

    def __init__(self, *, exact: bool = True, nudge: tuple[int, float] | None = None) -> None:
        self._exact, self._nudge = exact, nudge
        self.rounded: list[tuple[str, torch.dtype]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        found = _indexed(*args) if name == "__getitem__" else func(*args, **(kwargs or {}))
        if not (self._exact and isinstance(found, Tensor) and found.is_floating_point()):
            return found
        if any(each in name for each in _EXACT):
            return found.double()
        self.rounded.append((name, found.dtype))
        if self._nudge and self._nudge[0] == len(self.rounded) - 1:
            if any(found is each for each in args):  # it was changed in place
                return found.mul_(1 + self._nudge[1])
            return found.double() * (1 + self._nudge[1])
        return found.double()


def _indexed(tensor: Tensor, index: Any) -> Tensor:
    """Index as usual. Torch would take a single number out of its tensor, which vmap forbids."""
    parts = index if isinstance(index, tuple) else (index,)
    singles = [n for n, x in enumerate(parts) if isinstance(x, Tensor) and not x.dim()]
    if not singles:
        return tensor[index]
    found = tensor[tuple(x[None] if n in singles else x for n, x in enumerate(parts))]
    return found.squeeze(sum(isinstance(x, slice) for x in parts[: singles[0]]))


def mapped(problem: Problem, name: str, block: Block, steps: Steps, *scores: Tensor) -> Tensor:
    """Return the function's value at each score of the block. `score_mod` takes those first."""
    case, function = problem.case, getattr(problem.functions, name)
    if function is None:
        raise FunctionError(f"{name}=true needs a kernel that declares its {name}")

    rows, keys = indices(problem, block)

    def one(*numbers: Tensor) -> Tensor:
        with steps:
            found = function(*numbers)
        return torch.tensor(found, device=keys.device) if isinstance(found, bool) else found

    axes = [*(torch.arange(n, device=keys.device) for n in (case.batch, case.heads_q))]
    axes += [rows[:, 0], keys]
    whole: Callable[..., Tensor] = one
    for axis in reversed(range(4)):
        whole = torch.vmap(
            whole, (*[0] * len(scores), *(0 if n == axis else None for n in range(4)))
        )
    subject = f"{name} {getattr(function, '__name__', type(function).__name__)}"
    try:
        found = whole(*(each.clone() for each in scores), *axes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        raise FunctionError(f"{subject} raised {reason}\nThat was on {case}") from None
    wanted = "float" if scores else "bool"
    if not isinstance(found, Tensor) or found.dim() != 4:
        shape = f"shape {(*found.shape[4:],)}" if isinstance(found, Tensor) else "several values"
        raise FunctionError(f"{subject} must return one {wanted} for each score, and gave {shape}")
    if not (found.is_floating_point() if scores else found.dtype == torch.bool):
        raise FunctionError(f"{subject} must return a {wanted}, and gave {found.dtype}")
    return found
