"""The pass rules and inputs of other projects' tests, for `selftest` to compare ours with.

They get the shapes, features and layouts that we draw, which is more than their own tests have.
The figures are those of FlashAttention 2.8.4's and AOTriton 0.12b's tests.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from attncheck.kernels import tiled
from attncheck.kernels.contract import Kernel
from attncheck.properties import inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.raised import result_of_raising
from attncheck.properties.check import Setup
from attncheck.properties.checked_case import with_functions
from attncheck.properties.readback import dropout
from attncheck.properties.selection import TrialSelection
from attncheck.properties.verdict.result import Result
from attncheck.reference.attention.blocks import Block
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.case import Case
from attncheck.reference.features.feature import ScoreFunction
from attncheck.reference.features.functions.calling import Steps, mapped
from attncheck.reference.formats import FORMATS
from attncheck.reference.problem import Problem, in_use
from attncheck.reference.tensors import GRADIENT_NAMES, RESULTS

_FLOOR = 1e-5
_AOTRITON = {"out": 3, "dq": 148, "dk": 48, "dv": 36, "dbias": 17}
_AOTRITON_FP32 = {"out": 14, "dq": 148, "dk": 180, "dv": 50, "dbias": 24}
_ALLCLOSE = 1e-2  # absolute and relative, as in JAX's tests and many of TileGym's
_LEAST_SCALE, _MOST_SCALE = 0.02, 1.0


def _flash_attention(name: str, got: Tensor, exact: Tensor, plain: Tensor) -> bool:
    rounded = exact.to(got.dtype).double()
    allowed = (2 if name == "out" else 3) * (plain.double() - rounded).abs().max() + _FLOOR
    return not allowed.isfinite() or bool((got.double() - rounded).abs().max() <= allowed)


def _aotriton(name: str, got: Tensor, exact: Tensor, plain: Tensor) -> bool:
    factors = _AOTRITON_FP32 if got.dtype == torch.float32 else _AOTRITON
    allowed = (factors.get(name, factors["dbias"]) * (plain - exact).abs().max()).clamp_min(_FLOOR)
    return not allowed.isfinite() or bool((got - exact).abs().max() <= allowed)


def _allclose(name: str, got: Tensor, exact: Tensor, plain: Tensor) -> bool:
    return torch.allclose(got.double(), exact, atol=_ALLCLOSE, rtol=_ALLCLOSE)


@dataclass(frozen=True)
class Peer:
    values: str
    #: Of a result, the reference, and plain attention in the input dtype.
    accepts: Callable[[str, Tensor, Tensor, Tensor], bool]

    def check_case(self, setup: Setup, case: Case, selection: TrialSelection) -> Result:
        kernel, device, _, observer = setup
        problem = with_functions(kernel, inputs.build(self._with_its_inputs(kernel, case), device))
        result = partial(Result, kernel=kernel.name, case=problem.case)
        if not kernel.empty_rows and Visibility(problem).has_empty_rows():
            return result(status="declined")
        try:
            got = Call(kernel, problem, observer).run()
            problem = dropout.with_keep(kernel, problem, observer)
        except Exception as error:
            return result_of_raising(kernel.name, problem.case, error)
        exact = plain = _attention(problem, torch.float64)
        if self.accepts is not _allclose:
            plain = _attention(problem, FORMATS[case.dtype].dtype)
        for name in (each for each in exact if each in got):
            given = got[name]
            if side := RESULTS[name].side:
                lengths = case.lengths_k if side == "k" else case.lengths_q
                given = torch.where(in_use(lengths, device), given, 0)
            if not self.accepts(name, given, exact[name], plain[name]):
                return result(status="fail", kind="wrong", tensor=name)
        return result(status="pass")

    def check_fault(self, setup: Setup, case: Case, selection: TrialSelection) -> Result:
        """Check a planted fault. It is not caught if the rule fails a sound kernel there too."""
        result = self.check_case(setup, case, selection)
        functions, case = setup.kernel.functions, cast(Case, result.case)
        function = partial(tiled.attention, **functions._asdict())
        sound = setup._replace(
            kernel=replace(tiled.attention, function=function, functions=functions)
        )
        if result.kind == "wrong" and self.check_case(sound, case, selection).failed:
            return Result(kernel=setup.kernel.name, case=case, status="uninformative")
        return result

    def _with_its_inputs(self, kernel: Kernel, case: Case) -> Case:
        changes: list[dict[str, object]] = [{"values": self.values}]
        if case.bias not in ("none", "neg_inf"):
            changes.append({"bias": "normal"})
        if not _LEAST_SCALE <= case.softmax_scale <= _MOST_SCALE:
            changes.append({"scale": None})
        for each in changes:
            case = kernel.changed(case, each) or case
        return case


PEERS = {
    "FlashAttention": Peer("normal", _flash_attention),
    "AOTriton": Peer("uniform", _aotriton),
    "allclose": Peer("normal", _allclose),
}


def _attention(problem: Problem, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the output and gradients, with every step in that dtype."""
    case, visibility = problem.case, Visibility(problem)
    given = {x: problem.real(x) for x in "qkv"[: 3 - case.shared_kv]}
    given |= {x: each for x in ("bias", "sink_logits") if (each := getattr(problem, x)) is not None}
    leaves = {name: each.detach().to(dtype).requires_grad_() for name, each in given.items()}
    k, v = leaves["k"], leaves.get("v", leaves["k"][..., : case.value_dim])
    scores = leaves["q"] * case.softmax_scale @ k.repeat_interleave(case.group, 1).mT
    for function in (x for x in visibility.features if isinstance(x, ScoreFunction)):
        scores = function.apply(case, scores)
    scores = scores + leaves.get("bias", 0)
    if problem.alibi_slopes is not None:
        distances = visibility.offsets(slice(None)).abs()
        scores = scores - (problem.alibi_slopes[:, None, None] * distances).to(dtype)
    visible = visibility.visible(slice(None))
    if case.score_mod:
        scores = mapped(
            problem, "score_mod", Block(slice(None)), Steps(exact=False), scores.where(visible, 0)
        ).to(dtype)
    sink = scores.new_full((1,), -torch.inf) if not case.sink_logits else leaves["sink_logits"]
    # The sink is one more column. A row that sees nothing gives it all the weight.
    sink = torch.where(visible.any(3, keepdim=True), sink[:, None, None], 0)
    columns = [scores.masked_fill(~visible, -torch.inf), sink.expand(*scores.shape[:3], 1)]
    weights = torch.cat(columns, 3).softmax(3)[..., :-1]
    if problem.keep is not None:
        weights = weights * problem.keep / case.keep_p
    out = weights @ v.repeat_interleave(case.group, 1)
    results = {"out": out.detach()}
    if problem.dout is not None:
        gradients = torch.autograd.grad(out, list(leaves.values()), problem.dout.to(dtype))
        results |= dict(zip(map(GRADIENT_NAMES.__getitem__, leaves), gradients, strict=True))
    return results
