"""Kernels that are accurate, but whose bits depend on the rest of the call."""

from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.serving import dense
from attncheck.kernels.sound.serving import invariance as twin

CLASS = "batch invariance"


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, lengths: Tensor, *, reverses: bool
) -> Results:
    visible = dense.within(q, k.shape[2], lengths, causal)
    if reverses:
        k, v, visible = k.flip(2), v.flip(2), visible.flip(3)
    return twin.in_order(q, k, v, scale, visible)


@planted(CLASS, **twin.SMALL, batch_invariant=True)
def order_follows_the_batch(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """With too few heads in the batch to fill a GPU, it adds the keys in another order."""
    return _attend(q, k, v, scale, causal, seqlens_k, reverses=len(q) * q.shape[1] < 132)


@planted(CLASS, **twin.SMALL, batch_invariant=True)
def order_follows_the_longest_sequence(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """Its order of additions is chosen by the longest sequence of the batch."""
    return _attend(q, k, v, scale, causal, seqlens_k, reverses=k.shape[2] > 64)


@planted(CLASS, **twin.SMALL, batch_invariant="tokens")
def decode_has_its_own_order(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, seqlens_k: Tensor
) -> Results:
    """A lone query gets other bits than it has in a prefill."""
    return _attend(q, k, v, scale, causal, seqlens_k, reverses=q.shape[2] == 1)
