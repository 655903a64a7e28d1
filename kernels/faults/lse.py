"""Faults in the gradient that flows back through LSE."""

from torch import Tensor

from attncheck.kernels.faults import dense
from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.faults.dense import Results

CLASS = "gradient of lse"


@planted(CLASS)
def lse_gradient_has_wrong_sign(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Results:
    """LSE's gradient is added to delta, where it should be taken from it."""
    out, lse = dense.attend_tiled(q, k, v, scale=scale)
    return out, 2 * lse.detach() - lse


@planted(CLASS)
def lse_gradient_misses_dk(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Results:
    """Only the pass for dQ takes LSE's gradient."""
    out = dense.attend_tiled(q, k, v, scale=scale)[0]
    return out, dense.attend_tiled(q, k.detach(), v, scale=scale)[1]


@planted(CLASS)
def lse_gradient_ignored_if_causal(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """The causal variant of the backward pass has no input for LSE's gradient."""
    out, lse = dense.attend_tiled(q, k, v, scale=scale, causal=causal)
    return out, lse.detach() + 0 * lse.nan_to_num(neginf=0) if causal else lse
