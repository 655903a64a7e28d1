"""Q, K, V and the tensors that go with their tokens, as a kernel gets them."""

from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.properties.calling.layouts import JUNK, junk_like, nan_byte
from attncheck.properties.calling.storage import Storage
from attncheck.reference.features.results.fp8_backward import in_fp8
from attncheck.reference.features.storage.append import new_slots
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem
from attncheck.reference.quantisation import packing


class Placed(NamedTuple):
    """Where a tensor's tokens lie."""

    storage: Storage
    layout: str


class Operands:
    """`tensors` has them by keyword, with None for a V that K holds and for a missing dO."""

    def __init__(
        self, problem: Problem, queries: Storage, keys: Storage, outputs: Storage, poisoned: bool
    ) -> None:
        self._problem, self._poisoned, case = problem, poisoned, problem.case
        self.tensors: dict[str, Tensor | None] = dict.fromkeys(("q", "k", "v", "dout"))
        self.placed: dict[str, Placed] = {}
        #: The scales that are not placed, each with its operand's storage and its block's tokens.
        self.dense_scales: dict[str, tuple[Storage, int | None]] = {}
        for name in "qkv"[: 3 - case.shared_kv]:
            storage = queries if name == "q" else keys
            self._put(name, self._stored(name), storage, getattr(case, f"layout_{name}"))
            self._put_scales(name, storage)
        if problem.dout is not None:
            self._put("dout", problem.dout, outputs, case.layout_do)
        for name in "kv" if case.append else ():
            self._put(f"{name}_new", self._new(name), queries, "contiguous")
        if case.out_buffer != "none":
            dtype = FORMATS[case.format_of("out")].dtype
            shape = (case.batch, case.heads_q, case.max_q, case.value_dim * dtype.itemsize)
            nans = problem.q.new_full(shape, nan_byte(dtype), dtype=torch.uint8).view(dtype)
            self._put("out", nans, outputs, case.out_buffer)

    def with_dout_in(self, dtype: torch.dtype) -> None:
        """Store dO anew, in FP8 or in the dtype of an output that is wider than the inputs."""
        dout, case = self._problem["dout"], self._problem.case
        self._put(
            "dout",
            in_fp8(case, dout) if dtype.itemsize == 1 else dout.to(dtype),
            *self.placed["dout"],
        )

    def _put(self, name: str, dense: Tensor, storage: Storage, layout: str) -> None:
        self.tensors[name] = storage.put(dense, layout, zero_gaps=name == "dout")
        self.placed[name] = Placed(storage, layout)

    def _stored(self, name: str) -> Tensor:
        problem, case = self._problem, self._problem.case
        if name == "q" and case.rotary != "none":
            return problem.unturned("q")
        stored = problem[name]
        if record := case.records.get(name):
            stored = packing.packed(record, stored.double(), *problem.blocks_of(name))
        if name == "q" or not case.append:
            return stored
        # The new tokens' slots hold what an earlier request left there.
        values = stored.view(torch.uint8) if stored.element_size() == 1 else stored
        stale = junk_like(values, [1])
        if self._poisoned:
            stale.fill_(nan_byte(stored.dtype) if stored.element_size() == 1 else torch.nan)
        values = torch.where(new_slots(problem), stale, values)
        if record and record.tail:  # its scales are given, as those of other formats are
            codes = packing.code_bytes(record, problem[name].shape[3] - record.tail)
            values[..., codes : -2 * record.tail] = stored[..., codes : -2 * record.tail]
        return values.view(stored.dtype)

    def _new(self, name: str) -> Tensor:
        problem = self._problem
        if name == "v" and problem.case.shared_kv:
            return self._new("k")[..., : problem.case.value_dim]
        return problem.unturned(name).where(problem.new_keys()[1][:, None, :, None], -JUNK)

    def _put_scales(self, name: str, storage: Storage) -> None:
        if not (record := self._problem.case.records.get(name)) or record.tail:
            return
        for keyword in (f"{name}_scales", f"{name}_zero_points"):
            if (blocks := getattr(self._problem, keyword)) is not None:
                self.tensors[keyword] = storage.put_scales(blocks, record.tokens)
                if storage.holds_scales(record.tokens):
                    self.placed[keyword] = Placed(storage, "contiguous")
                else:
                    self.dense_scales[keyword] = storage, record.tokens
