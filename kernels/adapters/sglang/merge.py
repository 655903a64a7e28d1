"""SGLang's Triton kernel that merges two partial results by their LSE."""

from torch import Tensor

import attncheck
from attncheck.kernels.adapters.checkout import TRITON_DEVICES, TRITON_DTYPES
from attncheck.kernels.adapters.sglang.source import kernel_file, versions_of

merging = kernel_file("merge_state")


@attncheck.merge_kernel(
    parts=2,
    dtypes=[*TRITON_DTYPES, "fp32"],
    head_dims=range(1, 577),
    empty_rows=False,  # it takes one empty part, and promises nothing for two
    devices=TRITON_DEVICES,
    compiles_for=["dtype", "head_dim"],
    cases_per_configuration=30,
    versions=versions_of(merging),
)
def merge_state(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel takes no strides, so each part becomes contiguous (tokens, heads, ...)."""
    batch = outs.shape[1]
    outs, lses = (each.transpose(2, 3).flatten(1, 2).contiguous() for each in (outs, lses))
    merged = merging.merge_state_triton(outs[0], lses[0], outs[1], lses[1])
    out, lse = (each.unflatten(0, (batch, -1)).transpose(1, 2) for each in merged)
    return out, lse
