"""The arguments that the budget's terms take, for a case of one block."""

import dataclasses

import torch
from judging import problem_of

from attncheck import Arithmetic, Case
from attncheck.reference.attention.values import Attention
from attncheck.reference.budget.duplicates import DuplicateRows
from attncheck.reference.budget.forward import forward_errors
from attncheck.reference.budget.operands import OperandErrors
from attncheck.reference.budget.roundings import SCORE_REACH, Roundings
from attncheck.reference.budget.score_gradients import DsErrors


def declared(fields="", **arithmetic):
    case = Case.parse(f"seq_q=128 seq_k=128 head_dim=32 {fields}") if fields else Case()
    return Roundings(Arithmetic(**arithmetic), case)


def count(terms):
    return torch.tensor(terms.shape[-1], dtype=torch.float64)


class Exact:
    """The float64 steps of a case. `given` replaces some of its inputs."""

    def __init__(self, fields="", given=None, **arithmetic):
        sizes = {"seq_q": 128, "seq_k": 128, "head_dim": 32}
        self.case = Case(**sizes | dict(each.split("=") for each in fields.split()))
        self.problem = dataclasses.replace(problem_of(self.case), **given or {})
        self.roundings = Roundings(Arithmetic(**arithmetic), self.case)
        attention = Attention(self.problem)
        (self.block,) = attention.blocks(self.case.max_q)
        self.duplicates = DuplicateRows(attention)
        self.operands = OperandErrors(attention, self.roundings)
        self.back = attention.backward(self.block)
        self.p, self.out, self.scale = self.block.weights, self.block.out, self.case.softmax_scale
        self.centred = self.back.dweights - self.back.delta
        self.largest = self.p.amax(-1, keepdim=True)
        self.unnormalised = self.p / self.largest

    def ds_errors(self, scores=None, lse=None):
        """Return the terms of dS. Sigmas of the scores and LSE may replace the forward pass's."""
        row = forward_errors(self.roundings, self.block, self.duplicates, self.operands)
        if scores is not None:
            reach = log_reach(self.p, scores)
            row = dataclasses.replace(row, scores=scores, lse=lse, log_reach=reach)
        return DsErrors(self.roundings, self.block, self.back, row, self.duplicates.keys)


def log_reach(p, sigmas):
    return p.log() + SCORE_REACH * (sigmas + (p * sigmas).sum(-1, keepdim=True))
