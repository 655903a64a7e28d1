"""Reading a program's calls to vLLM's unified attention, FlashAttention and FlashMLA."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from attncheck.kernels.adapters import served
from attncheck.kernels.adapters.entry_point import Call, EntryPoint, EntryPoints, Reading, unread
from attncheck.kernels.adapters.flash_attention import calls as flash
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unsupported

_UNIFIED = Arithmetic(matmul="tf32", normalised_weights=False)
_UNIFIED_FP8 = Arithmetic(dequantised=True, fp8_weight_scale=256, normalised_weights=False)
_UNIFIED_FNUZ = dataclasses.replace(_UNIFIED_FP8, fp8_weight_scale=128)
_MLA_FP8 = Arithmetic(fp8_weight_scale=1, normalised_weights=False)
_FLASH = {2: flash.ARITHMETIC, 3: flash.HOPPER_ARITHMETIC, 4: flash.ARITHMETIC}
_ONE_SCALE = 1  # KVQuantMode.FP8_PER_TENSOR. Each later mode has scales by token or by block


def _read_unified(call: Call) -> Reading:
    given = call.given
    given.ignore("seq_threshold_3D", "num_par_softmax_segments", "window_aware_segments", "use_td")
    given.ignore("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum")
    given.ignore(
        "mm_prefix_clamp_sliding_window"
    )  # it acts on `mm_prefix_range`, which is not read
    mode = given.get("kv_quant_mode", default=_ONE_SCALE)
    if mode > _ONE_SCALE:
        raise Unsupported(served.TOKEN_SCALES)
    operands, tensors, settings = served.unified(given)
    scales = {name: given.get(f"{name}_descale") for name in "qkv"}
    if mode == _ONE_SCALE:
        tensors |= served.descales(operands, are_always_applied=False, **scales)
    backend, arithmetic, k = "vllm-unified", _UNIFIED, operands["k"].source
    if served.is_8_bit(k):
        backend = "vllm-unified-fp8"
        arithmetic = _UNIFIED_FNUZ if k.dtype == torch.float8_e4m3fnuz else _UNIFIED_FP8
    return Reading(
        backend=backend,
        arithmetic=arithmetic,
        operands=operands,
        tensors=tensors,
        settings=settings,
        defines_empty_rows=False,
    )


def _read_flash(call: Call) -> Reading:
    given = call.given
    if (version := given.get("fa_version", default=2)) not in _FLASH:
        raise Unsupported(f"the arithmetic of FlashAttention {version} is not known")
    if given.get("cp_world_size", default=1) != 1:
        raise Unsupported("its keys are dealt out to several ranks")
    given.ignore("cp_rank", "cp_tot_seqused_k")
    reading = flash.read(f"vllm-fa{version}", _FLASH[version], call)
    if (q_v := given.get("q_v")) is None:
        return reading
    q, k, v, out = (reading.operands[name].source.detach() for name in ("q", "k", "v", "out"))
    served.unknown_in_fp8(q)
    scale = given.get("softmax_scale")
    return dataclasses.replace(
        reading,
        operands=served.operands(torch.cat([q_v.detach(), q], -1), _rejoined(v, k), v, out),
        settings={**reading.settings, "scale": q.shape[-1] ** -0.5 if scale is None else scale},
    )


def _rejoined(latent: Tensor, positional: Tensor) -> Tensor:
    """Return the MLA cache of which these are the two parts. A copy would double a whole pool."""
    end = latent.data_ptr() + latent.shape[-1] * latent.element_size()
    if positional.data_ptr() != end or positional.stride() != latent.stride():
        raise Unsupported("it has q_v, and its v and k are not two parts of one cache")
    width = latent.shape[-1] + positional.shape[-1]
    return latent.as_strided((*latent.shape[:-1], width), latent.stride())


def _read_mla(backend: str, arithmetic: Arithmetic, call: Call) -> Reading:
    given = call.given
    given.ignore("tile_scheduler_metadata", "num_splits", "out", "enable_batch_invariant")
    if given.get("indices") is not None:
        raise Unsupported(served.TOP_K)
    cache, descale = given.get("k_cache"), given.get("descale_k")
    v = cache[..., : given.get("head_dim_v")]
    operands = served.operands(given.get("q"), cache, v, call.out)
    scales = {"q": given.get("descale_q"), "k": descale, "v": descale}
    pages = {"block_table": given.get("block_table"), "seqlens_k": given.get("cache_seqlens")}
    settings = {"scale": given.get("softmax_scale"), "causal": bool(given.get("causal"))}
    return Reading(
        backend=backend,
        arithmetic=arithmetic,
        operands=operands,
        tensors=pages | served.descales(operands, are_always_applied=False, **scales),
        settings=settings | {"layout": "bshd"},
    )


def _mla(name: str, arithmetic: Arithmetic) -> EntryPoint:
    return EntryPoint(name, partial(_read_mla, name, arithmetic))


_OPS, _FLASH_MLA = "vllm.v1.attention.ops", "vllm.third_party.flashmla.flash_mla_interface"
ENTRY_POINTS: EntryPoints = {
    f"{_OPS}.triton_unified_attention:unified_attention": EntryPoint("vllm-unified", _read_unified),
    "vllm.vllm_flash_attn.flash_attn_interface:flash_attn_varlen_func": EntryPoint(
        "vllm-flash-attn", _read_flash
    ),
    f"{_FLASH_MLA}:flash_mla_with_kvcache": _mla("vllm-flashmla", flash.ARITHMETIC),
    f"{_OPS}.flashmla:flash_mla_with_kvcache_fp8": _mla("vllm-flashmla-fp8", _MLA_FP8),
    f"{_FLASH_MLA}:flash_mla_sparse_fwd": unread("vllm-flashmla-sparse-prefill", served.TOP_K),
}
