"""A function that merges partial results by their LSE, made into a kernel that can be checked."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from attncheck.kernels import tiled
from attncheck.kernels.contract import Function, Kernel, kernel
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import choice

_OWN: dict[str, Any] = {
    "parts": range(2, 17),
    "partials": "input",
    "empty_part": (0.0, -math.inf),
}


@overload
def merge_kernel(function: Function, /, **declarations: Any) -> Kernel: ...
@overload
def merge_kernel(**declarations: Any) -> Callable[[Function], Kernel]: ...
def merge_kernel(
    function: Function | None = None, /, **declarations: Any
) -> Kernel | Callable[[Function], Kernel]:
    """Return attention whose parts come from `tiled`, and are merged by `function(outs, lses)`.

    `docs/serving.md` describes the tensors, and the declarations parts, partials and empty_part.
    Any others are those of `kernel`.
    """
    if function is None:
        return lambda function: merge_kernel(function, **declarations)
    if not callable(function):
        raise InputError(f"a merge is a function, got {brief(function)}")
    own = {name: declarations.pop(name, default) for name, default in _OWN.items()}
    with about("merge_kernel partials"):
        partials = choice("input", "fp32")(own["partials"])
    try:
        empty_out, empty_lse = map(float, own["empty_part"])
    except (TypeError, ValueError):
        given = brief(own["empty_part"])
        raise InputError(f"merge_kernel empty_part: expected (out, lse), got {given}") from None
    if "accepts" in declarations:
        raise unknown("declaration of a merge", "accepts", [*_OWN, "dtypes", "head_dims"])
    base = math.log(2) if str(declarations.get("lse_base")) == "2" else 1

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        window: tuple[int | None, int | None],
        num_splits: int,
    ) -> Any:
        dtype = q.dtype if partials == "input" else torch.float32
        options = {"scale": scale, "causal": causal, "window": window, "out_dtype": dtype}
        owners = torch.arange(k.shape[2], device=k.device) // -(-k.shape[2] // num_splits)
        parts = [tiled.attention(q, k, v, mask=owners == n, **options) for n in range(num_splits)]
        outs, lses = map(torch.stack, zip(*parts, strict=True))
        is_empty = lses == -math.inf
        outs = outs.masked_fill(is_empty[..., None], empty_out)
        return function(outs, (lses / base).masked_fill(is_empty, empty_lse))

    signature = inspect.signature(attention)
    vars(functools.update_wrapper(attention, function))["__signature__"] = signature
    usual = {"arithmetic": Arithmetic(partials=partials), "gradients": [], "gqa": False}
    usual |= {"out_dtype": "fp32"} if partials == "fp32" else {}
    return kernel(attention, **usual | declarations, accepts={"num_splits": own["parts"]})
