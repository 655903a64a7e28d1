"""A problem as one kernel wants it: under its conventions, in its form of storage."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.storage import Storage
from attncheck.reference.errors import Unsupported
from attncheck.reference.features import FEATURES
from attncheck.reference.problem import INPUTS, SPECS, Problem, in_use
from attncheck.reference.tensors import RESULTS

# Keywords come in this order, and then in that of `FEATURES`. A reproducer's text follows it.
_FIRST = (
    *(x for x, spec in INPUTS.items() if "row" in spec.axes and x != "dlse"),
    "sink_logits",
    "alibi_slopes",
)


class Translation:
    """The kernel gets copies of everything, so that it cannot change what the reference reads."""

    def __init__(self, kernel: Kernel, problem: Problem, *, poisoned: bool = False) -> None:
        self._kernel, self._case, device = kernel, problem.case, problem.q.device
        self.queries = Storage(self._case, "q", kernel.layout, device, poisoned)
        self.keys = Storage(self._case, "k", kernel.layout, device, poisoned)
        self._problem = problem
        if kernel.interleaved:
            fields = {x: self.regrouped(x, getattr(problem, x)) for x in INPUTS}
            self._problem = dataclasses.replace(problem, **fields)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords that it names, with q, k, v and dout. V is None when K holds it."""
        problem, case, keywords = self._problem, self._case, self._keywords()
        put, dout = self.queries.put, problem.dout
        return {
            "q": put(problem.q, case.layout_q),
            "k": self.keys.put(problem.k, case.layout_k),
            "v": None if case.shared_kv else self.keys.put(problem.v, case.layout_v),
            "dout": None if dout is None else put(dout, case.layout_do, zero_gaps=True),
            **keywords,
        }

    def result(self, name: str, given: Tensor) -> Tensor:
        """Return one of the kernel's results in the reference's form. LSE is (B, Hq, Sq, 1)."""
        if name == "lse":
            lse = given.double() * (math.log(2) if self._kernel.lse_base == "2" else 1)
            given = self.queries.take(lse.T[..., None]) if self.queries.flat else lse[..., None]
        elif side := RESULTS[name].side:
            given = (self.keys if side == "k" else self.queries).take(given)
        elif name == "dsink" and self._kernel.scaled_sinks:
            given = given.double() / self._case.softmax_scale
        return self.regrouped(name, given, back=True) if self._kernel.interleaved else given

    @torch.enable_grad()
    def dlse(self, shape: tuple[int, ...], dlse: Tensor) -> Tensor:
        """Return the gradient of the kernel's own LSE, whose order and base `result` undoes."""
        own = dlse.new_zeros(shape, requires_grad=True)
        dlse = dlse * in_use(self._case.lengths_q, dlse.device)
        return torch.autograd.grad((self.result("lse", own) * dlse).sum(), own)[0].contiguous()

    def regrouped(self, name: str, tensor: Any, *, back: bool = False) -> Any:
        """Reorder query heads that lie group by group so that they take turns, or `back`."""
        axes, case = SPECS[name].axes, self._case
        if "head" not in axes or tensor is None or tensor.shape[axis := axes.index("head")] == 1:
            return tensor
        split = (case.group, case.heads_kv) if back else (case.heads_kv, case.group)
        return tensor.unflatten(axis, split).transpose(axis, axis + 1).flatten(axis, axis + 1)

    def _keywords(self) -> dict[str, Any]:
        """Return the keywords that the kernel names, with its own conventions applied."""
        kernel, case = self._kernel, self._case
        given: dict[str, Any] = dict.fromkeys(_FIRST)
        for feature in FEATURES:
            given |= feature.arguments(self._problem, kernel.keywords)
        if kernel.scaled_sinks and given["sink_logits"] is not None:
            if not case.softmax_scale:
                raise Unsupported("a scaled sink cannot be given with a scale of 0")
            given["sink_logits"] = given["sink_logits"] / case.softmax_scale
        given["window"] = tuple(
            None if bound is None else bound + (kernel.exclusive_window in (side, "both"))
            for side, bound in zip(("left", "right"), given["window"], strict=True)
        )
        given |= {"align": case.align or kernel.align, "page_layout": case.page_layout}
        given |= self._lengths("q", self.queries) | self._lengths("k", self.keys)
        given |= self._pages() | self._descales()
        return {name: _copy(each) for name, each in given.items() if name in kernel.keywords}

    def _lengths(self, side: str, storage: Storage) -> dict[str, Any]:
        varlen, lengths = self._case.varlen, storage.lengths
        cumulative = each = starts = None
        if varlen == "packed":
            cumulative = storage.int32(list(itertools.accumulate(lengths, initial=0)))
        if varlen != "none" or storage.paged:
            each = storage.int32(lengths)
        if varlen == "strided" and storage.flat:
            starts = storage.starts[:-1]
        return {
            f"cu_seqlens_{side}": cumulative,
            f"seqlens_{side}": each,
            f"seq_starts_{side}": starts,
            f"max_seqlen_{side}": max(lengths),
        }

    def _pages(self) -> dict[str, Tensor | None]:
        keys, csr = self.keys, self._case.paging == "csr"
        return {
            "block_table": keys.block_table if keys.paged and not csr else None,
            "kv_indptr": keys.page_indptr if csr else None,
            "kv_indices": keys.page_indices if csr else None,
            "kv_last_page_len": keys.last_page_len if csr else None,
        }

    def _descales(self) -> dict[str, Tensor | None]:
        found: dict[str, Tensor | None] = {}
        for name in "qkv":
            descale, by_page = self._problem.descales.get(name), None
            if descale is not None and name != "q" and self._case.fp8_scale == "page":
                descale, by_page = torch.ones_like(descale), self.keys.put_page_descale(descale)
            found[f"{name}_descale"] = None if descale is None else descale[..., 0]
            found[f"{name}_page_descale"] = by_page
        return found


def _copy(value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    return value.clone(memory_format=torch.contiguous_format) if is_tensor else value
