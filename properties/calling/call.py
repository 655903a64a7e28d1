"""One call of a kernel, forward and backward, with its results in the reference's form."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.containment import contained
from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.arguments import Translation, v_width
from attncheck.properties.calling.written import Written
from attncheck.properties.observer import Observer
from attncheck.reference.errors import Unsupported, brief, unknown
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem
from attncheck.reference.tensors import DIFFERENTIABLE, GRADIENT_NAMES, RESULTS, ROW_STATISTICS

# How torch refuses a tensor that needs a gradient, as `.numpy()` and `out=` do ...
_FORWARD_ONLY = ("requires grad",)
# ... and how it says that an operator has no backward pass, or lacks a dtype, which is a fault.
_NO_BACKWARD = ("derivative for", "no autograd formula", "must implement")
_MISSING_DTYPE = "not implemented for '"


def means_no_backward(error: RuntimeError) -> bool:
    is_said = isinstance(error, NotImplementedError) or any(x in str(error) for x in _NO_BACKWARD)
    return is_said and _MISSING_DTYPE not in str(error)


class Malformed(Exception):
    """A result has the wrong type, shape, dtype or device, or was written to the wrong place."""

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
        #: If it repeats rows of another call: their sequence and first query there, and its own.
        self.counterpart: tuple[int, int, int] | None = None
        self.in_backward = False
        self.has_raised = False  # in its last pass
        self.reads_dropout = False
        self.leaves: dict[str, Tensor] = {}  # the arguments whose gradients are asked for
        self._written: Written | None = None  # until it is read
        self._caches: dict[str, Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}

    def run(self, *, backward: bool = True) -> dict[str, Tensor]:
        self.forward()
        if backward:
            self.backward()
        return self.results()

    def results(self) -> dict[str, Tensor]:
        """Return out, and lse and gradients where the kernel has them, in the reference's form."""
        self._collect()
        given = {name: each.detach() for name, each in self.given.items()}
        if self.parts is not None:
            given = {x: each[self.parts[x]] for x, each in given.items() if x in self.parts}
        return {name: self.translation.result(name, x) for name, x in given.items()} | self._caches

    def watch_writes(self) -> None:
        """Note what the cache and the output's buffer hold before the kernel runs."""
        case = self.problem.case
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if (case.append or case.out_buffer != "none") and not is_capturing:
            self._written = Written(self.problem, self.translation, self.tensors())

    def _collect(self) -> None:
        if (written := self._written) is None:
            return
        self._written, self._caches = None, written.collected()
        if "out" in self._caches:
            self.given = self.given | {"out": self._caches.pop("out")}
        if stray := written.stray():
            raise Malformed("overwrite", *stray)

    @property
    def gives_gradients(self) -> bool:
        """Whether the kernel gets dO with its inputs, and returns the gradients itself."""
        return self.problem.case.fp8_backward and self.arguments["dout"] is not None

    def forward(self) -> None:
        declared = self._kernel.gradients
        wanted = () if self.arguments["dout"] is None or self.gives_gradients else DIFFERENTIABLE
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
        q, k, v, dout = (values.pop(name) for name in ("q", "k", "v", "dout"))
        values.pop("dlse", None)
        if "dout" in self._kernel.keywords:
            values["dout"] = dout if self.gives_gradients else None
        self._collect()
        self.watch_writes()
        with self._passing(), torch.enable_grad():
            v = k[..., : v_width(case)] if case.shared_kv else v
            returned = self._kernel(q, k, v, **values)
        self.given = self._unpack(returned)
        if "lse" not in self.given:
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
        return self._kernel.gradients is None and means_no_backward(error)

    def forms(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype that each result which the kernel returns should have."""
        case, queries = self.problem.case, self.translation.queries
        out = self.translation.outputs.shape(case.heads_q, case.value_dim)
        lse = (case.heads_q, out[0]) if queries.flat else (case.batch, case.heads_q, case.max_q)
        return self._forms_with(out, lse)

    def _forms_with(
        self, out: tuple[int, ...], lse: tuple[int, ...]
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        case = self.problem.case
        forms = {"out": (out, FORMATS[case.format_of("out")].dtype), "lse": (lse, torch.float32)}
        forms |= {"max_logit": forms["lse"]} if case.max_logit else {}
        for name in (x for x in "qkv" if self.gives_gradients and x in self.tensors()):
            forms[GRADIENT_NAMES[name]] = (*self.arguments[name].shape,), FORMATS[case.dtype].dtype
        return forms

    def _unpack(self, returned: Any) -> dict[str, Tensor]:
        """Return the results by name. They come as out, as a tuple in order, or as a mapping."""
        forms, found = self.forms(), {"out": returned}
        if isinstance(returned, Mapping):
            found = {"out": None, **returned}
            if strays := [x for x in found if x not in RESULTS]:
                raise Malformed("shape", "out", str(unknown("result", str(strays[0]), RESULTS)))
        elif isinstance(returned, tuple | list) and 2 <= len(returned) <= 2 + (
            "max_logit" in forms
        ):
            found = dict(zip(("out", *ROW_STATISTICS), returned, strict=False))
        if (buffer := self.arguments.get("out")) is not None:
            found["out"] = buffer
        for name, form in forms.items():
            if found.get(name) is None and name not in ("out", "lse"):
                raise Malformed("shape", name, f"the kernel did not return {name}")
            if name != "lse" or found.get(name) is not None:
                self._require(name, found[name], *form)
        return {name: found[name] for name in forms if found.get(name) is not None}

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
