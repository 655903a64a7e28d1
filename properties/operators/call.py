"""One call of an operator's kernel, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.containment import contained
from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Malformed, means_no_backward
from attncheck.properties.calling.layouts import lay_out
from attncheck.properties.observer import Observer
from attncheck.properties.selection import members
from attncheck.reference.errors import Unsupported, brief
from attncheck.reference.family import FAMILIES
from attncheck.reference.operators.operator import Overwritten, Tensors
from attncheck.reference.operators.simulation import Problem


class Call:
    """It has its own copy of every tensor, so a kernel that writes to one spoils no other call."""

    def __init__(self, kernel: Kernel, problem: Problem, observer: Observer) -> None:
        self._kernel, self.problem, self._observer = kernel, problem, observer
        operator, case = problem.operator, problem.case
        contract = FAMILIES[kernel.op].contract
        assert contract is not None
        self.operands, every = contract.operands, operator.arguments(case, problem.inputs)
        self.before = {x: every[x] for x in (*self.operands, *sorted(kernel.keywords))}
        self.arguments = {name: self._copy(name, each) for name, each in self.before.items()}
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self.works_in_place = "inputs" in members(kernel.exempt)
        self.unchecked: dict[str, str] = {}
        #: The gradients that its results were given, in the kernel's layout.
        self.upstream: Tensors = {}

    def _copy(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        strides = self.problem.case.strides if name in self.problem.operator.strided else None
        if strides in (None, "contiguous"):
            return value.clone(memory_format=torch.contiguous_format)
        first = max(value.dim() - 3, 0)
        return lay_out(value, strides, head_axis=first, token_axis=first + 1)

    def run(self, wanted: tuple[str, ...] | None = None) -> Tensors:
        """Return the results in the reference's layout, with the gradients of the wanted inputs."""
        problem, declared = self.problem, self._kernel.gradients
        names = {
            x: y
            for x, y in problem.gradients.items()
            if all(each is None or y in each for each in (declared, wanted))
        }
        leaves = {x: self.arguments[x].detach().requires_grad_() for x in names.values()}
        given = self.arguments | leaves
        if self.works_in_place:  # autograd allows that on neither a leaf nor a view
            with torch.enable_grad():
                given |= {
                    x: y.new_empty_strided(y.shape, y.stride()).copy_(y) for x, y in leaves.items()
                }
        operands = [given.pop(name) for name in self.operands]
        with self._passing(), torch.enable_grad():
            returned = self._kernel(*operands, **given)
        results = self._unpacked(returned)
        gradients = self._gradients(results, leaves) if leaves else {}
        found = {x: (x, each) for x, each in results.items()}
        found |= {x: (of, gradients[of]) for x, of in names.items() if of in gradients}
        gathered = problem.operator.gathered
        return {
            x: gathered(problem.case, y, each.detach()).clone() for x, (y, each) in found.items()
        }

    def changed_input(self) -> str | None:
        """Return the name of a tensor that the kernel has written to, and should not have."""
        for name, each in self.arguments.items():
            is_watched = isinstance(each, Tensor) and name not in self.problem.operator.updated
            if is_watched and not torch.equal(each, self.before[name]):
                return name
        return None

    def _unpacked(self, returned: object) -> Tensors:
        operator, case = self.problem.operator, self.problem.case
        shapes = operator.shapes(case)
        listed = [*returned] if isinstance(returned, tuple | list) else [returned]
        if not 0 < len(listed) <= len(shapes):
            raise Malformed(
                "shape", "out", f"expected {', '.join(shapes)}, got {len(listed)} results"
            )
        try:
            results: dict[str, Any] = dict(zip(shapes, listed, strict=False))
            results |= operator.collected(case, self.before, self.arguments)
        except Overwritten as error:
            raise Malformed("overwrite", error.argument, str(error)) from None
        for name, shape in shapes.items():
            if results.get(name) is None and name in operator.optional:
                results.pop(name, None)
                self.unchecked[name] = "the kernel did not return it"
            else:
                like = operator.stored(case, name, torch.empty(shape, device="meta"))
                self._require_form(name, results.get(name), like.shape)
        return results

    def _require_form(self, name: str, got: object, shape: torch.Size) -> None:
        dtype, device = self.problem.operator.dtype_of(self.problem.case, name), self.problem.device
        if not isinstance(got, Tensor):
            raise Malformed("shape", name, f"{name} should be a tensor, and is {brief(got)}")
        if got.shape != shape:
            message = f"{name} has the shape {(*got.shape,)}, and should have {(*shape,)}"
            raise Malformed("shape", name, message)
        if (got.dtype, got.device) != (dtype, device):
            message = f"{name} is {got.dtype} on {got.device}, and should be {dtype} on {device}"
            raise Malformed("dtype", name, message)

    def _gradients(self, results: Tensors, leaves: Tensors) -> Tensors:
        problem, is_declared = self.problem, self._kernel.gradients is not None
        if not any(results[x].requires_grad for x in problem.upstream if x in results):
            if is_declared:
                message = "the kernel declares gradients, but its output is not differentiable"
                raise Malformed("shape", "out", message)
            self.unchecked["gradients"] = "the output is not differentiable"
            return {}
        for name, each in problem.upstream.items():
            if name in results and results[name].requires_grad:
                self.upstream[name] = problem.operator.stored(problem.case, name, each)
            else:
                self.unchecked[f"the gradient through {name}"] = "it is not differentiable"
        outputs = [results[name] for name in self.upstream]
        given = [x.clone(memory_format=torch.contiguous_format) for x in self.upstream.values()]
        try:
            with self._passing():
                found = torch.autograd.grad(outputs, [*leaves.values()], given, allow_unused=True)
        except (Unsupported, RuntimeError) as error:
            if not isinstance(error, Unsupported) and (is_declared or not means_no_backward(error)):
                raise
            self.unchecked["gradients"] = (
                f"backward raised {type(error).__name__}({brief(str(error))})"
            )
            return {}
        pairs = zip(leaves.items(), found, strict=True)
        return {name: torch.zeros_like(leaf) if x is None else x for (name, leaf), x in pairs}

    @contextmanager
    def _passing(self) -> Iterator[None]:
        with self._observer.around_pass():
            with self.around(), contained():
                yield
            if self.problem.device.type == "cuda":
                torch.cuda.synchronize(self.problem.device)
