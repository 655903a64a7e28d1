"""What the adapters of vLLM's build of FlashMLA share."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import attncheck
from attncheck.kernels.adapters.vllm.package import vllm_module, vllm_versions

_INTERFACE = "third_party.flashmla.flash_mla_interface"
flash_mla = vllm_module(_INTERFACE)

FLASH_MLA: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": ["bf16"],
    "head_dims": [512, 576],
    "value_dims": [512],
    "gradients": [],
    "empty_lse": math.inf,
    "arithmetic": attncheck.Arithmetic(normalised_weights=False),
    "deterministic": True,
    "cuda_graphs": True,
    "devices": "cuda",
    "versions": vllm_versions(_INTERFACE, "_flashmla_C"),
}
# The library's checks of strides. Any other error is a failure.
_REFUSALS = (
    "Stride exceeds int32 limit",
    "The whole block must be contiguous",
    "out must be contiguous",
)


@contextlib.contextmanager
def declining_strides() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for refusal in (each for each in _REFUSALS if each in str(error)):
            raise attncheck.Unsupported(refusal) from None
        raise
