"""The errors that Q, K and V have before the products: from turning, storing or quantising them."""

from functools import cached_property

import torch
from torch import Tensor

from attncheck.reference.attention.grouped import over_keys
from attncheck.reference.attention.values import Attention, Rows
from attncheck.reference.budget.duplicates import likeness
from attncheck.reference.budget.products import dot_additions
from attncheck.reference.budget.quantising import rounding_sigma
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.problem import in_use
from attncheck.reference.quantisation.codes import decoded
from attncheck.reference.quantisation.record import records

# On so coarse a grid, a rounding leans toward 0 or away from it by up to this share of its sigma.
_LEAN = 0.25
_CUT_TO_TF32 = 2.0**-10


class OperandErrors:
    """`variances` has each operand that has any error, element by element."""

    def __init__(self, attention: Attention, roundings: Roundings) -> None:
        problem, case = attention.problem, attention.case
        self._problem, self._roundings = problem, roundings
        self.variances: dict[str, Tensor] = {}
        self._rounded = {name: getattr(attention, name) for name in "qkv"}  # what is rounded
        #: For K and V: errors whose signs are known, so that they may add up over a sum.
        self._drifts: dict[str, list[Tensor]] = {"k": [], "v": []}
        for feature in attention.visibility.features:
            for name, variance in feature.operand_errors(problem, roundings).items():
                self._add(name, variance)
        for name in (
            x for x in "kv" if case.append and (x in problem.descales or x in case.records)
        ):
            self._drifts[name].append(requantised(self._rounded[name], problem.stored(name)))
        for name, record in records(str(roundings.arithmetic.quantises)).items():
            self._rounded[name] = values = self._smoothed(name, self._rounded[name])
            sigma = rounding_sigma(record, values)
            self._add(name, sigma.square())
            if name == "v":
                self._drifts[name].append(leaning_codes(values, sigma))
        #: For K and V: each element's zero point times its scale, if the products have that too.
        self._offsets = {
            name: -decoded(
                record, torch.zeros_like(getattr(attention, name)), *problem.blocks_of(name)
            )
            for name, record in case.records.items()
            if roundings.arithmetic.late_zero_points and record.zero_point and name != "q"
        }

    def _add(self, name: str, variance: Tensor) -> None:
        self.variances[name] = self.variances.get(name, 0) + variance

    def _smoothed(self, name: str, values: Tensor) -> Tensor:
        """Return what is quantised. Only a padded buffer's own padding may share its blocks."""
        case = self._problem.case
        used = in_use(case.lengths_q if name == "q" else case.lengths_k, values.device)
        if name in (arithmetic := self._roundings.arithmetic).smoothed:
            axes = (0, 2) if arithmetic.smoothed_together else (2,)
            values = values - (values * used).sum(axes, True) / used.sum(axes, True).clamp_min(1)
        return values if case.varlen == "padded" else values * used

    @cached_property
    def _alike(self) -> dict[str, Tensor]:
        return {
            x: like_elements(self._rounded[x], y) for x, y in self.variances.items() if x != "v"
        }

    def in_scores(self, block: Rows) -> Tensor | float:
        """Return the variance that they give each product of Q and K.

        Q's error moves a whole row by the mean that smoothing takes from K, so that is left out.
        """
        found: Tensor | float = 0.0
        if "k" in self._offsets:
            found += offset_scores(self._roundings, block, self._offsets["k"][:, :, block.keys])
        if not self.variances:
            return found
        squares, k = block.q.square(), self._rounded["k"][:, :, block.keys]
        if "q" in self.variances:
            of_q = self.variances["q"][:, :, block.rows]
            found += over_keys(of_q, k.square().mT)
            found += over_keys(self._alike["q"][:, :, block.rows], k.mT).square()
            squares = squares + of_q
        if "k" in self.variances:
            found += over_keys(squares, self.variances["k"][:, :, block.keys].mT)
            for drift in (self._alike["k"], *self._drifts["k"]):
                found += over_keys(block.q, drift[:, :, block.keys].mT).square()
        return found

    def in_out(self, block: Rows, copies: Tensor) -> Tensor | float:
        """Return the variance that V gives the output."""
        found: Tensor | float = 0.0
        scales, roundings = self._problem.v_scales, self._roundings
        if scales is not None and scales.shape[3] == 1 and not roundings.dequantised:
            found += scaled_weight_underflow(roundings, block, scales[:, :, block.keys].double())
        if "v" in self._offsets:
            found += offset_values(block, self._offsets["v"][:, :, block.keys])
        if (of_v := self.variances.get("v")) is not None:
            found += over_keys(copies * block.applied.square(), of_v[:, :, block.keys])
        for drift in self._drifts["v"]:
            found += over_keys(block.applied, drift[:, :, block.keys]).square()
        return found


def requantised(given: Tensor, stored: Tensor) -> Tensor:
    """Return the drift of a new token, which a kernel may use as it is given or as it is stored."""
    return 2 * (given - stored)


def leaning_codes(values: Tensor, sigma: Tensor) -> Tensor:
    """Return the drift of rounded values. Those that are under half a step are lost whole."""
    return torch.where(values.abs() < sigma, values, _LEAN * sigma * values.sign())


def like_elements(rows: Tensor, variance: Tensor) -> Tensor:
    """Return the drift of a row whose elements share significands, and so round alike."""
    return (likeness(rows) * variance).sqrt() * rows.sign()


def scaled_weight_underflow(roundings: Roundings, block: Rows, scales: Tensor) -> Tensor:
    """Return the variance of out from rounding weights that their token's scale has shrunk."""
    scales = scales.mT.repeat_interleave(roundings.case.group, 1)
    lost = roundings.weights.underflow(block.applied * scales) / scales
    return over_keys(lost.square(), block.v.square()) + over_keys(lost, block.v).square()


def offset_scores(roundings: Roundings, block: Rows, offsets: Tensor) -> Tensor:
    """Return the variance of q·k from summing over the codes and the zero points apart."""
    sizes = over_keys(block.q.abs(), (block.k + offsets).mT)
    return (dot_additions(roundings, block.q.shape[3]) * sizes).square()


def offset_values(block: Rows, offsets: Tensor) -> Tensor:
    """Return the variance of out from weights that are cut for the codes alone."""
    return (_CUT_TO_TF32 * over_keys(block.applied, block.v + offsets)).square()
