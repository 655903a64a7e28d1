"""The float64 results of a problem, from the fused kernels."""

import torch
from torch import Tensor

from attncheck.reference.attention.grouped import fold_heads
from attncheck.reference.attention.values import Attention
from attncheck.reference.fused import value_kernels
from attncheck.reference.fused.arguments import Softmax
from attncheck.reference.fused.launch import Launcher


class Values:
    """`results` and `per_head` are as in `ResultSums`. The rest is (batch, heads, rows, 1)."""

    def __init__(self, attention: Attention, launcher: Launcher) -> None:
        self._attention, self._launcher = attention, launcher
        (out,), by_row = launcher.sweep(value_kernels.forward, "out", totals=3)
        largest, total, self.keys_seen = by_row
        sink = torch.full_like(largest, -torch.inf)
        if (logits := attention.problem.sink_logits) is not None:
            sink = logits.double()[:, None, None].expand_as(largest)
        self.top = torch.maximum(largest, sink).nan_to_num(neginf=0)
        share = (largest - self.top).exp()
        total = total * share + (sink - self.top).exp()
        self.log_total = total.clamp_min(1).log()  # the total is under 1 only when it is 0
        self.sink_weight = (sink - self.top - self.log_total).exp()
        #: The log of the largest weight in each row of a result.
        self.log_peaks = {"out": largest - self.top - self.log_total}
        out.mul_(share / total.clamp_min(1))
        self.results = {"out": out, "lse": self.top + total.log()}
        self.per_head: dict[str, Tensor] = {}
        self.delta = torch.zeros_like(total)
        if attention.dout is not None:
            self.delta = (attention.dout * out).sum(-1, keepdim=True)
            self._backward()

    def softmax(self) -> Softmax:
        return Softmax(*map(self._launcher.per_row, (self.top, self.log_total, self.delta)))

    def _backward(self) -> None:
        problem, group = self._attention.problem, self._attention.case.group
        sweep, kernel, softmax = self._launcher.sweep, value_kernels.gradient, self.softmax()
        (self.results["dq"],), _ = sweep(kernel, "dq", softmax)
        (dk,), _ = sweep(kernel, "dk", softmax)
        (dv,), (peaks, queries) = sweep(kernel, "dv", softmax, totals=2)
        self.per_head = {"dk": dk, "dv": dv}
        for name, each in self.per_head.items():
            self.results[name] = fold_heads(each, group)
        self.queries_seen = fold_heads(queries, group)
        peaks = peaks.unflatten(1, (-1, group)).amax(2)
        self.log_peaks |= {"dq": self.log_peaks["out"], "dk": peaks, "dv": peaks}
        if problem.bias is not None:
            (self.results["dbias"],), _ = sweep(kernel, "dbias", softmax)
        if problem.sink_logits is not None:
            self.results["dsink"] = -(self.sink_weight * self.delta).sum((0, 2, 3))
