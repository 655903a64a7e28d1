"""The tensors of a call that ran elsewhere, as a problem and results in the reference's form."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.captured import values
from attncheck.properties.captured.nans import without_nans
from attncheck.properties.captured.storage import Tokens, locate
from attncheck.properties.captured.values import dtype_error, require_shape, shape_error
from attncheck.properties.expectations import memory
from attncheck.reference.case import Case
from attncheck.reference.errors import InputError, about, brief
from attncheck.reference.fields import choice
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import SPECS, Problem
from attncheck.reference.tensors import GRADIENTS, RESULTS
from attncheck.reference.wording import count

REQUIRED = ("q", "k", "v", "out")
TENSOR_NAMES = (
    *("q", "k", "v", "dout", "bias", "mask", "keep", "sink_logits", "alibi_slopes"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "block_table"),
    *("q_descale", "k_descale", "v_descale"),
    *("out", "lse", *GRADIENTS),
)
SETTINGS: dict[str, Any] = {
    "scale": None,
    "causal": False,
    "window": (None, None),
    "align": "bottom_right",
    "sink_tokens": 0,
    "softcap": None,
    "dropout_p": 0.0,
    "layout": "bhsd",
    "lse_base": "e",
}


@dataclass(frozen=True)
class Capture:
    problem: Problem
    got: dict[str, Tensor]
    notes: list[str]  # what a reader should know about how the tensors were taken
    #: The inputs with NaN or infinity where the masks hide it. The problem has zeros there.
    hidden_nans: list[str]


def read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of `SETTINGS`. Those that are fields of a case are left for the case to read."""
    settings = SETTINGS | {name: _plain(each) for name, each in given.items()}
    with about("layout"):
        settings["layout"] = choice("bhsd", "bshd")(settings["layout"])
    with about("lse_base"):
        settings["lse_base"] = choice("e", "2")(str(settings["lse_base"]).removesuffix(".0"))
    window = SETTINGS["window"] if settings["window"] is None else settings["window"]
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InputError(f"window: expected a left and a right bound, got {brief(window)}")
    # FlashAttention's ways to say "off", which are also the only ones that a number has.
    settings["window"] = tuple(None if _is(each, -1) else _plain(each) for each in window)
    if _is(settings["softcap"], 0):
        settings["softcap"] = None
    return settings


def capture(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], device: torch.device
) -> Capture:
    """Read the tensors. Raise `InputError` unless they make one problem that fits in memory."""
    _require_partners(tensors)
    queries, keys = (locate(side, tensors, settings["layout"]) for side in "qk")
    require_shapes(tensors, queries, keys)
    case, pairwise = _case(tensors, settings, queries, keys)
    if shortage := memory.shortage(case, device):
        sizes = f"q is {tuple(tensors['q'].shape)} and k is {tuple(tensors['k'].shape)}"
        raise InputError(f"{sizes}: {shortage}; give fewer sequences or heads at a time")

    sides = {name: SPECS[name].side for name in tensors if name in SPECS and name != "lse"}
    by_side = {"q": queries, "k": keys}
    taken = {name: by_side[side].take(tensors[name]) for name, side in sides.items() if side}
    if "lse" in tensors:
        taken["lse"] = _lse(tensors, queries, case, settings["lse_base"])
    for name in ("sink_logits", "alibi_slopes", "dsink"):
        if name in tensors:
            require_shape(name, tensors[name], [case.heads_q], "one for each query head")
            taken[name] = tensors[name] if name == "dsink" else _finite(name, tensors[name])
    if "keep" in pairwise:
        pairwise["keep"] = pairwise["keep"].expand(case.shape_of("bhqk"))
    taken = {name: each.to(device) for name, each in (taken | pairwise).items()}

    got = {name: taken.pop(name) for name in RESULTS if name in taken}
    for name in got:
        values.require_result(name, tensors[name], _result_format(name, case))
    fp8 = [name for name in "qkv" if case.format_of(name) != case.dtype]
    descales = {name: _descale(name, tensors, case).to(device) for name in fp8}
    given: dict[str, Any] = taken
    problem, hidden_nans = without_nans(Problem(case=case, descales=descales, **given))
    if problem.dout is not None:
        problem = dataclasses.replace(problem, dout=_as_read(problem.dout, case))
    return Capture(problem, got, _notes(tensors, case, queries), hidden_nans)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is(value: Any, number: int) -> bool:
    try:
        return float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False


def _require_partners(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.numel():
            raise shape_error(name, tensor, "which holds nothing")
    gradients = [name for name in GRADIENTS if name in tensors]
    if gradients and "dout" not in tensors:
        raise InputError(f"{gradients[0]} cannot be checked without dout, the gradient of out")
    if "dout" in tensors and not gradients:
        remedy = f"give any of {', '.join(GRADIENTS)}, or leave dout out"
        raise InputError(f"there is dout but no gradient to check; {remedy}")
    for name in gradients:
        if GRADIENTS[name] not in tensors:
            raise InputError(f"{name} cannot be checked without {GRADIENTS[name]}")


def require_shapes(tensors: Mapping[str, Tensor], queries: Tokens, keys: Tokens) -> None:
    q, k, v = (tensors[name] for name in "qkv")
    both = f"q is {tuple(q.shape)} as {queries.axes} and k is {tuple(k.shape)} as {keys.axes}"
    if len(queries.lengths) != len(keys.lengths):
        raise InputError(f"{both}: {len(queries.lengths)} sequences against {len(keys.lengths)}")
    if queries.heads(q) % keys.heads(k):
        raise InputError(f"{both}: {queries.heads(q)} heads is not a multiple of {keys.heads(k)}")
    if q.shape[-1] != k.shape[-1]:
        raise InputError(f"{both}: their head dims differ")
    value_dim = v.shape[-1:]
    require_shape("v", v, k.shape[:-1] + value_dim, "like k, but for the last axis")
    require_shape("out", tensors["out"], q.shape[:-1] + value_dim, "like q, with v's last axis")
    for name, like in (GRADIENTS | {"dout": "out"}).items():
        if name in tensors:
            require_shape(name, tensors[name], tensors[like].shape, f"like {like}")
    if ("dk" in tensors or "dv" in tensors) and keys.shares_tokens():
        raise InputError("block_table uses a page twice, so dk and dv are sums; leave them out")


def _case(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], queries: Tokens, keys: Tokens
) -> tuple[Case, dict[str, Tensor]]:
    """Return a case that describes the tensors, and those of them that have a score's axes."""
    ragged = len(set(queries.lengths)) > 1 or len(set(keys.lengths)) > 1
    with about(f"q is {tuple(tensors['q'].shape)} and k is {tuple(tensors['k'].shape)}"):
        sizes = Case(
            heads_q=queries.heads(tensors["q"]),
            heads_kv=keys.heads(tensors["k"]),
            seq_q=queries.lengths,
            seq_k=keys.lengths,
            head_dim=tensors["q"].shape[-1],
            value_dim=tensors["v"].shape[-1],
            varlen="packed" if queries.axes == "thd" else "padded" if ragged else "none",
        )
    fields = values.operand_formats(tensors)
    fields |= {x: settings[x] for x in SETTINGS if x not in ("window", "layout", "lse_base")}
    fields["window_left"], fields["window_right"] = settings["window"]
    fields |= {"sink_logits": "sink_logits" in tensors, "alibi": "alibi_slopes" in tensors}
    if keys.block_table is not None:
        fields |= {"paging": "block_table", "page_size": keys.page_size}

    given = (name for name in ("mask", "keep", "bias", "dbias") if name in tensors)
    pairwise = {name: _pairwise(name, tensors[name], sizes, queries, keys) for name in given}
    for name, recipe in (("mask", "random"), ("bias", "normal")):
        if name in pairwise:
            varying = (x for x, size in zip("bhqk", pairwise[name].shape, strict=True) if size > 1)
            fields |= {name: recipe, f"{name}_dims": "".join(varying) or "b"}
    if "bias" in pairwise:
        fields["bias_dtype"] = values.FORMAT_OF[pairwise["bias"].dtype]
    case = sizes.replace(**fields, grad="dout" in tensors)

    if case.grad and not case.has_gradients:
        raise InputError("FP8 inputs are checked forward only; leave out dout and the gradients")
    if case.dropout_p and "keep" not in tensors:
        raise InputError(f"dropout_p={case.dropout_p} needs keep, True for the weights it kept")
    if "keep" in tensors and not case.dropout_p:
        raise InputError("keep is dropout's mask, so it needs dropout_p")
    return case, pairwise


def _pairwise(name: str, given: Tensor, sizes: Case, queries: Tokens, keys: Tokens) -> Tensor:
    """Return a tensor of scores with 4 axes, cut to the longest lengths."""
    shape = (1,) * (4 - given.ndim) + tuple(given.shape)
    longest, full = sizes.shape_of("bhqk"), (sizes.batch, sizes.heads_q, queries.room, keys.room)
    fits = (x in (1, *ok) for x, *ok in zip(shape, longest, full, strict=True))
    if given.ndim > 4 or not all(fits):
        axes = f"{full}: (batch, heads, queries, keys)"
        rule = "Axes that are left out are taken to be the first ones"
        raise shape_error(name, given, f"which does not broadcast to {axes}. {rule}")
    cut = given.reshape(shape)[:, :, : sizes.max_q, : sizes.max_k]
    if name == "dbias":
        return cut
    return values.numbers(name, cut) if name == "bias" else values.truths(name, cut)


def _lse(tensors: Mapping[str, Tensor], queries: Tokens, case: Case, base: str) -> Tensor:
    lse, packed = tensors["lse"], queries.axes == "thd"
    dense = (case.batch, case.heads_q, queries.room)
    shape = (case.heads_q, len(tensors["q"])) if packed else dense
    if lse.shape == (*shape, 1):
        lse = lse[..., 0]
    require_shape("lse", lse, shape, "(heads, tokens)" if packed else "(batch, heads, queries)")
    values.require_result("lse", lse, "fp32")
    like_q = lse if queries.axes == "bhsd" else lse.mT
    return queries.take(like_q[..., None]).cpu().double() * (math.log(2) if base == "2" else 1)


def _result_format(name: str, case: Case) -> str:
    if name in ("lse", "dsink"):
        return "fp32"
    return case.format_of("bias") if name == "dbias" else case.dtype


def _finite(name: str, given: Tensor) -> Tensor:
    tensor = values.numbers(name, given).float()
    bad = ~tensor.isfinite() & ~(tensor.isneginf() & (name == "sink_logits"))
    if bad.any():
        raise InputError(f"{name} holds {float(tensor[bad][0])}, expected finite numbers")
    return tensor


def _descale(operand: str, tensors: Mapping[str, Tensor], case: Case) -> Tensor:
    name, shape = f"{operand}_descale", (case.batch, case.heads_kv)
    descale = _finite(name, tensors.get(name, torch.ones(())))
    try:
        return descale.expand(shape)[..., None]
    except RuntimeError:
        objection = f"which does not broadcast to {shape}: (batch, KV heads)"
        raise shape_error(name, descale, objection) from None


def _as_read(dout: Tensor, case: Case) -> Tensor:
    """Return dout in the input dtype. Refuse a wider one, whose rounding the budget lacks."""
    dtype = FORMATS[case.dtype].dtype
    if not dout.is_floating_point() or (exact := values.exactly(dout, dtype)) is None:
        remedy = "give them all in the dtype that the kernel computed in"
        raise dtype_error("dout", dout, f"and the inputs are {case.dtype}; {remedy}")
    return exact


def _notes(tensors: Mapping[str, Tensor], case: Case, queries: Tokens) -> list[str]:
    notes = []
    if case.dtype != "fp32" and tensors["out"].element_size() > 2:
        notes.append(
            f"out is {values.dtype_name(tensors['out'])}, and is held to the budget of "
            f"{case.dtype}. For that of fp32, give the inputs in fp32."
        )
    descales = (f"{name}_descale" for name in "qkv" if case.format_of(name) != case.dtype)
    notes += [f"There is no {x}, so it is taken to be 1." for x in descales if x not in tensors]
    if queries.axes == "thd" and (spare := len(tensors["q"]) - sum(queries.lengths)):
        notes.append(f"Not checked: {count(spare, 'token')} past the end of cu_seqlens_q.")
    missing = [x for x, source in GRADIENTS.items() if source in tensors and x not in tensors]
    if case.grad and missing:
        notes.append(f"Not given, so not checked: {', '.join(missing)}.")
    return notes
