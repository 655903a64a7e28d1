"""A problem as one kernel wants it: under its conventions, in its form of storage."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.operands import Operands
from attncheck.properties.calling.storage import Storage
from attncheck.reference.case import Case
from attncheck.reference.errors import Unsupported
from attncheck.reference.features import FEATURES
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import INPUTS, SPECS, Problem, in_use
from attncheck.reference.quantisation.packing import code_bytes
from attncheck.reference.tensors import RESULTS, ROW_STATISTICS

# Keywords come in this order, and then in that of `FEATURES`. A reproducer's text follows it.
_FIRST = (
    *(x for x, spec in INPUTS.items() if "row" in spec.axes and not spec.side),
    "sink_logits",
    "alibi_slopes",
)


class Translation:
    """The kernel gets copies of everything, so that it cannot change what the reference reads."""

    def __init__(self, kernel: Kernel, problem: Problem, *, poisoned: bool = False) -> None:
        self._kernel, self._case, device = kernel, problem.case, problem.q.device
        self.queries = Storage(self._case, "q", kernel.layout, device, poisoned)
        self.keys = Storage(self._case, "k", kernel.layout, device, poisoned)
        self.outputs = self.queries  # for out and dO
        if kernel.out_layout not in (None, kernel.layout):
            self.outputs = Storage(self._case, "q", str(kernel.out_layout), device, poisoned)
        self._problem = problem
        if kernel.interleaved:
            fields = {x: self.regrouped(x, getattr(problem, x)) for x in INPUTS}
            self._problem = dataclasses.replace(problem, **fields)
        self.operands = Operands(self._problem, self.queries, self.keys, self.outputs, poisoned)
        is_fp8 = self._case.fp8_backward and "dout_descale" in kernel.keywords
        if problem.dout is not None and (is_fp8 or self._case.out_dtype != "input"):
            self.operands.with_dout_in(FORMATS[self._case.fp8 if is_fp8 else "fp32"].dtype)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords that it names, with q, k, v and dout. V is None when K holds it."""
        tensors, keywords = self.operands.tensors, self._keywords()
        operands = {name: tensors[name] for name in ("q", "k", "v", "dout")}
        return operands | {name: tensors.get(name, each) for name, each in keywords.items()}

    def result(self, name: str, given: Tensor) -> Tensor:
        """Return one of the kernel's results in the reference's form. LSE is (B, Hq, Sq, 1)."""
        if name in ROW_STATISTICS:
            is_base_2 = name == "lse" and self._kernel.lse_base == "2"
            lse = given.double() * (math.log(2) if is_base_2 else 1)
            given = self.queries.take(lse.T[..., None]) if self.queries.flat else lse[..., None]
        elif name == "out":
            given, descale = self.outputs.take(given), self._problem.out_descale
            given = given if descale is None else given.float().double() * descale.double()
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


def v_width(case: Case) -> int:
    """Return how much of the last axis of K is V, where K holds V."""
    record = case.records.get("v")
    return code_bytes(record, case.value_dim) if record else case.value_dim
