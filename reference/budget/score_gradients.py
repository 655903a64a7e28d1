"""The budget's terms for dS, the gradient of the scores, in one block of rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.reference.attention.blocks import SMALLEST_TILE
from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.attention.values import RowGradients, Rows
from attncheck.reference.budget import products, totals
from attncheck.reference.budget.duplicates import group_copies
from attncheck.reference.budget.forward import RowErrors, weight_underflow
from attncheck.reference.budget.roundings import FP32, SCORE_REACH, TIE, Roundings, chain_error

# A recomputed weight is not bounded by 1. Past e^100 it is out of every format's range.
_LARGEST_LOG_WEIGHT = 100.0


class DsErrors:
    """`noise` is the variance of dS, and `drift` the part of its error that may point one way.

    Both leave out `from_delta`, the sigma that all of a row shares. `copies` counts equal keys.
    """

    def __init__(
        self,
        roundings: Roundings,
        block: Rows,
        exact: RowGradients,
        row: RowErrors,
        copies: Tensor,
        v_variance: Tensor | None = None,
    ) -> None:
        self._roundings, self._block, self._exact, self._row = roundings, block, exact, row
        p, dp = block.weights, exact.dweights
        self._centred, self.p_lost = dp - exact.delta, weight_underflow(roundings, p)
        self._reach = (row.log_reach + SCORE_REACH * row.lse).clamp_max(_LARGEST_LOG_WEIGHT).exp()
        self.p_error = self.recomputed_weights()

        dp_variance = products.dot_variance(roundings, exact.dout, block.v, dp) * block.dropout**2
        dp_variance += self.rounded_dweights()
        if v_variance is not None:
            dp_variance += over_keys(exact.dout.square(), v_variance.mT) * block.dropout**2
        by_key = p.square() * dp_variance
        in_delta = (copies * (self.weights_in_delta() + by_key)).sum(-1, keepdim=True)
        in_delta += totals.delta_variance(
            roundings, exact.dout, block.out, exact.delta, row.out_variance, row.row_scale
        )
        self.delta_sigma = in_delta.sqrt()
        self.from_delta = self._reach * self.delta_sigma

        drift = self.p_error * self._centred
        self.noise = drift.square() + self._reach.square() * dp_variance
        mismatch = by_key + self.forward_mismatch()
        if roundings.arithmetic.differentiated_maximum:
            mismatch += self.mismatched_columns()
        self.noise += at_running_maxima(block.log_weights, mismatch)
        self.noise += self.subnormal_weights()
        self.drift = drift + self.vanished_weights()

    def recomputed_weights(self) -> Tensor:
        """Return the sigma of P as exp(score - LSE), where nothing normalises the two errors."""
        return self._reach * (self._row.scores + self._row.lse)

    def rounded_dweights(self) -> Tensor:
        """Return the variance of storing dP in the format of the weights."""
        roundings, dp = self._roundings, self._exact.dweights
        return (roundings.weight_unit * dp).square() + roundings.weights.underflow(dp) ** 2

    def weights_in_delta(self) -> Tensor:
        """Return each weight's part of delta's variance. It moves all of out, so dP counts it."""
        rounded = self._roundings.weight_unit * self._block.weights + self.p_lost
        moved = self._row.weights * self._centred
        return (rounded * self._exact.dweights).square() + moved.square()

    def forward_mismatch(self) -> Tensor:
        """Return each key's part of the variance that out's roundings give a row's sum of dS."""
        roundings, block, exact = self._roundings, self._block, self._exact
        summing = self._summing() * exact.delta
        terms = block.weights * exact.dweights
        terms, alike = roundings.with_like_weights(block.log_weights, terms)
        rounded = roundings.weight_unit**2 * (terms * alike).clamp_min(0)
        return block.weights * summing.square() + rounded

    def mismatched_columns(self) -> Tensor:
        """Return each key's part of the variance that adding up out gives a row's sum of dS.

        Each column of out rounds on its own, so their errors remain where delta cancels.
        """
        squares = (self._exact.dout * self._block.out).square().sum(-1, keepdim=True)
        return self._block.weights * (self._summing().square() * squares)

    def _summing(self) -> Tensor:
        return FP32 * (2 + (self._row.keys_seen / SMALLEST_TILE).sqrt() / 2)

    def subnormal_weights(self) -> Tensor:
        """Return the variance of a dS that is made from P as rounded or flushed."""
        return (self.p_lost * self._centred).square()

    def vanished_weights(self) -> Tensor:
        """Return the drift of a dS whose P is so small that it always rounds to 0."""
        return self.p_lost * (self._block.weights < self._roundings.weights.tiny) * self._centred

    def uncertain_slopes(self) -> Tensor:
        """Return the drift that the errors of the score functions' slopes give the scaled dS."""
        errors = chain_error(
            self._roundings.case.softmax_scale, self._exact.slopes, self._row.slopes
        )
        return self._reach * self._centred * errors

    def uncertain_last_slope(self) -> Tensor:
        """Return the drift that the slope of a `score_mod` gives the gradient of a bias."""
        return self._reach * self._centred * self._row.slopes[-1]

    def underflow(self) -> Tensor:
        """Return what the scaled dS loses if it is subnormal when it is rounded."""
        return self._roundings.weights.underflow(self._exact.dproducts, self._roundings.later_scale)

    def rounded_delta_error(self, from_delta: Tensor) -> Tensor:
        """Return the variance of rounding delta's error with dS, so that it does not cancel."""
        roundings = self._roundings
        lost = roundings.weights.underflow(SCORE_REACH * from_delta, roundings.later_scale)
        return lost.square() + (roundings.weight_unit * from_delta).square()

    def near_equal_dropped_keys(self, dropped: Tensor, lost: Tensor) -> Tensor:
        """Return the variance that dQ gains when a row's dropped keys have near-equal subnormal dS.

        They round alike. Or they lie astride a boundary, and those with the higher scores round up,
        so that the errors follow K.
        """
        ds, k = self._exact.dproducts, self._block.k
        step = 2 * self._roundings.weights.tiny * self._roundings.later_scale
        mean = (ds * dropped).sum(-1, keepdim=True) / dropped.sum(-1, keepdim=True).clamp_min(1)
        alike = lost * (dropped & ((ds - mean).abs() < step))
        return over_keys(alike, k).square() + over_keys(alike * (ds - mean).sign(), k).square()

    def equal_keys(self, k_copies: Tensor) -> Tensor:
        """Return the variance that dQ gains since equal keys' weights round alike, whatever V."""
        roundings, k, group = self._roundings, self._block.k, self._roundings.case.group
        moved = self.p_lost + roundings.weight_unit * self._block.weights
        moved = moved * self._centred * self._exact.chain
        groups, present = (each.repeat_interleave(group, 1)[:, :, None] for each in group_copies(k))
        groups = groups.expand_as(moved)
        shared = torch.zeros_like(moved).scatter_add_(3, groups, moved).gather(3, groups)
        return over_keys(shared.square() / present * (k_copies > 1), k.square())


def at_running_maxima(log_weights: Tensor, variance: Tensor) -> Tensor:
    """Return the variance that dS gains when autograd differentiates through a row's maximum.

    The maximum's gradient is the row's sum of dS, which is 0 but for its rounding errors. So a key
    that is the maximum so far, at the end of some tile, collects the errors of the keys so far.
    Keys that tie with it share those among them.
    """
    spare = (0, -log_weights.shape[3] % SMALLEST_TILE)
    tiles = pad(log_weights, spare, value=-torch.inf).unflatten(3, (-1, SMALLEST_TILE))
    tops, within = tiles.max(4)
    earlier = pad(tops.cummax(3).values[..., :-1], (1, 0), value=-torch.inf)
    numbers = torch.arange(tops.shape[3], device=tops.device)
    leading_tile = (numbers * (tops > earlier)).cummax(3).values
    leader = leading_tile * SMALLEST_TILE + within.gather(3, leading_tile)
    so_far = pad(variance, spare).unflatten(3, (-1, SMALLEST_TILE)).sum(4).cumsum(3)
    collected = torch.zeros_like(variance).scatter_reduce_(3, leader, so_far, "amax")
    tied = (tiles >= tops.cummax(3).values[..., None] - TIE) & (tiles > -torch.inf)
    ties = torch.zeros_like(variance).scatter_add_(3, leader, tied.sum(4, dtype=variance.dtype))
    shares = (collected / ties.clamp_min(1)).gather(3, leader)[..., None] * tied
    return torch.maximum(collected, shares.flatten(3)[..., : variance.shape[3]])
