"""Sums in one fixed order, whose bits depend on their own terms alone."""

from torch import Tensor
from torch.nn.functional import pad


def total(terms: Tensor) -> Tensor:
    """Add neighbours along the last axis until one is left. Zeros at its end change nothing."""
    while terms.shape[-1] > 1:
        terms = pad(terms, (0, terms.shape[-1] % 2))
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms


def product(rowed: Tensor, keyed: Tensor) -> Tensor:
    """Return `rowed @ keyed`, pairing each query head with its KV head."""
    columns = keyed.mT.repeat_interleave(rowed.shape[1] // keyed.shape[1], 1)
    return total(rowed[:, :, :, None] * columns[:, :, None])[..., 0]
