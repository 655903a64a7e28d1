"""A call with spare room, as a server pads it so that one CUDA graph serves many requests."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.layouts import junk_like, lay_out, nan_byte
from attncheck.properties.calling.storage import Storage
from attncheck.properties.observer import Observer
from attncheck.reference.features import spanning
from attncheck.reference.problem import INPUTS, Problem
from attncheck.reference.tensors import GRADIENT_NAMES, RESULTS


class PaddedCall(Call):
    """Its results are the real rows. The kernel may return the spare ones too, or leave them out.

    Spare tokens hold junk, or NaN if it is `poisoned`. Their dO is 0, as a loss would leave it.
    """

    def __init__(
        self, kernel: Kernel, problem: Problem, observer: Observer, *, poisoned: bool = False
    ) -> None:
        super().__init__(kernel, problem, observer)
        self._poisoned, self._real = poisoned, super().forms()
        shapes = {name: shape for name, (shape, _) in self._real.items()}
        shapes |= {
            GRADIENT_NAMES[x]: y.shape for x, y in self.tensors().items() if x in GRADIENT_NAMES
        }
        # To such a kernel a spare query may be an empty row, which spoils every sum over it.
        judged = shapes if kernel.empty_rows else [x for x in shapes if RESULTS[x].side == "q"]
        self.parts = {name: tuple(map(slice, shapes[name])) for name in judged}

    def add_tokens(self, side: str, count: int) -> None:
        """Lengthen the buffers of the queries or of the keys, which must not be paged."""
        self._grow_operands(side, count, along_tokens=True)
        for name, (storage, tokens) in self.translation.operands.dense_scales.items():
            if storage is self._storage(side) and tokens and not storage.flat:
                blocks = -(-(max(storage.lengths) + count) // tokens)
                self._append(name, blocks - self.arguments[name].shape[2], 1, axis=2)
        for name in ("rotary_cos", "rotary_sin"):
            self._append(name, count, 0)

    def add_sequences(self, count: int, keys: int) -> None:
        """Add sequences with 0 or 1 keys. They have no query unless all must have as many."""
        case = self.problem.case
        has_lengths = self.translation.queries.flat or "seqlens_q" in self.tensors()
        for side, length in (("q", 0 if has_lengths else case.max_q), ("k", keys)):
            storage = self._storage(side)
            if not (storage.flat or storage.paged):
                self._grow_operands(side, count, along_tokens=False)
            self._append(f"seqlens_{side}", count, length)
            self._count_on(f"cu_seqlens_{side}", count, length)
            if storage.flat:
                self._append(f"seq_starts_{side}", count, len(self.arguments[side]))
        if (pages := self.translation.keys).paged:
            self._append("block_table", count, pages.spare_page)
            self._append("kv_indices", count * keys, pages.spare_page)
            self._append("kv_last_page_len", count, keys or case.page_size)
            self._count_on("kv_indptr", count, keys)
        for name in self.tensors().keys() & {"q_descale", "k_descale", "v_descale"}:
            self._append(name, count, self.arguments[name][-1])  # one for all may stay so
        for name in spanning(case, "b"):
            self._append(name, count, INPUTS[name].spare if name in INPUTS else 0)
        if case.cp_world_size == 1:
            self._append("cp_seqlens_k", count, keys)
        for name in self.translation.operands.dense_scales:
            self._append(name, count, 1)

    def add_pages(self, count: int) -> None:
        """Widen the block table or lengthen the list of pages, with a page that none uses."""
        page = self.translation.keys.spare_page
        self._append("block_table", count, page, axis=1)
        self._append("kv_indices", count, page)

    def raise_longest(self, side: str, count: int) -> None:
        if (name := f"max_seqlen_{side}") in self.arguments:
            self.arguments[name] += count

    def forms(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        q, queries = self.arguments["q"], self.translation.queries
        heads, tokens = q.shape[queries.head_axis], q.shape[queries.token_axis]
        out = [*q.shape[:-1], self.problem.case.value_dim]
        out[self.translation.outputs.head_axis] = heads
        out[self.translation.outputs.token_axis] = tokens
        return self._forms_with(
            (*out,), (heads, tokens) if queries.flat else (len(q), heads, tokens)
        )

    def _require(self, name: str, got: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Accept any shape that holds the real rows."""
        real = self._real[name][0]
        if isinstance(got, Tensor) and got.dim() == len(real):
            holds_them = all(size >= least for size, least in zip(got.shape, real, strict=True))
            shape = (*got.shape,) if holds_them else shape
        super()._require(name, got, shape, dtype)

    def _dout(self) -> Tensor:
        dout, shape = super()._dout(), self.given["out"].shape
        if dout.shape == shape:
            return dout
        fitted, real = dout.new_zeros(shape), tuple(map(slice, self._real["out"][0]))
        fitted[real] = dout[real]
        return fitted

    def _storage(self, side: str) -> Storage:
        return self.translation.queries if side == "q" else self.translation.keys

    def _grow_operands(self, side: str, count: int, *, along_tokens: bool) -> None:
        for name, (storage, layout) in self.translation.operands.placed.items():
            if (storage is self.translation.keys) != (side == "k"):
                continue
            axis = storage.token_axis * along_tokens
            dtype = (tensor := self.arguments[name]).dtype
            values = tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor
            spare = junk_like(values, _resized(values, axis, count))
            if name == "dout":
                spare.zero_()
            elif self._poisoned:
                spare.fill_(nan_byte(dtype) if dtype.itemsize == 1 else torch.nan)
            axes = {"head_axis": storage.head_axis, "token_axis": storage.token_axis}
            laid = lay_out(torch.cat([values, spare], axis), layout, **axes)
            self.arguments[name] = laid.view(dtype) if dtype.itemsize == 1 else laid

    def _append(self, name: str, count: int, value: Tensor | float, axis: int = 0) -> None:
        if (tensor := self.tensors().get(name)) is not None:
            spare = tensor.new_empty(_resized(tensor, axis, count))
            spare[...] = value
            self.arguments[name] = torch.cat([tensor, spare], axis)

    def _count_on(self, name: str, count: int, step: int) -> None:
        """Continue a list of running totals."""
        if (totals := self.tensors().get(name)) is not None:
            steps = torch.arange(1, count + 1, dtype=totals.dtype, device=totals.device)
            self._append(name, count, totals[-1] + steps * step)


def _resized(tensor: Tensor, axis: int, size: int) -> tuple[int, ...]:
    return (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
