"""A call of one dense sequence, repeated along the batch with a stride of 0."""

import torch

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import Observer
from attncheck.reference.features import spanning
from attncheck.reference.problem import Problem


class RepeatedCall(Call):
    """Its inputs take no more memory than the case's. Its results are those of the last copy."""

    def __init__(self, kernel: Kernel, problem: Problem, observer: Observer, copies: int) -> None:
        super().__init__(kernel, problem, observer)
        self._copies, repeated = copies, spanning(problem.case, "b")
        for name in self.tensors().keys() & {"q", "k", "v", "dout", "cp_seqlens_k", *repeated}:
            self.arguments[name] = self.arguments[name].expand(
                copies, *self.arguments[name].shape[1:]
            )
        # Any other gradient is a sum over all the copies.
        judged = ("out", "lse", "max_logit", "dq", "dk", "dv", *["dbias"] * ("bias" in repeated))
        self.parts = dict.fromkeys(judged, (slice(copies - 1, copies),))

    def forms(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        forms = super().forms().items()
        return {name: ((self._copies, *shape[1:]), dtype) for name, (shape, dtype) in forms}
