"""Reading the calls that a model makes through the attention interface of transformers 5.

They are held to what the model asked for, so a fault anywhere inside the function shows.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.kernels.adapters.entry_point import (
    Call,
    EntryPoint,
    EntryPoints,
    Operand,
    Reading,
    Wrap,
    unread,
    without_dropout,
)
from attncheck.kernels.adapters.pytorch.calls import flex_arithmetic, mask_mod_of, unfused
from attncheck.reference.errors import Unsupported
from attncheck.reference.problem import Functions

# These pack, unpad or page the tensors by what else the model passes. Their kernels are watched.
_REARRANGING = ("flash", "paged", "/")
_OPTIONS = {"softcap": "soft cap", "position_bias": "position bias"}


def _read(implementation: str, is_theirs: bool, call: Call) -> Reading:
    given, is_eager = call.given, implementation == "eager"
    module, q, k, v, mask = _leading(call)
    options = {name: given.get(name) for name in _OPTIONS}
    lost = [
        x for x in options if is_theirs and options[x] is not None and x not in given.parameters
    ]
    options |= dict.fromkeys(lost)
    settings = {"scale": given.get("scaling"), "softcap": options["softcap"]}
    sinks = given.get("s_aux")
    if mask is None and not is_eager:
        settings |= _without_a_mask(call, implementation, module, q, k)
    functions, arithmetic = Functions(), unfused(q)
    if hasattr(mask, "mask_mod"):
        functions, mask = Functions(mask_mod_of(mask, by_blocks=True)), None
    elif mask is not None and mask.ndim != 4:
        raise Unsupported("its mask does not have 4 axes")
    if len(call.inner) == 1 and sinks is None:  # sinks are added afterwards, in 16 bits
        arithmetic = call.inner[0].arithmetic
    elif implementation == "flex_attention" and sinks is None:
        arithmetic = flex_arithmetic(q)
    dropout_p = given.get("dropout") if module.training or not is_eager else 0
    weights = call.result[1] if dropout_p and is_eager else None
    is_plain = len(call.inner) == 1 and implementation in ("sdpa", "flex_attention")
    given.ignore(*given.values)  # the rest is for other implementations, or for other layers

    def details() -> dict[str, Any]:
        cut = None if mask is None else mask[..., : k.shape[2]]
        found = _masks(cut, options["position_bias"], q, k, simplified=not call.inner)
        if dropout_p:
            keep = call.inner[0].details()["keep"] if weights is None else weights != 0
            keep = keep.reshape(*q.shape[:3], -1)  # a group's heads may have become queries
            found |= {"keep": pad(keep, (0, k.shape[2] - keep.shape[3])), "dropout_p": dropout_p}
        return found

    is_cast = torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64
    dtype = torch.get_autocast_dtype(q.device.type) if is_cast else v.dtype
    operands = {x: Operand(y, lambda z: z.to(dtype)) for x, y in {"q": q, "k": k, "v": v}.items()}
    return Reading(
        backend=call.inner[0].backend if is_plain else implementation,
        arithmetic=arithmetic,
        operands=operands | {"out": Operand(call.out, lambda out: out.transpose(1, 2))},
        tensors={"sink_logits": sinks},
        settings=settings,
        functions=functions,
        details=details,
        obstacle=None if is_plain or weights is not None else without_dropout(dropout_p),
        warning=next((f"{implementation} ignores the model's {_OPTIONS[x]}" for x in lost), None),
    )


def _leading(call: Call) -> list[Any]:
    """Return the module, Q, K, V and the mask, under whatever names the function has for them."""
    found: list[Any] = []
    for name, parameter in call.given.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            found += call.given.get(name, default=())
        elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            found.append(call.given.get(name))
    named = ("module", "query", "key", "value", "attention_mask")
    return [*found[:5], *map(call.given.get, named[len(found) :])]


def _without_a_mask(
    call: Call, implementation: str, module: Any, q: Tensor, k: Tensor
) -> dict[str, Any]:
    """Return what the function must apply by itself when the model has made no mask."""
    causal = call.given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if implementation == "flex_attention" or not causal:
        return {}
    if implementation == "sdpa":  # the keys past the queries are a static cache's empty slots
        return {"causal": q.shape[2] > 1, "align": "top_left"}
    if q.shape[2] not in (1, k.shape[2]):
        raise Unsupported("it has no mask to say where its queries stand among the keys")
    width = call.given.get("sliding_window")
    return {"causal": True, "window": (width - 1 if width else None, None)}


def _masks(
    mask: Tensor | None, bias: Tensor | None, q: Tensor, k: Tensor, *, simplified: bool
) -> dict[str, Any]:
    """Return the mask and the bias. A fill that stands for minus infinity is read as hiding."""
    if mask is not None and mask.is_floating_point():
        shown = mask > torch.finfo(mask.dtype).min / 2
        if (rest := mask.where(shown, 0)).any():
            bias = rest if bias is None else bias + rest
        mask = shown
    if mask is not None and simplified:  # so that kernels without masks can take the saved call
        causal = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        if bool(mask.all()):
            return {"bias": bias}
        if bool((mask == causal).all()):
            return {"bias": bias, "causal": True}
    return {"mask": mask, "bias": bias}


@functools.cache
def _entry_point(implementation: str, is_theirs: bool) -> EntryPoint:
    if any(each in implementation for each in _REARRANGING):
        return unread(implementation, "it calls no kernel that is known", defers=True)
    read = functools.partial(_read, implementation, is_theirs)
    return EntryPoint(implementation, read, is_users=not is_theirs)


def _watching(get_interface: Callable[..., Any], wrap: Wrap) -> Callable[..., Any]:
    @functools.wraps(get_interface)
    def watching(self: Any, attn_implementation: str | None, default: Any) -> Any:
        function = get_interface(self, attn_implementation, default)
        if torch.compiler.is_compiling():
            return wrap(function, _TRACED)
        is_theirs = str(getattr(function, "__module__", "")).startswith("transformers.")
        return wrap(function, _entry_point(attn_implementation or "eager", is_theirs))

    return watching


_TRACED = unread("transformers", "it was traced")
ENTRY_POINTS: EntryPoints = {
    "transformers.modeling_utils:AttentionInterface.get_interface": _watching
}
