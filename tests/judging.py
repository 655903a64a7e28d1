"""Short ways to run one case, and to derive a broken kernel from a sound one."""

import dataclasses
import functools

import torch

import attncheck
from attncheck import Case
from attncheck.kernels import registry, tiled
from attncheck.properties import inputs
from attncheck.properties.check import Setup, check_case
from attncheck.properties.family import CHECKS
from attncheck.properties.selection import VALUES_ONLY, TrialSelection, members
from attncheck.properties.trials import TRIALS
from attncheck.properties.verdict.measure import measure_all
from attncheck.reference.family import parse_case
from attncheck.suites import suite, units

CPU = torch.device("cpu")


def judge(kernel, case, device=CPU):
    case = parse_case(case) if isinstance(case, str) else case
    setup = Setup(registry.resolve(kernel, device), device)
    return CHECKS[case.schema.op].check_case(setup, case, VALUES_ONLY)


def tried(kernel, case, *names, device=CPU):
    """With every trial of those properties, or of all."""
    selection = TrialSelection(names=members(names or ["all"]), most=len(TRIALS))
    return check_case(Setup(registry.resolve(kernel, device), device), Case.parse(case), selection)


def measure(name, got, expected, case):
    return measure_all({name: (got, expected)}, case)[name]


def tiled_with(change=lambda arguments: {}, finish=lambda out, lse: (out, lse)):
    """`tiled`, with some arguments replaced and its results altered."""

    def function(q, k, v, **keywords):
        arguments = {"q": q, "k": k, "v": v, **keywords}
        return finish(*tiled.attention(**arguments | change(arguments)))

    return dataclasses.replace(tiled.attention, function=function)


def tiled_like(kernel):
    """`tiled`, with that kernel's functions and promises."""
    is_invariant, functions = kernel.batch_invariant != "none", kernel.functions._asdict()
    own = {"quantises": kernel.arithmetic.quantises, "smoothed": kernel.arithmetic.smoothed}
    promised = ("deterministic", "batch_invariant", "rejects_bad_metadata")
    function = functools.partial(tiled.attention, batch_invariant=is_invariant, **functions)
    return attncheck.kernel(
        function,
        arithmetic=dataclasses.replace(tiled.attention.arithmetic, **own),
        **functions,
        **{name: getattr(kernel, name) for name in promised},
    )


def scaled_gradient(tensor, factor):
    """The same values, with a wrong gradient."""
    return tensor.detach() + (tensor - tensor.detach()) * factor


def drawn(kernel, seed=0, name="smoke", gpu=False):
    """The cases that a run would draw."""
    found = units.units(suite.load(name, gpu=gpu), kernel, [], seed, units.Shard())
    return (unit.case for unit in found)


def problem_of(case):
    problem = inputs.build(case, CPU)
    draws = torch.rand(case.shape_of("bhqk"), generator=torch.Generator().manual_seed(0))
    return dataclasses.replace(problem, keep=draws >= case.dropout_p)
