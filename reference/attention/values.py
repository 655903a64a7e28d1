"""Attention and its gradients in float64, a block of query rows at a time.

The order of operations: scale, score functions, score terms, a user's `score_mod`, mask, softmax
with the sink logit in its denominator, dropout.
A row that sees nothing gives 0, and its LSE is the sink logit or -inf.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block, ByRow, Positions, Sums, blocks
from attncheck.reference.attention.grouped import fold_heads, over_keys, over_queries
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.features.feature import ScoreFunction, ScoreTerm
from attncheck.reference.features.functions.mods import Modified
from attncheck.reference.problem import Problem, in_use


@dataclass(frozen=True)
class Rows:
    """Every step of the forward pass for one block. Matrices are (B, Hq, rows, keys)."""

    rows: Positions
    keys: Positions
    q: Tensor
    k: Tensor
    v: Tensor
    visible: Tensor
    raw: Tensor  # scale * q.k
    steps: list[tuple[ScoreFunction, Tensor, Tensor]]  # with the scores before and after each
    added: list[tuple[ScoreTerm, Tensor]]  # each with what it adds, 0 where hidden
    modified: Modified | None  # by a user's function
    top: Tensor  # the row's largest logit, 0 if it has none
    shifted: Tensor  # the scores less that
    log_total: Tensor  # the log of the softmax's denominator, after that shift
    weights: Tensor  # the softmax, before dropout
    dropout: Tensor | float  # keep / (1 - p)
    sink_weight: Tensor
    lse: Tensor
    out: Tensor

    @property
    def place(self) -> Block:
        return Block(self.rows, self.keys)

    @cached_property
    def log_weights(self) -> Tensor:
        return self.shifted - self.log_total

    @cached_property
    def applied(self) -> Tensor:
        """The weights after dropout."""
        return times(self.weights, self.dropout)


@dataclass(frozen=True)
class RowGradients:
    """Every step of the backward pass for the same rows, short of the final sums."""

    dout: Tensor
    dweights: Tensor
    delta: Tensor  # rowsum(dout * out), less any gradient of LSE
    dscores: Tensor  # without a `score_mod`, also the gradient of an unbroadcast bias
    slopes: list[Tensor]  # of the score functions
    chain: Tensor | float  # d score / d (q.k)
    dproducts: Tensor  # the gradient of q.k


def times(matrix: Tensor, factor: Tensor | float) -> Tensor:
    """Return the product, which is the matrix itself for a factor of 1."""
    return matrix if isinstance(factor, float) and factor == 1 else matrix * factor


def computed_rows(problem: Problem) -> Sequence[int]:
    """Return the queries that are computed, in rising order."""
    case, rows = problem.case, sampled_rows(problem.case)
    if not case.is_sampled or problem.dout is None:
        return rows
    # A row adds nothing to any gradient only if its dO is 0, and a trial may bring its own.
    adding = problem.dout.any(3, keepdim=True) & in_use(case.lengths_q, problem.dout.device)
    return sorted({*rows, *adding.flatten(0, 1).any(0).flatten().nonzero().flatten().tolist()})


class Attention:
    """The float64 computation of one problem."""

    def __init__(self, problem: Problem, rows: Sequence[int] | None = None) -> None:
        self.problem, self.case = problem, problem.case
        if self.case.has_dropout and problem.keep is None:
            raise ValueError("a case with dropout needs the keep mask")
        self.visibility = Visibility(problem)
        self._functions = [x for x in self.visibility.features if isinstance(x, ScoreFunction)]
        self._terms = [x for x in self.visibility.features if isinstance(x, ScoreTerm)]
        self.q, self.k, self.v = (problem.real(operand) for operand in "qkv")
        self.dout = None
        if problem.dout is not None:
            self.dout = problem.dout.double()
            if self.case.ragged_q:
                self.dout = self.dout * self.visibility.queries_in_use
        self.rows = computed_rows(problem) if rows is None else rows

    def blocks(self, block_rows: int | None = None, **options: Any) -> Iterator[Rows]:
        """Yield the forward pass of each block. The options are those of `blocks.blocks`."""
        parts = blocks(self.case, self.rows, self.q.device, block_rows=block_rows, **options)
        return map(self._forward, parts)

    def _forward(self, block: Block) -> Rows:
        problem, case, (rows, keys) = self.problem, self.case, block
        q, k, v = self.q[:, :, rows], self.k[:, :, keys], self.v[:, :, keys]
        raw = over_keys(q, k.mT).mul_(case.softmax_scale)
        visible = self.visibility.visible(rows, keys).expand_as(raw)
        scores, steps = raw, []
        for function in self._functions:
            steps.append((function, scores, scores := function.apply(case, scores)))
        terms = (x.term(problem, block, self.visibility.offsets(*block)) for x in self._terms)
        added = [torch.where(visible, term, 0) for term in terms]
        scores, modified = sum(added, scores), None
        if case.score_mod:
            scores = (modified := Modified(problem, block, scores, visible)).after
        scores = torch.where(visible, scores, -torch.inf)

        top = scores.amax(-1, keepdim=True)
        if problem.sink_logits is not None:
            top = torch.maximum(top, sink := problem.sink_logits.double()[:, None, None])
        shifted = scores.sub_(top.nan_to_num_(neginf=0))
        weights = shifted.exp()
        total = weights.sum(-1, keepdim=True)
        sink_weight = torch.zeros_like(top) if problem.sink_logits is None else (sink - top).exp()
        lse = top + total.add_(sink_weight).log()
        weights.div_(total.clamp_min_(1))  # the total is under 1 only when it is 0

        dropout: Tensor | float = 1.0
        if case.has_dropout:
            dropout = block.of(problem["keep"]).double() / case.keep_p
        return Rows(
            rows=rows,
            keys=keys,
            q=q,
            k=k,
            v=v,
            visible=visible,
            raw=raw,
            steps=steps,
            added=list(zip(self._terms, added, strict=True)),
            modified=modified,
            top=top,
            shifted=shifted,
            log_total=total.log(),
            weights=weights,
            dropout=dropout,
            sink_weight=sink_weight.div_(total),
            lse=lse,
            out=over_keys(times(weights, dropout), v),
        )

    def backward(self, block: Rows) -> RowGradients:
        assert self.dout is not None
        dout = self.dout[:, :, block.rows]
        dweights = times(over_keys(dout, block.v.mT), block.dropout)
        delta = (dout * block.out).sum(-1, keepdim=True)
        if self.problem.dlse is not None:
            delta = delta - self.problem.dlse[:, :, block.rows].double()
        dscores = (dweights - delta).mul_(block.weights)
        slopes = [function.slope(self.case, *scores) for function, *scores in block.steps]
        slopes += [block.modified.slope] if block.modified else []
        chain = math.prod(slopes, start=self.case.softmax_scale)
        return RowGradients(dout, dweights, delta, dscores, slopes, chain, dscores * chain)


class ResultSums:
    """The sums that turn blocks into out, lse, dq, dk, dv, dbias and dsink."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention
        self._rows = ByRow(attention.case, 0)
        self._sums = Sums(attention.case)
        # dK and dV for each query head, before the heads of a group are added up.
        self.per_head = Sums(attention.case)

    def add(self, block: Rows, gradients: RowGradients | None) -> None:
        self._rows.put("out", block.out, block.rows)
        self._rows.put("lse", block.lse, block.rows)
        if gradients is None:
            return
        problem, heads = self._attention.problem, self._attention.case.heads_q
        self._rows.put("dq", over_keys(gradients.dproducts, block.k), block.rows)
        self.per_head.add("dk", over_queries(gradients.dproducts, block.q, heads), block.keys)
        self.per_head.add("dv", over_queries(block.applied, gradients.dout, heads), block.keys)
        if problem.bias is not None:
            dbias = times(gradients.dscores, block.modified.slope if block.modified else 1.0)
            self._sums.add_like("dbias", dbias, problem.bias, block.place)
        if problem.sink_logits is not None:
            self._sums.add("dsink", -(block.sink_weight * gradients.delta).sum((0, 2, 3)))

    def finish(self) -> dict[str, Tensor]:
        """Return the results, with dK and dV apart even if K holds V. LSE is (B, Hq, Sq, 1)."""
        case = self._attention.case
        folded = {name: fold_heads(each, case.group) for name, each in self.per_head.items()}
        return self._rows | folded | self._sums
