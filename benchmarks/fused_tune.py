"""Time candidate tiles for the fused reference on this GPU, to choose those in its `shapes.py`.

    python benchmarks/fused_tune.py [CASE...]

Candidates are compiled side by side, and then timed one at a time. The five fastest are shown.
"""

import functools
import itertools
import multiprocessing
import os
import sys
from collections import defaultdict
from unittest.mock import patch

import torch
import triton
from triton.runtime.errors import OutOfResources

from attncheck import Arithmetic, Case
from attncheck.properties import inputs
from attncheck.reference.fused import expected, launch

CASES = [f"heads_q=4 seq_q=8192 head_dim={dim} causal=true" for dim in (64, 128)]
# Own rows, other rows and warps.
SHAPES = {
    "value": [(32, 32, 4), (32, 64, 4), (32, 64, 8), (64, 16, 4), (64, 32, 4), (128, 32, 8)],
    "budget": [(64, 16, 4), (64, 32, 4), (64, 64, 4), (128, 32, 8)],
}


def kind(form):
    return "budget" if form.budget else "value"


@functools.cache
def launches(text):
    """The arguments of each call of `launch.run`."""
    with patch.object(launch, "run", wraps=launch.run) as run:
        expected.expect(inputs.build(Case.parse(text), torch.device("cuda")), Arithmetic())
    return [call.args for call in run.call_args_list]


def candidates(text):
    for number, (*_, form) in enumerate(launches(text)):
        widths = {64, form.depth} if form.budget else {form.depth}
        for shape, columns, stages in itertools.product(SHAPES[kind(form)], widths, (1, 2)):
            changes = dict(zip(("own", "other", "warps"), shape, strict=True))
            yield text, number, form._replace(**changes, columns=columns, stages=stages)


def launcher(text, number, form):
    kernel, programs, arguments, usual = launches(text)[number]
    programs = programs * usual.own * usual.columns // (form.own * form.columns)
    return functools.partial(launch.run, kernel, programs, arguments, form)


def fits(candidate):
    try:
        launcher(*candidate)()
    except (OutOfResources, RuntimeError):
        return False
    return True


def main():
    texts = sys.argv[1:] or CASES
    if any(x.max_q % 128 or x.max_k % 128 for x in map(Case.parse, texts)):
        raise SystemExit("lengths must be multiples of 128, the largest candidate's side")
    everything = [each for text in texts for each in candidates(text)]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        usable = pool.map(fits, everything, chunksize=1)
    times = defaultdict(list)
    for text, number, form in itertools.compress(everything, usable):
        taken = triton.testing.do_bench(launcher(text, number, form), 1, 5, return_mode="median")
        tile = f"{form.own}x{form.other}x{form.columns} w{form.warps} s{form.stages}"
        times[text, form.result, kind(form)].append((taken, tile))
    print(torch.cuda.get_device_name())
    for key, found in times.items():
        print(*key, *(f"| {tile} {taken:.2f} ms" for taken, tile in sorted(found)[:5]))


if __name__ == "__main__":
    main()
