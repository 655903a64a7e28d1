"""What the adapters of FlashInfer's `fa3` backend share.

Each call has a wrapper of its own, so that a result depends on no earlier case.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flashinfer
import torch
from torch import Tensor

import attncheck

FA3: dict[str, Any] = {
    "head_dims": [64, 128, 256],
    "gradients": [],
    "lse_base": 2,
    # It never splits the keys, and raises FP8 weights to the top of their range.
    "arithmetic": attncheck.Arithmetic(
        normalised_weights=False, merged_splits=False, fp8_weight_scale=448
    ),
    "deterministic": "forward",
    "devices": "cuda",
    "compiles_for": ["dtype", "head_dim", "fp8"],
    "cases_per_configuration": 1200,
    "versions": {"flashinfer": flashinfer.__version__},
}
_FLOAT_WORKSPACE_BYTES = 128 * 2**20  # as the library recommends


def hopper_needs(*functions: str) -> dict[str, str]:
    """Return what those adapters lack here. The backend is built for sm90 alone."""
    majors = [torch.cuda.get_device_capability(x)[0] for x in range(torch.cuda.device_count())]
    return {} if 9 in majors else dict.fromkeys(functions, "a Hopper GPU")


@contextmanager
def fa3_workspace(q: Tensor) -> Iterator[Tensor]:
    """Give a wrapper its workspace, and wait for its work to end."""
    try:
        yield torch.empty(_FLOAT_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    except RuntimeError as error:
        if "in AlignedAllocator" in str(error):
            raise attncheck.Unsupported("the plan needs more than the usual workspace") from None
        raise
    finally:
        if q.is_cuda:  # the plan is copied from pinned memory, which goes with the wrapper
            torch.cuda.synchronize(q.device)
