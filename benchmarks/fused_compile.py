"""Compile the fused reference for GPUs that are not here, and check its shared memory.

    python benchmarks/fused_compile.py [--all] [TARGET...]

By default it builds the kernels of two cases. `--all` builds every variant. Nothing is launched.
"""

import itertools
from unittest.mock import patch

import torch
import triton
from triton_compile import Driver, main

from attncheck import Arithmetic, Case
from attncheck.properties import inputs
from attncheck.properties.verdict import fused_sums
from attncheck.reference.attention.values import Attention
from attncheck.reference.budget.roundings import Roundings
from attncheck.reference.fused import launch, screen, shapes
from attncheck.reference.fused.budget import Budget
from attncheck.reference.fused.noise import FusedNoise
from attncheck.reference.fused.values import Values

SOME_CASES = [("head_dim=128", False), ("head_dim=64 bias=normal", True)]


def all_cases():
    numbers = ("dtype=bf16", "dtype=fp16", "dtype=fp32", "fp8=e4m3fn")
    for dim, number, bias in itertools.product((64, 128, 192), numbers, ("none", "normal")):
        for prescaled in (False, True):
            yield f"head_dim={dim} {number} bias={bias}", prescaled


def build(target, text, prescaled):
    """Each kernel that the case would launch on the target, compiled, with its name."""
    built = []

    def compile_only(jitted, programs, arguments, form):
        kind = "screen" if "screen" in jitted.__module__ else "budget" if form.budget else "value"
        compiled = jitted.warmup(*arguments, grid=(1,), **launch.options(form))
        built.append((compiled, f"{form.result}:{kind}"))

    def compile_simple(jitted, grid, *arguments):
        built.append((jitted.warmup(*arguments, grid=grid), jitted.__name__.strip("_")))

    attention = Attention(inputs.build(Case.parse(text), torch.device("cpu")))
    number = int(target[2:]) if target.startswith("sm") else 0
    with (
        patch.object(launch, "run", compile_only),
        patch.object(launch, "run_simple", compile_simple),
        patch.object(shapes, "_architecture", lambda _: number),
    ):
        launcher = launch.Launcher(attention)
        roundings = Roundings(Arithmetic(prescaled=prescaled), attention.case)
        Budget(attention, launcher, Values(attention, launcher), roundings)
        is_general = prescaled or attention.case.fp8 != "none" or attention.case.dtype == "fp32"
        found = screen.screen(attention.problem, Arithmetic(), is_general=is_general)
        fused_sums.error_sums([(attention.problem.q, found.tensors["out"])])
        FusedNoise(0, torch.device("cpu")).normal("q", (2, 2))
    return built


def kernels_for(target, is_all):
    triton.runtime.driver.set_active(Driver(target))
    seen = set()
    for text, prescaled in all_cases() if is_all else SOME_CASES:
        for compiled, name in build(target, text, prescaled):
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                yield name, compiled, text


if __name__ == "__main__":
    main(__doc__, kernels_for)
