"""Compile the fused reference for GPUs that are not here, and check its shared memory.

    python benchmarks/fused_compile.py [--all] [TARGET...]

By default it builds the kernels of two cases. `--all` builds every variant. Nothing is launched.
"""

import argparse
import itertools
import sys
from unittest.mock import patch

import torch
import triton
from triton_compile import KIB, TARGETS, Driver

from attncheck import Arithmetic, Case
from attncheck.properties import inputs
from attncheck.reference.attention import Attention
from attncheck.reference.fused import launch
from attncheck.reference.fused.budget import Budget
from attncheck.reference.fused.values import Values
from attncheck.reference.roundings import Roundings

SOME_CASES = [("head_dim=128", False), ("head_dim=64 bias=normal", True)]


def all_cases():
    numbers = ("dtype=bf16", "dtype=fp16", "dtype=fp32", "fp8=e4m3fn")
    for dim, number, bias in itertools.product((64, 128, 192), numbers, ("none", "normal")):
        for prescaled in (False, True):
            yield f"head_dim={dim} {number} bias={bias}", prescaled


def build(target, text, prescaled):
    """Each kernel that the case would launch on the target, compiled, with its form."""
    built = []

    def compile_only(jitted, programs, arguments, form):
        built.append((jitted.warmup(*arguments, grid=(1,), **launch.options(form)), form))

    attention = Attention(inputs.build(Case.parse(text), torch.device("cpu")))
    hip = "any" if target.startswith("gfx") else None
    with patch.object(launch, "run", compile_only), patch.object(torch.version, "hip", hip):
        launcher = launch.Launcher(attention)
        roundings = Roundings(Arithmetic(prescaled=prescaled), attention.case)
        Budget(attention, launcher, Values(attention, launcher), roundings)
    return built


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--all", action="store_true")
    options, too_large, seen = parser.parse_args(), 0, set()
    for target in options.targets:
        triton.runtime.driver.set_active(Driver(target))
        limit = TARGETS[target][1]
        for case in all_cases() if options.all else SOME_CASES:
            for compiled, form in (x for x in build(target, *case) if x[0].hash not in seen):
                seen.add(compiled.hash)
                shared = compiled.metadata.shared
                too_large += shared > limit
                print(
                    f"{target} {form.result}:{'budget' if form.budget else 'value'} "
                    f"{shared / KIB:.0f} of {limit // KIB} KiB "
                    f"{'fits' if shared <= limit else 'TOO LARGE'}: {case[0]}",
                    flush=True,
                )
    sys.exit(1 if too_large else 0)


if __name__ == "__main__":
    main()
