"""SGLang's KV cache, which is addressed by token, and what its kernels declare alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncheck.kernels.adapters.checkout import INTERPRETED, TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.sglang.source import amd_architecture

# The library sets no limit. These are the dims from Triton's least to those of its largest models.
VALUE_DIMS = [*range(16, 257), 512]
SHARED: dict[str, Any] = {
    "dtypes": TRITON_DTYPES,
    "head_dims": [*VALUE_DIMS, 288, 576],
    "value_dims": VALUE_DIMS,
    "layout": "bshd",
    "gradients": [],
    "deterministic": True,
    "devices": TRITON_DEVICES,
    "cases_per_configuration": 60,
}
# The docstring of `extend_attention_fwd` asks for contiguous tensors. The server's outputs always
# are, and its queries may be views of a fused projection.
WHOLE_ROWS = ["contiguous", "offset", "fused"]
COMPILED_IN = ["dtype", "head_dim", "value_dim", "shared_kv", "softcap", "sink_logits", "page_size"]
COMPILED_IN += ["fp8", "fp8_operands"]


def fp8_cache(*operands: str) -> dict[str, Any]:
    """Return the fields of an optional FP8 cache with one scale for each tensor."""
    if INTERPRETED:
        return {"fp8": "none", "fp8_operands": "kv"}
    formats = ["e4m3fnuz"] if "gfx94" in amd_architecture() else ["e4m3fn", "e5m2"]
    return {"fp8": ["none", *formats], "fp8_operands": operands, "fp8_scale": "tensor"}


def fits_the_tiles(case: Any) -> bool:
    """Tiles are sized by the head dim alone, and Triton's FP8 products need 32 channels in one."""
    return bool(case.value_dim <= case.head_dim and (case.fp8 == "none" or case.head_dim > 16))


class Cache(NamedTuple):
    k: Tensor  # (slots, heads, dim)
    v: Tensor
    slots: Tensor  # of each position in each sequence, also past its end
    page_size: int

    def between(self, starts: Tensor, ends: Tensor) -> Tensor:
        """Return the slots of those positions of each sequence, end to end."""
        positions = torch.arange(self.slots.shape[1], device=self.slots.device)
        return self.slots[(starts[:, None] <= positions) & (positions < ends[:, None])]

    def first(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return `kv_indptr` and `kv_indices`, in the dtypes that the server has."""
        return running_total(lengths).int(), self.between(torch.zeros_like(lengths), lengths)


def by_token(k: Tensor, v: Tensor, block_table: Tensor) -> Cache:
    """A pool is copied if its pages are not evenly spaced runs of tokens, as the library's are."""
    size = k.shape[1]
    slots = block_table.long()[..., None] * size + torch.arange(size, device=k.device)
    return Cache(k.flatten(0, 1), v.flatten(0, 1), slots.flatten(1), size)


def running_total(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def factor(descale: Tensor | None) -> float:
    return 1.0 if descale is None else float(descale[0, 0])


def widened(q: Tensor, q_descale: Tensor | None) -> Tensor:
    """Return an FP8 Q in bfloat16, so that the kernel's own cast to the cache's format is exact.

    That cast has no scale, and so no declaration describes what it loses of another Q.
    """
    return q if q_descale is None else q.bfloat16()
