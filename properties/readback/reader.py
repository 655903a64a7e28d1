"""Reading from a kernel's own results which keys a query sees.

All scores are made equal, and one operand carries a code, so that a result is a sum of codes:

    out  sums V over a query's keys       dv  sums dO over a key's queries
    dq   sums K over a query's keys       dk  sums Q over a key's queries

For dq and dk, V and dO have a single column, which gives each weight a gradient that is not 0.
"""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attncheck.properties.checked_case import CheckedCase, require
from attncheck.properties.readback import equal_scores
from attncheck.properties.readback.equal_scores import is_nonzero, one_hot, stored_like, with_values
from attncheck.properties.verdict import key_map
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.features.feature import READABLE_CODE
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem

# The size of a code: readings stay normal in fp16, and FP8 holds it.
_SIZES = {"out": READABLE_CODE, "dq": 8.0, "dk": 1.0, "dv": 1.0}
_LARGEST_GAIN = 2.0**11
# What stands in place of a code's zeros, so that the budget does not take rows for copies.
_DITHER = 2.0**-9
_Place = tuple[int, int, Tensor, Tensor]  # a sequence, a head, and some queries and keys


@dataclass(frozen=True)
class MaskReading:
    """What some queries of one head saw of some keys. Matrices are (queries, keys)."""

    batch: int
    head: int
    queries: Tensor
    keys: Tensor
    marks: Tensor  # the place of each cell's mark in `key_map.LEGEND`
    strength: Tensor  # (queries,): their readings, as a share of what they should be

    def where(self, mark: str) -> Tensor:
        return self.marks == list(key_map.LEGEND).index(mark)

    @property
    def wrong(self) -> Tensor:
        return ~(self.where(key_map.SEEN) | self.where(key_map.HIDDEN))


class MaskReader:
    """It reads the pass that gives one tensor. With `dropout`, dropped keys count as hidden."""

    def __init__(self, checked: CheckedCase, tensor: str, *, dropout: bool = False) -> None:
        self.checked, self.tensor, self.dropout, case = checked, tensor, dropout, checked.case
        require(tensor in checked.got and (tensor == "out" or not case.shared_kv))
        require(not case.score_mod and (tensor == "out" or not case.fp8_backward))
        changes: list[dict[str, object]] = [{"scale": None}, {} if dropout else {"dropout_p": 0}]
        # The codes of the backward pass differ from head to head.
        layouts = case.layout_do + case.layout_q * (tensor == "dk")
        require(tensor == "out" or "broadcast" not in layouts)
        for each in changes:
            case = checked.kernel.changed(case, each) or case
        require(bool(case.dropout_p) == dropout and case.softmax_scale)
        self.case, self._noise = case, Noise(case.seed, checked.device)
        self._equal = dataclasses.replace(
            equal_scores.with_equal_scores(checked.problem), case=case
        )
        self.visibility = Visibility(self._equal)
        self.roundings = Roundings(checked.kernel.arithmetic, case)
        self.codes_keys = tensor in ("out", "dq")
        #: A code has a row for each key, or for each query of each head in a group.
        self.length = case.max_k if self.codes_keys else case.group * case.max_q
        self.dim = case.value_dim if tensor in ("out", "dv") else case.head_dim

    @cached_property
    def counts(self) -> Tensor:
        """The number of terms in each softmax, with the sink, as (batch, heads_q, queries, 1)."""
        case = self.case
        seen = self.visibility.keys_seen().expand(case.batch, case.heads_q, -1, 1)
        return (seen + case.sink_logits).clamp_min(1).float()

    @cached_property
    def _gains(self) -> Tensor:
        """Factors that make dO as large as the weights are small, so that all rows count alike."""
        gains = self.counts.log2().floor().exp2().clamp_max(_LARGEST_GAIN)
        return gains * self.visibility.queries_in_use

    @cached_property
    def _pulls(self) -> Tensor:
        """V's one column. In dq, the keys that share a column of the code share it."""
        keys = self._noise.positions(self.case.max_k)
        return (keys % self.dim if self.tensor == "dq" else keys).remainder(5).float() - 2

    @cached_property
    def _keys(self) -> Tensor:
        """Keys that all differ, for the budget's sake. They are 0 if Q carries the code."""
        k = self._equal.k
        return stored_like(k, self._noise.normal("k", k.shape[2:]) * (self.tensor != "dk"))

    def probe(self, code: Tensor, *, dither: bool) -> Problem:
        problem, case, tensor = self._equal, self.case, self.tensor
        if dither and (tensor in ("dq", "dk") or case.shared_kv):
            code = code + _DITHER * self._noise.normal("dither", code.shape).float()
        code = code * _SIZES[tensor]
        if not self.codes_keys:
            code = code.view(case.group, case.max_q, -1).repeat(case.heads_kv, 1, 1)
        k = stored_like(problem.k, code) if tensor == "dq" else self._keys
        problem = dataclasses.replace(problem, k=k)
        if tensor == "out":
            return with_values(problem, code)
        first_column = self._noise.positions(case.value_dim) == 0
        dout = self._gains * (code if tensor == "dv" else first_column)
        q = stored_like(problem.q, code) if tensor == "dk" else problem.q
        problem = with_values(problem, self._pulls[:, None] * first_column)
        return dataclasses.replace(problem, q=q, dout=stored_like(problem["dout"], dout))

    def run(self, probe: Problem) -> Tensor:
        got = self.checked.call(probe).run(backward=self.tensor != "out")
        require(self.tensor in got)
        return got[self.tensor]

    def read(self, batch: int, head: int, queries: Tensor, keys: Tensor) -> MaskReading | None:
        """Read the mask exactly, one position to a column. Return None if no mask fits."""
        place = batch, head, queries, keys
        readings = self._readings(place)
        everything = (self.case.batch, self.case.heads_q, len(queries), self.case.max_k)
        visible = self.visibility.visible(queries).expand(everything)[batch, head]
        each = self._reading_of_a_seen_key(batch, head, queries, visible)[:, keys]
        visible = visible[:, keys]
        if self.dropout:
            visible = visible & self._equal["keep"][batch, head][queries][:, keys]
        shares = torch.where(each != 0, readings / each, 0)
        seen = torch.where(each != 0, is_nonzero(shares), visible)
        strength = shares.masked_fill(~seen | (each == 0), torch.nan).nanmedian(1).values
        times = shares / strength[:, None]
        is_whole = ((times - times.round()).abs() < 0.25) & (times > 0.5) & (times < 2.5)
        if not (shares.isfinite() & (is_whole | ~seen | (each == 0))).all():
            return None
        twice = seen & visible & (times > 1.5)
        if twice.any() or (seen != visible).any():
            # What comes from a wrong column changes when the columns do, and what comes from
            # elsewhere is still there without a code.
            flipped = self._readings(place, flipped=True)
            blank = self._readings(place, size=0)
            doubt = torch.maximum((flipped - readings).abs(), blank.abs())
            if not (doubt <= readings.abs().amax(1, True) / 4)[each != 0].all():
                return None
        marks = torch.zeros_like(seen, dtype=torch.int64)
        for mark, cells in (
            (key_map.HIDDEN, ~seen & ~visible),
            (key_map.EXTRA, seen & ~visible),
            (key_map.MISSED, ~seen & visible),
            (key_map.TWICE, twice),
        ):
            marks[cells] = list(key_map.LEGEND).index(mark)
        return MaskReading(*place, marks, strength)

    def _readings(self, place: _Place, *, flipped: bool = False, size: int = 1) -> Tensor:
        batch, head, queries, keys = place
        head_kv, member = divmod(head, self.case.group)
        coded, parts = keys if self.codes_keys else queries + member * self.case.max_q, []
        for some in coded.split(self.dim):
            code = one_hot(some, self.length, self.dim) * size
            got = self.run(self.probe(code.flip(1) if flipped else code, dither=False))[batch]
            got = got[head, queries] if self.codes_keys else got[head_kv, keys]
            parts.append((got.flip(1) if flipped else got)[:, : len(some)].float())
        return torch.cat(parts, 1) if self.codes_keys else torch.cat(parts, 1).T

    def _reading_of_a_seen_key(
        self, batch: int, head: int, queries: Tensor, visible: Tensor
    ) -> Tensor:
        """Return (queries, all keys), with 0 where no reading could be told from a rounding."""
        weight, rounding = 1 / self.counts[batch, head, queries], self.roundings
        factor = torch.full_like(visible, 1 / self.case.keep_p, dtype=torch.float32)
        if self.tensor != "out":
            factor *= self._gains[batch, head, queries]
        if self.tensor in ("dq", "dk"):
            centred = self._pulls - (visible * self._pulls * weight).sum(1, keepdim=True)
            factor *= centred * (centred.abs() >= 0.5) * self.case.softmax_scale
        reading = weight * factor * _SIZES[self.tensor]
        clear = (weight > 8 * rounding.weights.tiny) & (reading.abs() > 8 * rounding.result.tiny)
        in_use = self.visibility.queries_in_use[batch, 0, queries]
        if not self.codes_keys:  # gradients in the padding may be anything
            in_use = in_use & self.visibility.keys_in_use[batch, 0].T
        return reading * (clear & in_use)
