"""A problem as one kernel wants it: under its conventions, in its form of storage."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.storage import Storage
from attncheck.reference.attention.masks import indices_to_mask
from attncheck.reference.errors import Unsupported
from attncheck.reference.problem import Problem

# Where the axis of query heads is, in inputs and in results.
_HEAD_AXES = {
    **dict.fromkeys(("q", "dout", "mask", "bias", "out", "lse", "dq", "dbias"), 1),
    **dict.fromkeys(("alibi_slopes", "sink_logits", "dsink"), 0),
}


class Translation:
    """The kernel gets copies of everything, so that it cannot change what the reference reads."""

    def __init__(self, kernel: Kernel, problem: Problem, *, poisoned: bool = False) -> None:
        self._kernel, self._case, device = kernel, problem.case, problem.q.device
        self.queries = Storage(self._case, "q", kernel.layout, device, poisoned)
        self.keys = Storage(self._case, "k", kernel.layout, device, poisoned)
        self._problem = problem
        if kernel.interleaved:
            fields = {x: self.regrouped(x, each) for x, each in vars(problem).items()}
            self._problem = dataclasses.replace(problem, **fields)

    def arguments(self) -> dict[str, Any]:
        """The keywords that it names, with q, k, v and dout. V is None when K holds it."""
        problem, case, keywords = self._problem, self._case, self._keywords()
        dout = problem.dout
        return {
            "q": self.queries.put(problem.q, case.layout_q),
            "k": self.keys.put(problem.k, case.layout_k),
            "v": None if case.shared_kv else self.keys.put(problem.v, case.layout_v),
            "dout": dout
            if dout is None
            else self.queries.put(dout, case.layout_do, zero_gaps=True),
            **{name: each for name, each in keywords.items() if name in self._kernel.keywords},
        }

    def result(self, name: str, given: Tensor) -> Tensor:
        """In the reference's form. LSE is (B, Hq, Sq, 1)."""
        if name == "lse":
            lse = given.double() * (math.log(2) if self._kernel.lse_base == "2" else 1)
            given = self.queries.take(lse.T[..., None]) if self.queries.flat else lse[..., None]
        elif name in ("out", "dq", "dk", "dv"):
            given = (self.keys if name in ("dk", "dv") else self.queries).take(given)
        elif name == "dsink" and self._kernel.scaled_sinks:
            given = given.double() / self._case.softmax_scale
        return self.regrouped(name, given, back=True) if self._kernel.interleaved else given

    def regrouped(self, name: str, tensor: Any, *, back: bool = False) -> Any:
        """Between query heads that lie group by group, and heads that take turns."""
        axis, case = _HEAD_AXES.get(name), self._case
        if axis is None or tensor is None or tensor.shape[axis] == 1:
            return tensor
        split = (case.group, case.heads_kv) if back else (case.heads_kv, case.group)
        return tensor.unflatten(axis, split).transpose(axis, axis + 1).flatten(axis, axis + 1)

    def _bound(self, side: str) -> int | None:
        bound: int | None = getattr(self._case, f"window_{side}")
        return None if bound is None else bound + (self._kernel.exclusive_window in (side, "both"))

    def _sink_logits(self) -> Tensor | None:
        logits, scale = self._problem.sink_logits, self._case.softmax_scale
        if logits is None or not self._kernel.scaled_sinks:
            return logits
        if not scale:
            raise Unsupported("a scaled sink cannot be given with a scale of 0")
        return logits / scale

    def _keywords(self) -> dict[str, Any]:
        problem, case, named = self._problem, self._case, self._kernel.keywords
        mask, indices = problem.mask, problem.topk_indices
        if indices is not None and "topk_indices" not in named:
            mask = indices_to_mask(indices, case.max_k).repeat_interleave(case.group, 1)
        tensors = {
            "mask": mask,
            "topk_indices": indices,
            "bias": problem.bias,
            "sink_logits": self._sink_logits(),
            "alibi_slopes": problem.alibi_slopes,
        }
        return {
            **{name: _copy(each) for name, each in tensors.items()},
            "scale": case.softmax_scale,
            "causal": case.causal,
            "align": case.align or self._kernel.align,
            "window": (self._bound("left"), self._bound("right")),
            "sink_tokens": case.sink_tokens,
            "softcap": case.softcap,
            "dropout_p": case.dropout_p,
            "seed": case.seed,
            "num_splits": case.num_splits,
            "page_layout": case.page_layout,
            **self._lengths("q", self.queries),
            **self._lengths("k", self.keys),
            **self._pages(),
            **self._descales(),
        }

    def _lengths(self, side: str, storage: Storage) -> dict[str, Any]:
        varlen, lengths = self._case.varlen, storage.lengths
        cumulative = each = starts = None
        if varlen == "packed":
            cumulative = storage.int32(list(itertools.accumulate(lengths, initial=0)))
        if varlen != "none" or storage.paged:
            each = storage.int32(lengths)
        if varlen == "strided" and storage.flat:
            starts = storage.starts[:-1].clone()
        return {
            f"cu_seqlens_{side}": cumulative,
            f"seqlens_{side}": each,
            f"seq_starts_{side}": starts,
            f"max_seqlen_{side}": max(lengths),
        }

    def _pages(self) -> dict[str, Tensor | None]:
        keys, csr = self.keys, self._case.paging == "csr"
        return {
            "block_table": _copy(keys.block_table) if keys.paged and not csr else None,
            "kv_indptr": _copy(keys.page_indptr) if csr else None,
            "kv_indices": _copy(keys.page_indices) if csr else None,
            "kv_last_page_len": _copy(keys.last_page_len) if csr else None,
        }

    def _descales(self) -> dict[str, Tensor | None]:
        found: dict[str, Tensor | None] = {}
        for name in "qkv":
            descale, by_page = self._problem.descales.get(name), None
            if descale is not None and name != "q" and self._case.fp8_scale == "page":
                descale, by_page = torch.ones_like(descale), self.keys.put_page_descale(descale)
            found[f"{name}_descale"] = None if descale is None else _copy(descale[..., 0])
            found[f"{name}_page_descale"] = by_page
        return found


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
