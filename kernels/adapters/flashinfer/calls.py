"""Reading a program's calls to FlashInfer: for one request, and to its batch wrappers.

Where the tokens lie is remembered from the arguments of `plan`. The scale and the masks are asked
of the wrapper, since its `forward` replaces those that were planned.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import (
    Arguments,
    Call,
    EntryPoint,
    EntryPoints,
    Operand,
    Reading,
    Wrap,
    unread,
)
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

_CUDA_CORES = Arithmetic(weights="fp32", partials="input")
_FA2 = Arithmetic(rounded_sum=True, partials="input", normalised_weights=False)
_FA3 = Arithmetic(normalised_weights=False, merged_splits=False, fp8_weight_scale=448)
_SETTINGS = ("pos_encoding_mode", "sm_scale", "window_left", "logits_soft_cap")
# These act only on RoPE, on the results beside out, or on how the work is laid out.
_HARMLESS = (
    *("self", "rope_scale", "rope_theta", "o_dtype", "out", "enable_pdl", "q_len_per_req"),
    *("return_lse", "lse", "lse_base", "lse_layout"),
)
# These repeat what the tensors show, or serve only backends that are not judged.
_HARMLESS_IN_A_PLAN = (
    *("num_qo_heads", "num_kv_heads", "head_dim", "head_dim_qk", "head_dim_vo", "is_causal"),
    *("q_data_type", "kv_data_type", "o_data_type", "data_type", "non_blocking", "uniform_q_len"),
    *("fixed_split_size", "disable_split_kv", "block_tables", "qo_indptr_cpu", "kv_indptr_cpu"),
    *("max_token_per_sequence", "max_sequence_kv", "causal", "use_fp16_qk_reduction", *_SETTINGS),
)
_PAGE_LISTS = ("indptr", "indices", "last_page_len")


class _Plan:
    """The arguments of one call to `plan`, with copies of its tensors."""

    def __init__(self, given: Arguments, wrapper: Any) -> None:
        del given.values["self"]  # the wrapper is a weak key
        given.values |= {x: y.clone() for x, y in given.values.items() if isinstance(y, Tensor)}
        self._given = given
        self._schedule = getattr(wrapper, "_plan_info", None)  # any way to plan makes a new one
        self.mask: Tensor | None = given.get("custom_mask")
        self._pages = {name: given.get(f"paged_kv_{name}", name) for name in _PAGE_LISTS}

    def holds_for(self, wrapper: Any) -> bool:
        """Return whether it was not planned again, nor its lists of pages changed in place."""
        if self._schedule is None or self._schedule is not wrapper._plan_info:
            return False
        pairs = ((y, getattr(wrapper, f"_paged_kv_{x}_buf", None)) for x, y in self._pages.items())
        return all(
            torch.equal(theirs[: len(ours)], ours.to(theirs)[: len(theirs)])
            for ours, theirs in pairs
            if ours is not None and theirs is not None
        )

    @functools.cached_property
    def storage(self) -> dict[str, Tensor]:
        given = self._given
        given.ignore(*_HARMLESS, *_HARMLESS_IN_A_PLAN)
        if self._pages["indptr"] is None:
            found = {"cu_seqlens_k": given.get("kv_indptr").cpu()}
        else:
            ends, pages, last = (self._pages[name].cpu().long() for name in _PAGE_LISTS)
            counts = ends.diff()
            lengths = ((counts - 1) * given.get("page_size") + last) * (counts > 0)
            found = {"block_table": served.table_of(ends[:-1], counts, pages), "seqlens_k": lengths}
        if (ends_q := given.get("qo_indptr")) is not None:
            found["cu_seqlens_q"] = ends_q.cpu()
        said = given.get("seq_lens")
        if said is not None and said.flatten().tolist() != _lengths_k(found).tolist():
            raise Unsupported("the seq_lens of its plan differ from the lengths of its keys")
        given.require_all_read()
        return found


_PLANS: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()


def _remembering(plan: Callable[..., Any], _: Wrap) -> Callable[..., Any]:
    _PLANS.clear()  # of an earlier watch

    @functools.wraps(plan)
    def planning(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = plan(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            with suppress(Exception):  # an older plan no longer holds, so runs are only counted
                _PLANS[self] = _Plan(Arguments(plan, (self, *args), kwargs), self)
        return result

    return planning


def _lengths_k(storage: dict[str, Tensor]) -> Tensor:
    return storage["seqlens_k"] if "seqlens_k" in storage else storage["cu_seqlens_k"].diff()


def _held(wrapper: Any, name: str) -> Any:
    if not hasattr(wrapper, f"_{name}"):
        raise Unsupported(f"its {name} cannot be read in this release")
    return getattr(wrapper, f"_{name}")


def _backend_of(wrapper: Any) -> str:
    if _held(wrapper, "jit_module") is not None:
        raise Unsupported("it runs a custom variant of attention")
    others = ("_batch_invariant", "_eagle_verify_fp8kv_sm90_state", "_sinks")
    if any(getattr(wrapper, name, None) is not None for name in others):
        raise Unsupported("it is set up for a special kernel, whose arithmetic is not known")
    backend = getattr(wrapper, "resolved_backend", None) or _held(wrapper, "backend")
    is_on_cuda_cores = not getattr(wrapper, "use_tensor_cores", True)
    return "cuda-cores" if is_on_cuda_cores and backend in ("auto", "fa2", "fa3") else str(backend)


def _arithmetic_of(backend: str) -> Arithmetic:
    known = {"cuda-cores": _CUDA_CORES, "fa2": _FA2, "fa3": _FA3}
    if backend not in known:
        raise Unsupported(f"the arithmetic of its backend, {backend}, is not known")
    return known[backend]


def _settings(setting: Callable[[str], Any], *, causal: bool) -> dict[str, Any]:
    encoding, scale, left, softcap = map(setting, _SETTINGS)
    if encoding not in (None, "NONE"):
        raise Unsupported(f"it encodes positions itself, by {encoding}")
    return {
        "scale": scale,
        "softcap": softcap,
        "causal": causal,
        "window": (served.bound(left), None),
    }


def _descales(given: Arguments, operands: dict[str, Operand], backend: str) -> dict[str, Any]:
    q, k = operands["q"].source, operands["k"].source
    scales = {name: given.get(f"{name}_scale") for name in "qkv"}
    if backend != "fa3":
        served.unknown_in_fp8(q)
    elif served.is_8_bit(q) != served.is_8_bit(k) or scales["v"] not in (None, 1):
        raise Unsupported("the arithmetic of fa3 with v_scale, or with only K in FP8, is not known")
    found: dict[str, Any] = served.descales(operands, are_always_applied=True, **scales)
    if served.is_8_bit(q) and (by_head := given.get("args")):
        for_queries = by_head[0].view(k.shape[-2], -1)
        if not bool((for_queries == for_queries[:, :1]).all()):
            raise Unsupported("the query heads of a group have different descales")
        for name, each in zip("qkv", (for_queries[:, 0], *by_head[1:]), strict=True):
            found[f"{name}_descale"] = each * found.get(f"{name}_descale", 1)
    return found


def _read_single(is_decode: bool, call: Call) -> Reading:
    given = call.given
    given.ignore(*_HARMLESS)
    q, k, v, out = *map(given.get, "qkv"), call.out
    if given.get("kv_layout") == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    if is_decode:
        q, out, backend = (
            q[None],
            out[None],
            "fa2" if given.get("use_tensor_cores") else "cuda-cores",
        )
    elif (backend := given.get("backend", default="auto")) == "auto":
        backend = "fa2"  # it may have chosen fa3, which makes only some of the same roundings
    operands, mask = served.operands(q[None], k[None], v[None], out[None]), given.get("custom_mask")
    settings = _settings(given.get, causal=bool(given.get("causal")) and mask is None)
    return Reading(
        backend="flashinfer-decode" if is_decode else "flashinfer-prefill",
        arithmetic=_arithmetic_of(backend),
        operands=operands,
        tensors=_descales(given, operands, backend)
        | {"mask": None if mask is None else mask.reshape(len(q), len(k))},
        settings=settings | {"layout": "bshd"},
    )


def _keys_and_values(given: Arguments, layout: str) -> tuple[Tensor, Tensor]:
    """Return them with tokens before heads. Pages of one token may lack that axis."""
    if (cache := given.get("paged_kv_cache")) is None:
        k, v = given.get("k"), given.get("v")
    else:
        k, v = cache.unbind(1) if isinstance(cache, Tensor) else cache
        if k.ndim == 3:
            return k[:, None], v[:, None]
    return (k.transpose(-3, -2), v.transpose(-3, -2)) if layout == "HND" else (k, v)


def _read_run(kind: str, call: Call) -> Reading:
    given, is_decode = call.given, kind == "batch-decode"
    wrapper, q = given.get("self"), given.get("q")
    given.ignore(*_HARMLESS, *_SETTINGS, "causal", "use_fp16_qk_reduction")  # the wrapper has them
    arithmetic = _arithmetic_of(backend := _backend_of(wrapper))
    if (plan := _PLANS.get(wrapper)) is None:
        raise Unsupported("it was planned before the watch began, or not by its plan method")
    if not plan.holds_for(wrapper):
        raise Unsupported("its plan was changed, and not by its plan method")
    if getattr(wrapper, "_use_fp16_qk_reduction", False):
        raise Unsupported("it adds up its scores in fp16")
    storage, flat = plan.storage, plan.mask
    if is_decode:
        batch = len(storage["seqlens_k"])
        storage = storage | {"cu_seqlens_q": torch.arange(batch + 1) * (len(q) // batch)}
    operands = served.operands(q, *_keys_and_values(given, _held(wrapper, "kv_layout")), call.out)
    descales = _descales(given, operands, backend)
    if (
        kind == "ragged"
        and backend == "fa3"
        and any(given.get(f"{x}_scale") not in (None, 1) for x in "qk")
    ):
        raise Unsupported("it was given q_scale or k_scale, which this backend does not apply")
    causal = is_decode or (bool(_held(wrapper, "causal")) and flat is None)

    def details() -> dict[str, Any]:
        lengths = storage["cu_seqlens_q"].diff(), _lengths_k(storage)
        return {} if flat is None else {"mask": served.unflattened(flat, *lengths)}

    on_tensor_cores = "-tc" if is_decode and backend == "fa2" else ""
    return Reading(
        backend=f"flashinfer-{'fa3-' if backend == 'fa3' else ''}{kind}{on_tensor_cores}",
        arithmetic=arithmetic,
        operands=operands,
        tensors=storage | descales,
        settings=_settings(functools.partial(_held, wrapper), causal=causal),
        details=details,
    )


def _wrapper(place: str, kind: str) -> EntryPoints:
    """`begin_forward` is a second name of `plan`, and `forward_return_lse` goes around `run`."""
    run = EntryPoint(f"flashinfer-{kind}", functools.partial(_read_run, kind))
    methods: EntryPoints = {"plan": _remembering, "begin_forward": _remembering}
    methods |= {"run": run, "run_return_lse": run, "forward_return_lse": run}
    return {f"flashinfer.{place}.{name}": each for name, each in methods.items()}


_PREFILL = EntryPoint("flashinfer-prefill", functools.partial(_read_single, False))
_DECODE = EntryPoint("flashinfer-decode", functools.partial(_read_single, True))
_SPARSE = unread("flashinfer-sparse", "its lists of blocks are not read")
_TRTLLM = unread("flashinfer-trtllm", "the arithmetic of TensorRT-LLM's kernels is not known")
ENTRY_POINTS: EntryPoints = {
    "flashinfer.prefill:single_prefill_with_kv_cache": _PREFILL,
    "flashinfer.prefill:single_prefill_with_kv_cache_return_lse": _PREFILL,
    "flashinfer.decode:single_decode_with_kv_cache": _DECODE,
    **_wrapper("prefill:BatchPrefillWithRaggedKVCacheWrapper", "ragged"),
    **_wrapper("prefill:BatchPrefillWithPagedKVCacheWrapper", "paged"),
    **_wrapper("decode:BatchDecodeWithPagedKVCacheWrapper", "batch-decode"),
    "flashinfer.sparse:BlockSparseAttentionWrapper.run": _SPARSE,
    "flashinfer.sparse:VariableBlockSparseAttentionWrapper.run": _SPARSE,
    "flashinfer.prefill:trtllm_batch_context_with_kv_cache": _TRTLLM,
    "flashinfer.decode:trtllm_batch_decode_with_kv_cache": _TRTLLM,
}
