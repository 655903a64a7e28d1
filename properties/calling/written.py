"""What a call writes into its arguments: new tokens in the cache, and the output in a buffer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attncheck.properties.calling.arguments import Translation
from attncheck.reference.features.storage.append import new_slots
from attncheck.reference.problem import Problem
from attncheck.reference.quantisation import packing
from attncheck.reference.wording import count

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Written:
    """Made before a call. Afterwards it reads the results and puts back what lay there.

    The arguments are then as they were, unless the kernel wrote something that it should not have.
    """

    def __init__(
        self, problem: Problem, translation: Translation, arguments: Mapping[str, Tensor]
    ) -> None:
        self._problem, self._operands, case = problem, translation.operands, problem.case
        self._keys = translation.keys
        names = [x for x in "kv" if case.append and x in arguments]
        for name in [x for x in names if x in case.records and case.records[x].tokens == 1]:
            names += [x for x in (f"{name}_scales", f"{name}_zero_points") if x in arguments]
        self._parts = {name: self._part(name, arguments[name]) for name in names}
        if case.out_buffer != "none":
            self._parts["out"] = (*map(slice, arguments["out"].shape),)
        self._tensors = {name: arguments[name][part] for name, part in self._parts.items()}
        self._before = {name: _bits(each).clone() for name, each in self._tensors.items()}

    def _part(self, name: str, tensor: Tensor) -> tuple[slice, ...]:
        """Return the case's part. A trial may add pages before it, or rows after it."""
        first = self._operands.tensors[name]
        assert first is not None
        if self._keys.paged and name in self._operands.placed:
            return (slice(len(tensor) - len(first), len(tensor)),)
        return (*map(slice, first.shape),)

    def writable(self) -> dict[str, tuple[tuple[slice, ...], Tensor]]:
        """Return a part of each argument, and bools for where in it the kernel may write."""
        is_new = new_slots(self._problem)
        return {
            name: (
                part,
                is_new.new_ones(1) if name == "out" else self._laid_out(name, is_new).bool(),
            )
            for name, part in self._parts.items()
        }

    def collected(self) -> dict[str, Tensor]:
        """Return a copy of the buffer as `out`, and the cache in the reference's form."""
        after = {name: _bits(each).clone().view(each.dtype) for name, each in self._tensors.items()}
        for name, (_, slots) in self.writable().items():
            _bits(self._tensors[name]).copy_(self._before[name].where(slots, _bits(after[name])))
        caches = {f"{x}_cache": self._real(x, after) for x in "kv" if x in after}
        return caches | ({"out": after["out"]} if "out" in after else {})

    def stray(self) -> tuple[str, str] | None:
        """Once it is `collected`, name a result whose other slots changed, and say which did."""
        case = self._problem.case
        for name, tensor in self._tensors.items():
            if not (changed := (_bits(tensor) != self._before[name]).any(-1, keepdim=True)).any():
                continue
            numbers = torch.arange(1, case.batch * case.max_k + 1, device=tensor.device).int()
            owners = self._laid_out(name, numbers.view(case.batch, 1, -1, 1)).expand_as(changed)
            index = (*changed.nonzero()[0].tolist(),)
            sequence, key = divmod(int(owners[index]) - 1, case.max_k)
            holds = f"holds the old key {key} of sequence {sequence}"
            if sequence < 0 or key >= case.lengths_k[sequence]:
                holds = "belongs to no token"
            rows = count(int(changed.sum()), "row")
            where = f"{rows} changed. The first is at index {index[:-1]}, which {holds}."
            return f"{name[0]}_cache", f"The kernel wrote to {name} outside the new slots.\n{where}"
        return None

    def _laid_out(self, name: str, by_key: Tensor) -> Tensor:
        """Return (batch, 1, keys, 1) so that it broadcasts to that argument, with 0 in any gaps."""
        if name in self._operands.dense_scales:
            return self._keys.own(by_key)
        return self._keys.put(by_key.int(), "contiguous", zero_gaps=True)

    def _real(self, name: str, after: Mapping[str, Tensor]) -> Tensor:
        problem, stored = self._problem, self._keys.take(after[name])
        if record := problem.case.records.get(name):
            blocks = [*problem.blocks_of(name)]
            for n, keyword in enumerate((f"{name}_scales", f"{name}_zero_points")):
                if keyword in after:
                    is_dense = keyword in self._operands.dense_scales
                    blocks[n] = (self._keys.among_all if is_dense else self._keys.take)(
                        after[keyword]
                    )
            stored = packing.unpacked(record, stored, problem[name].shape[3], *blocks)
        return problem.descaled(name, stored.float().double() if not record else stored)


def bits_dtype(tensor: Tensor) -> torch.dtype:
    return _INTEGERS[tensor.element_size()]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(bits_dtype(tensor))
