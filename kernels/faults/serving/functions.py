"""Faults in how a kernel applies a user's functions."""

from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.kernels.sound.serving import functions as twin

CLASS = "users' functions"


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scores: Tensor, causal: bool, shown: Tensor
) -> Results:
    return dense.attend(scores, shown & diagonals(q, k, causal, (None, None)), v, q.dtype)


@planted(CLASS, **twin.FUNCTIONS)
def score_mod_gets_the_kv_head(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """The score_mod gets the KV head in place of the query head."""
    b, h, i, j = twin.indices(q, k)
    scores = twin.leaning(dense.scores_of(q, k, scale), b, h // (q.shape[1] // k.shape[1]), i, j)
    return _attend(q, k, v, scores, causal, twin.dilated(b, h, i, j))


@planted(CLASS, **twin.FUNCTIONS)
def score_mod_precedes_the_cap(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, softcap: float | None
) -> Results:
    """The soft cap is applied after the score_mod."""
    scores = twin.capped(twin.leaning(dense.scores_of(q, k, scale), *twin.indices(q, k)), softcap)
    return _attend(q, k, v, scores, causal, twin.dilated(*twin.indices(q, k)))


@planted(CLASS, **twin.FUNCTIONS)
def score_mod_has_no_slope(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """With several sequences, backward takes the score_mod for a term that is added."""
    scores = dense.scores_of(q, k, scale)
    modified = twin.leaning(scores, *twin.indices(q, k))
    if len(q) > 1:
        modified = modified.detach() + (scores - scores.detach())
    return _attend(q, k, v, modified, causal, twin.dilated(*twin.indices(q, k)))


@planted(CLASS, mask_mod=twin.dilated)
def mask_mod_counts_within_a_tile(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> Results:
    """The mask_mod gets a key's number within its tile of 128."""
    b, h, i, j = twin.indices(q, k)
    return _attend(q, k, v, dense.scores_of(q, k, scale), causal, twin.dilated(b, h, i, j % 128))
