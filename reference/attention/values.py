"""Attention and its gradients in float64, a block of query rows at a time.

The order of operations: scale, score functions, score terms, mask, softmax with the sink logit in
its denominator, dropout. A row that sees nothing gives 0, and its LSE is the sink logit or -inf.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block, ByRow, Positions, Sums, blocks
from attncheck.reference.attention.grouped import fold_heads, over_keys
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.features.feature import ScoreFunction, ScoreTerm
from attncheck.reference.problem import Problem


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
    top: Tensor  # the row's largest logit, 0 if it has none
    log_weights: Tensor
    weights: Tensor  # the softmax, before dropout
    dropout: Tensor | float  # keep / (1 - p)
    sink_weight: Tensor
    lse: Tensor
    out: Tensor

    @property
    def place(self) -> Block:
        return Block(self.rows, self.keys)


@dataclass(frozen=True)
class RowGradients:
    """Every step of the backward pass for the same rows, short of the final sums."""

    dout: Tensor
    dweights: Tensor
    delta: Tensor  # rowsum(dout * out), less any gradient of LSE
    dscores: Tensor  # also the gradient of an unbroadcast bias
    slopes: list[Tensor]  # of the score functions
    chain: Tensor | float  # d score / d (q.k)
    dproducts: Tensor  # the gradient of q.k


class Attention:
    """The float64 computation of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.case = problem, problem.case
        if self.case.has_dropout and problem.keep is None:
            raise ValueError("a case with dropout needs the keep mask")
        self.visibility = Visibility(problem)
        self._functions = [x for x in self.visibility.features if isinstance(x, ScoreFunction)]
        self._terms = [x for x in self.visibility.features if isinstance(x, ScoreTerm)]
        self.q, self.k, self.v = (problem.real(operand) for operand in "qkv")
        self.dout = None
        if problem.dout is not None:
            self.dout = problem.dout.double() * self.visibility.queries_in_use
        #: The queries that are computed.
        self.rows: Sequence[int] = sampled_rows(self.case)
        if self.case.is_sampled and self.dout is not None:
            # A row adds nothing to any gradient only if its dO is 0, and a trial may bring its own.
            adding = self.dout.any(3).flatten(0, 1).any(0).nonzero().flatten().tolist()
            self.rows = sorted({*self.rows, *adding})

    def blocks(self, block_rows: int | None = None, *, skips_keys: bool = True) -> Iterator[Rows]:
        device = self.q.device
        parts = blocks(self.case, self.rows, device, skips_keys=skips_keys, block_rows=block_rows)
        return map(self._forward, parts)

    def _forward(self, block: Block) -> Rows:
        problem, case, (rows, keys) = self.problem, self.case, block
        q, k, v = self.q[:, :, rows], self.k[:, :, keys], self.v[:, :, keys]
        raw = over_keys(q, k.mT) * case.softmax_scale
        visible = self.visibility.visible(rows, keys).expand_as(raw)
        scores, steps = raw, []
        for function in self._functions:
            steps.append((function, scores, scores := function.apply(case, scores)))
        terms = (x.term(problem, block, self.visibility.offsets(*block)) for x in self._terms)
        added = [torch.where(visible, term, 0) for term in terms]
        scores = torch.where(visible, sum(added, scores), -torch.inf)

        top = scores.amax(-1, keepdim=True)
        sink = torch.full_like(top, -torch.inf)
        if problem.sink_logits is not None:
            sink = problem.sink_logits.double()[:, None, None].expand_as(top)
        top = torch.maximum(top, sink).nan_to_num(neginf=0)
        shifted = scores - top
        total = shifted.exp().sum(-1, keepdim=True) + (sink - top).exp()
        log_total = total.clamp_min(1).log()  # the total is under 1 only when it is 0
        log_weights = shifted - log_total
        weights = log_weights.exp()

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
            top=top,
            log_weights=log_weights,
            weights=weights,
            dropout=dropout,
            sink_weight=(sink - top - log_total).exp(),
            lse=top + total.log(),
            out=over_keys(weights * dropout, v),
        )

    def backward(self, block: Rows) -> RowGradients:
        assert self.dout is not None
        dout = self.dout[:, :, block.rows]
        dweights = over_keys(dout, block.v.mT) * block.dropout
        delta = (dout * block.out).sum(-1, keepdim=True)
        if self.problem.dlse is not None:
            delta = delta - self.problem.dlse[:, :, block.rows].double()
        dscores = block.weights * (dweights - delta)
        slopes = [function.slope(self.case, *scores) for function, *scores in block.steps]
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
        problem = self._attention.problem
        self._rows.put("dq", over_keys(gradients.dproducts, block.k), block.rows)
        self.per_head.add("dk", gradients.dproducts.mT @ block.q, block.keys)
        self.per_head.add("dv", (block.weights * block.dropout).mT @ gradients.dout, block.keys)
        if problem.bias is not None:
            self._sums.add_like("dbias", gradients.dscores, problem.bias, block.place)
        if problem.sink_logits is not None:
            self._sums.add("dsink", -(block.sink_weight * gradients.delta).sum((0, 2, 3)))

    def finish(self) -> dict[str, Tensor]:
        """Return the results, with dK and dV apart even if K holds V. LSE is (B, Hq, Sq, 1)."""
        case = self._attention.case
        folded = {name: fold_heads(each, case.group) for name, each in self.per_head.items()}
        return self._rows | folded | self._sums
