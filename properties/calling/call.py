"""One call of a kernel, forward and backward, with its results in the reference's form."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.containment import contained
from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.arguments import Translation
from attncheck.properties.observer import Observer
from attncheck.reference.errors import Unsupported, brief
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import DIFFERENTIABLE, GRADIENT_NAMES

# How torch refuses a tensor that needs a gradient, as `.numpy()` and `out=` do ...
_FORWARD_ONLY = ("requires grad",)
# ... and how it says that an operator has no backward pass, or lacks a dtype, which is a fault.
_NO_BACKWARD = ("derivative for", "no autograd formula", "must implement")
_MISSING_DTYPE = "not implemented for '"


class Malformed(Exception):
    """A result has the wrong type, shape, dtype or device."""

    def __init__(self, kind: str, tensor: str, message: str) -> None:
        super().__init__(message)
        self.kind, self.tensor = kind, tensor


class Call:
    """Its `arguments` may be changed, or moved to other memory, before it is made."""

    def __init__(
        self, kernel: Kernel, problem: Problem, observer: Observer, *, poisoned: bool = False
    ) -> None:
        self._observer = observer
        self._kernel, self._device, self.problem = kernel, problem.q.device, problem
        self.translation = Translation(kernel, problem, poisoned=poisoned)
        self.arguments = self.translation.arguments()
        if problem.dlse is not None:
            self.arguments["dlse"] = self.translation.dlse(self.forms()["lse"][0], problem.dlse)
        #: What is entered around each pass.
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self.given: dict[str, Tensor] = {}  # the results as the kernel gave them
        #: Results that the case could have had and the kernel did not give, each with the reason.
        self.unchecked: dict[str, str] = {}
        #: If it is larger than its case: the results to judge, and the case's part of each.
        self.parts: dict[str, tuple[slice, ...]] | None = None
        self.in_backward = False
        self.has_raised = False  # in its last pass
        self.reads_dropout = False
        self.leaves: dict[str, Tensor] = {}  # the arguments whose gradients are asked for

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}

    def run(self, *, backward: bool = True) -> dict[str, Tensor]:
        self.forward()
        if backward:
            self.backward()
        return self.results()

    def results(self) -> dict[str, Tensor]:
        """Return out, and lse and gradients where the kernel has them, in the reference's form."""
        given = {name: each.detach() for name, each in self.given.items()}
        if self.parts is not None:
            given = {x: each[self.parts[x]] for x, each in given.items() if x in self.parts}
        return {name: self.translation.result(name, each) for name, each in given.items()}

    def forward(self) -> None:
        declared = self._kernel.gradients
        wanted = () if self.arguments["dout"] is None else DIFFERENTIABLE
        try:
            return self._forward(wanted if declared is None or not wanted else declared)
        except (RuntimeError, TypeError) as error:
            refused = any(phrase in str(error) for phrase in _FORWARD_ONLY)
            if declared is not None or not wanted or not refused:
                raise
        self.unchecked["gradients"] = "the kernel refuses inputs that require them"
        self._forward(())

    def _forward(self, differentiable: tuple[str, ...]) -> None:
        case, values, self.in_backward = self.problem.case, dict(self.arguments), False
        present = (name for name in differentiable if values.get(name) is not None)
        self.leaves = {name: values[name].detach().requires_grad_() for name in present}
        values |= self.leaves
        q, k, v, _ = (values.pop(name) for name in ("q", "k", "v", "dout"))
        values.pop("dlse", None)
        with self._passing(), torch.enable_grad():
            v = k[..., : case.value_dim] if case.shared_kv else v
            returned = self._kernel(q, k, v, **values)
        out, lse = self._unpack(returned)
        self.given = {"out": out} if lse is None else {"out": out, "lse": lse}
        if lse is None:
            self.unchecked["lse"] = "the kernel did not return it"

    def backward(self) -> None:
        out, leaves = self.given["out"], self.leaves
        if leaves and not out.requires_grad:
            if self._kernel.gradients:
                message = "the kernel declares gradients, but its output is not differentiable"
                raise Malformed("shape", "out", message)
            self.unchecked["gradients"] = "the output is not differentiable"
        if not (leaves and out.requires_grad):
            return
        dout = self._dout()
        outputs, given = [out], [dout]
        if (
            (lse := self.given.get("lse")) is not None
            and lse.requires_grad
            and "dlse" in self.arguments
        ):
            outputs, given = [out, lse], [dout, self.arguments["dlse"]]
        self.in_backward = True
        try:
            with self._passing():
                inputs = [*leaves.values()]
                gradients = torch.autograd.grad(outputs, inputs, given, allow_unused=True)
        except (Unsupported, RuntimeError) as error:
            if not isinstance(error, Unsupported) and not self._means_no_backward(error):
                raise
            raised = f"{type(error).__name__}({brief(str(error))})"
            self.unchecked["gradients"] = f"backward raised {raised}"
            return
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            if gradient is None and name not in "qkv" and self._kernel.gradients is None:
                # Many kernels treat a bias or a sink as a constant.
                self.unchecked[GRADIENT_NAMES[name]] = "the kernel did not give it"
            else:
                absent = gradient is None
                self.given[GRADIENT_NAMES[name]] = torch.zeros_like(leaf) if absent else gradient

    def _dout(self) -> Tensor:
        return self.tensors()["dout"]

    @contextmanager
    def _passing(self) -> Iterator[None]:
        self._observer.on_pass(self, "backward" if self.in_backward else "forward")
        with self._observer.around_pass():
            self.has_raised = True
            with self.around(), contained():
                yield
            self.has_raised = False
            waits = self._device.type == "cuda" and self._observer.waits
            if waits and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self._device)

    def _means_no_backward(self, error: RuntimeError) -> bool:
        if self._kernel.gradients is not None or _MISSING_DTYPE in str(error):
            return False
        return isinstance(error, NotImplementedError) or any(x in str(error) for x in _NO_BACKWARD)

    def forms(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype that out and LSE should have."""
        case, queries = self.problem.case, self.translation.queries
        out = queries.shape(case.heads_q, case.value_dim)
        lse = (case.heads_q, out[0]) if queries.flat else (case.batch, case.heads_q, case.max_q)
        return {"out": (out, FORMATS[case.dtype].dtype), "lse": (lse, torch.float32)}

    def _unpack(self, returned: Any) -> tuple[Tensor, Tensor | None]:
        forms, lse = self.forms(), None
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned, lse = returned
        self._require("out", returned, *forms["out"])
        if lse is not None:
            self._require("lse", lse, *forms["lse"])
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
