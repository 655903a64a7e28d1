"""FlashMLA's dense decode, as vLLM builds it, in 16 bits and in FP8."""

from typing import Any

from torch import Tensor

import attncheck
from attncheck.kernels.adapters.vllm.flashmla import FLASH_MLA, declining_strides, flash_mla
from attncheck.kernels.adapters.vllm.package import hopper_needs, vllm_module, vllm_versions

_FP8_FILES = "v1.attention.ops.flashmla", "_flashmla_extension_C"
_flash_mla_fp8 = vllm_module(_FP8_FILES[0])
NEEDS = hopper_needs("decode", "fp8")

_DENSE: dict[str, Any] = {"shared_kv": True, "page_size": 64}  # it checks the page size
_FP8_FIELDS: dict[str, Any] = {
    "fp8_scale": "tensor",
    "batch": range(1, 4096),  # as its scheduler asserts
    # For no keys, its source loads the page at entry -1 of the table, which can fault the GPU.
    "seq_k": range(1, 2**24 + 1),
}
_LEAST_MULTIPROCESSORS = 78  # of any Hopper GPU


def _can_fill_a_buffer(case: attncheck.Case) -> bool:
    return case.out_buffer == "none" or case.heads_kv == 1  # as its docstring says


@attncheck.kernel(
    **FLASH_MLA | {"dtypes": ["bf16", "fp16"]},
    accepts=[_DENSE | {"out_buffer": ["none", "contiguous", "offset"]}, _can_fill_a_buffer],
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor,
    seqlens_k: Tensor,
    scale: float,
    causal: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    schedule, _ = flash_mla.get_mla_metadata()
    options = {"softmax_scale": scale, "causal": causal, "out": out}
    with declining_strides():
        results: tuple[Tensor, Tensor] = flash_mla.flash_mla_with_kvcache(
            q, k, block_table, seqlens_k, v.shape[-1], schedule, **options
        )
    return results


def _has_a_schedule(case: attncheck.Case) -> bool:
    """With more tiles of 64 rows than multiprocessors, its scheduler's source traps on the GPU."""
    return case.heads_kv * -(-case.queries_per_kv_head // 64) <= _LEAST_MULTIPROCESSORS


@attncheck.kernel(
    **FLASH_MLA
    | {
        "head_dims": [576],
        "arithmetic": attncheck.Arithmetic(fp8_weight_scale=1, normalised_weights=False),
        "versions": vllm_versions(*_FP8_FILES),
    },
    accepts=[_DENSE | _FP8_FIELDS, _has_a_schedule],
)
def fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor,
    seqlens_k: Tensor,
    scale: float,
    causal: bool,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
) -> tuple[Tensor, Tensor]:
    rows = q.shape[1] * q.shape[2] // k.shape[2]
    schedule = _flash_mla_fp8.get_mla_metadata_dense_fp8(seqlens_k, rows, k.shape[2])
    descales = {"descale_q": q_descale[0, :1], "descale_k": k_descale[0, :1]}
    results: tuple[Tensor, Tensor] = _flash_mla_fp8.flash_mla_with_kvcache_fp8(
        q, k, block_table, seqlens_k, v.shape[-1], *schedule, scale, causal, **descales
    )
    return results
