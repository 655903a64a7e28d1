"""Time candidate tiles for the fused reference on this GPU, to choose those in its `shapes.py`.

    python benchmarks/fused_tune.py [--screen] [CASE...]

Candidates are compiled side by side, and then timed one at a time. The five fastest are shown.
With `--screen` they are the screen's, and for a small case those of its general kernels.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections import defaultdict
from unittest.mock import patch

import torch
import triton
from triton.runtime.errors import OutOfResources

from attncheck import Arithmetic, Case
from attncheck.properties import inputs
from attncheck.reference.fused import expected, launch, screen

CASES = [f"heads_q=4 seq_q=8192 head_dim={dim} causal=true" for dim in (64, 128)]
# Own rows, other rows and warps.
SHAPES = {
    "value": [(32, 32, 4), (32, 64, 4), (32, 64, 8), (64, 16, 4), (64, 32, 4), (128, 32, 8)],
    "budget": [(64, 16, 4), (64, 32, 4), (64, 64, 4), (128, 32, 8)],
    "screen": [(32, 32, 4), (32, 32, 8), (32, 64, 8), (64, 16, 4), (64, 16, 8), (64, 32, 8)],
    "sigmas": [(64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 8)],
    "general": [(16, 32, 4), (16, 64, 4), (16, 64, 8), (32, 64, 8)],
}
SMALL = 2**24  # scores


def kind(kernel, form):
    if "screen" in kernel.__module__:
        return "sigmas" if not form.exact else "general" if form.budget else "screen"
    return "budget" if form.budget else "value"


@functools.cache
def launches(work):
    """The arguments of each call of `launch.run`, for a case and whether it is screened."""
    problem = inputs.build(Case.parse(work[0]), torch.device("cuda"))
    with patch.object(launch, "run", wraps=launch.run) as run:
        if work[1]:
            screen.screen(problem, Arithmetic(), is_general=problem.case.scores < SMALL)
        else:
            expected.expect(problem, Arithmetic())
    return [call.args for call in run.call_args_list]


def candidates(work):
    for number, (kernel, *_, form) in enumerate(launches(work)):
        widths = {64, form.depth} if kind(kernel, form) == "budget" else {form.depth}
        depths = (1,) if form.extras else (1, 2)
        for shape, columns, stages in itertools.product(SHAPES[kind(kernel, form)], widths, depths):
            changes = dict(zip(("own", "other", "warps"), shape, strict=True))
            yield work, number, form._replace(**changes, columns=columns, stages=stages)


def launcher(work, number, form):
    kernel, programs, arguments, usual = launches(work)[number]
    programs = programs * usual.own * usual.columns // (form.own * form.columns)
    return functools.partial(launch.run, kernel, programs, arguments, form)


def fits(candidate):
    try:
        launcher(*candidate)()
    except (OutOfResources, RuntimeError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--screen", action="store_true")
    given = parser.parse_args()
    texts = given.cases
    if any(x.max_q % 128 or x.max_k % 128 for x in map(Case.parse, texts)):
        raise SystemExit("lengths must be multiples of 128, the largest candidate's side")
    everything = [each for text in texts for each in candidates((text, given.screen))]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        usable = pool.map(fits, everything, chunksize=1)
    times = defaultdict(list)
    for work, number, form in itertools.compress(everything, usable):
        taken = triton.testing.do_bench(launcher(work, number, form), 1, 5, return_mode="median")
        tile = f"{form.own}x{form.other}x{form.columns} w{form.warps} s{form.stages}"
        times[work[0], form.result, kind(launches(work)[number][0], form)].append((taken, tile))
    print(torch.cuda.get_device_name())
    for key, found in times.items():
        print(*key, *(f"| {tile} {taken:.3f} ms" for taken, tile in sorted(found)[:5]))


if __name__ == "__main__":
    main()
