"""One call of a kernel, forward and backward, with its results in the reference's form."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import DIFFERENTIABLE, Kernel
from attncheck.properties.storage import Storage
from attncheck.reference.errors import Unsupported, brief
from attncheck.reference.formats import FORMATS
from attncheck.reference.masks import indices_to_mask
from attncheck.reference.problem import Problem

_GRADIENT_NAMES = {"q": "dq", "k": "dk", "v": "dv", "bias": "dbias", "sink_logits": "dsink"}
# How torch refuses a tensor that needs a gradient, as `.numpy()` and `out=` do ...
_FORWARD_ONLY = ("requires grad",)
# ... and how it says that an operator has no backward pass, or lacks a dtype, which is a fault.
_NO_BACKWARD = ("derivative for", "no autograd formula", "must implement")
_MISSING_DTYPE = "not implemented for '"

# What is entered around each call, forward and backward, so that a worker can time it.
WATCH: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "watch", default=nullcontext
)


class Malformed(Exception):
    """A result has the wrong type, shape, dtype or device."""

    def __init__(self, kind: str, tensor: str, message: str) -> None:
        super().__init__(message)
        self.kind, self.tensor = kind, tensor


class Call:
    """The kernel gets copies of everything, so that it cannot change what the reference reads."""

    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self._kernel, self._problem, self._case = kernel, problem, problem.case
        self._device = problem.q.device
        self._queries = Storage(self._case, "q", kernel.layout, self._device)
        self._keys = Storage(self._case, "k", kernel.layout, self._device)
        #: Results that the case could have had and the kernel did not give, each with the reason.
        self.unchecked: dict[str, str] = {}
        self.in_backward = False

    def run(self, *, backward: bool = True) -> dict[str, Tensor]:
        """out, and lse and gradients where the kernel has them. LSE is (B, Hq, Sq, 1)."""
        with WATCH.get()():
            return self._run_as_far_as_it_goes(backward)

    def _run_as_far_as_it_goes(self, backward: bool) -> dict[str, Tensor]:
        declared = self._kernel.gradients
        wanted = () if self._problem.dout is None else DIFFERENTIABLE
        try:
            return self._run(wanted if declared is None or not wanted else declared, backward)
        except (RuntimeError, TypeError) as error:
            refused = any(phrase in str(error) for phrase in _FORWARD_ONLY)
            if declared is not None or not wanted or self.in_backward or not refused:
                raise
        self.unchecked["gradients"] = "the kernel refuses inputs that require them"
        return self._run((), backward)

    def _run(self, differentiable: tuple[str, ...], backward: bool) -> dict[str, Tensor]:
        problem, case = self._problem, self._case
        values = self._keywords()
        values["q"] = self._queries.put(problem.q, case.layout_q)
        values["k"] = self._keys.put(problem.k, case.layout_k)
        values["v"] = None if case.shared_kv else self._keys.put(problem.v, case.layout_v)
        leaves = {}
        for name in differentiable:
            if values[name] is not None:
                leaves[name] = values[name] = values[name].detach().requires_grad_()
        with torch.enable_grad():
            if case.shared_kv:
                values["v"] = values["k"][..., : case.value_dim]
            named = {name: values[name] for name in self._kernel.keywords}
            out, lse = self._unpack(self._kernel(values["q"], values["k"], values["v"], **named))

        results = {"out": self._queries.take(out.detach())}
        if lse is not None:
            results["lse"] = self._take_lse(lse.detach())
        else:
            self.unchecked["lse"] = "the kernel did not return it"
        if leaves and backward and out.requires_grad:
            results |= self._gradients(out, leaves)
        elif leaves and backward and self._kernel.gradients:
            message = "the kernel declares gradients, but its output is not differentiable"
            raise Malformed("shape", "out", message)
        elif leaves:
            self.unchecked["gradients"] = "the output is not differentiable"
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # so that a fault is raised for this call
        return results

    def _gradients(self, out: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        assert self._problem.dout is not None
        dout = self._queries.put(self._problem.dout, self._case.layout_do, zero_gaps=True)
        self.in_backward = True
        try:
            gradients = torch.autograd.grad(out, list(leaves.values()), dout, allow_unused=True)
        except (Unsupported, RuntimeError) as error:
            if not isinstance(error, Unsupported) and not self._means_no_backward(error):
                raise
            self.unchecked["gradients"] = (
                f"backward raised {type(error).__name__}({brief(str(error))})"
            )
            return {}
        storages = {"q": self._queries, "k": self._keys, "v": self._keys}
        results = {}
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            if gradient is None:
                if name not in storages and self._kernel.gradients is None:
                    # Many kernels treat a bias or a sink as a constant.
                    self.unchecked[_GRADIENT_NAMES[name]] = "the kernel did not give it"
                    continue
                gradient = torch.zeros_like(leaf)
            taken = storages[name].take(gradient) if name in storages else gradient
            results[_GRADIENT_NAMES[name]] = taken
        return results

    def _means_no_backward(self, error: RuntimeError) -> bool:
        if self._kernel.gradients is not None or _MISSING_DTYPE in str(error):
            return False
        return isinstance(error, NotImplementedError) or any(x in str(error) for x in _NO_BACKWARD)

    def _keywords(self) -> dict[str, Any]:
        problem, case, named = self._problem, self._case, self._kernel.keywords
        mask, indices = problem.mask, problem.topk_indices
        if indices is not None and "topk_indices" not in named:
            mask = indices_to_mask(indices, case.max_k).repeat_interleave(case.group, 1)
        tensors = {
            "mask": mask,
            "topk_indices": indices,
            "bias": problem.bias,
            "sink_logits": problem.sink_logits,
            "alibi_slopes": problem.alibi_slopes,
        }
        return {
            **{name: _copy(each) for name, each in tensors.items()},
            "scale": case.softmax_scale,
            "causal": case.causal,
            "align": case.align or self._kernel.align,
            "window": (case.window_left, case.window_right),
            "sink_tokens": case.sink_tokens,
            "softcap": case.softcap,
            "dropout_p": case.dropout_p,
            "seed": case.seed,
            "num_splits": case.num_splits,
            "page_layout": case.page_layout,
            **self._lengths("q", self._queries),
            **self._lengths("k", self._keys),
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
        keys, csr = self._keys, self._case.paging == "csr"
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
                descale, by_page = torch.ones_like(descale), self._keys.put_page_descale(descale)
            found[f"{name}_descale"] = None if descale is None else _copy(descale[..., 0])
            found[f"{name}_page_descale"] = by_page
        return found

    def _unpack(self, returned: Any) -> tuple[Tensor, Tensor | None]:
        case, lse = self._case, None
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned, lse = returned
        shape = self._queries.shape(case.heads_q, case.value_dim)
        self._require("out", returned, shape, FORMATS[case.dtype].dtype)
        if lse is not None:
            dense = (case.batch, case.heads_q, case.max_q)
            flat = (case.heads_q, shape[0])
            self._require("lse", lse, flat if self._queries.flat else dense, torch.float32)
        return returned, lse

    def _require(self, name: str, got: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if not isinstance(got, Tensor):
            what = f"{len(got)} values" if isinstance(got, tuple | list) else brief(got)
            raise Malformed("shape", name, f"expected out or (out, lse) as tensors, got {what}")
        if got.shape != shape:
            raise Malformed("shape", name, f"{name} has shape {tuple(got.shape)}, expected {shape}")
        if got.dtype != dtype:
            raise Malformed("dtype", name, f"{name} has dtype {got.dtype}, expected {dtype}")
        if got.device != self._device:
            raise Malformed("dtype", name, f"{name} is on {got.device}, expected {self._device}")

    def _take_lse(self, lse: Tensor) -> Tensor:
        lse = lse.double() * (math.log(2) if self._kernel.lse_base == "2" else 1)
        return self._queries.take(lse.T[..., None]) if self._queries.flat else lse[..., None]


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
