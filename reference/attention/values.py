"""Attention and its gradients in float64, a block of query rows at a time.

The order of operations: scale, soft cap, bias and ALiBi, mask, softmax with the sink logit in
its denominator, dropout. A row that sees nothing gives 0, and its LSE is the sink logit or -inf.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.reference.attention.blocks import Block, ByRow, Positions, Sums, blocks
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.problem import Problem


def over_keys(weights: Tensor, keyed: Tensor) -> Tensor:
    """(B, Hq, rows, n) @ (B, Hkv, n, m), each query head with its KV head."""
    grouped = weights.reshape(*keyed.shape[:2], -1, weights.shape[3])
    return (grouped @ keyed).view(*weights.shape[:3], -1)


def over_queries(weights: Tensor, rowed: Tensor, heads_kv: int) -> Tensor:
    """(B, Hq, rows, keys)^T @ (B, Hq, rows, m), summed over the query heads of each KV head."""
    weights, rowed = (t.reshape(t.shape[0], heads_kv, -1, t.shape[3]) for t in (weights, rowed))
    return weights.mT @ rowed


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
    capped: Tensor
    added: list[Tensor]  # bias and ALiBi, 0 where hidden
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
    delta: Tensor  # rowsum(dout * out)
    dscores: Tensor  # also the gradient of an unbroadcast bias
    chain: Tensor | float  # d score / d (q.k)
    dproducts: Tensor  # the gradient of q.k


class Attention:
    """The float64 computation of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.case = problem, problem.case
        self.visibility = Visibility(problem)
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
        capped = raw if case.softcap is None else case.softcap * torch.tanh(raw / case.softcap)
        added = []
        if problem.bias is not None:
            added.append(torch.where(visible, block.of(problem.bias).double(), 0))
        if problem.alibi_slopes is not None:
            slopes = problem.alibi_slopes.double()[:, None, None]
            added.append(-slopes * self.visibility.offsets(rows, keys).abs())
        scores = torch.where(visible, sum(added, capped), -torch.inf)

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
        if case.dropout_p:
            if problem.keep is None:
                raise ValueError("a case with dropout needs the keep mask")
            dropout = block.of(problem.keep).double() / (1 - case.dropout_p)
        return Rows(
            rows=rows,
            keys=keys,
            q=q,
            k=k,
            v=v,
            visible=visible,
            raw=raw,
            capped=capped,
            added=added,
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
        dscores = block.weights * (dweights - delta)
        chain: Tensor | float = self.case.softmax_scale
        if self.case.softcap is not None:
            chain = chain * (1 - (block.capped / self.case.softcap).square())
        return RowGradients(dout, dweights, delta, dscores, chain, dscores * chain)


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
        """dK and dV stand apart here even when K and V are shared. LSE is (B, Hq, Sq, 1)."""
        case = self._attention.case
        folded = {name: fold_heads(each, case.group) for name, each in self.per_head.items()}
        return self._rows | folded | self._sums


def fold_heads(per_head: Tensor, group: int) -> Tensor:
    return per_head.reshape(per_head.shape[0], -1, group, *per_head.shape[2:]).sum(2)
