"""Time candidate tile shapes for the Triton kernels on this GPU, to fill a table in `variants.py`.

    python benchmarks/triton_tune.py

Candidates are compiled side by side, and then timed one at a time. Dense forms show TFLOP/s of
the products that the kernel makes, at 2k and 8k tokens, plain and causal. Decode shows GB/s.
"""

import itertools
import multiprocessing
import os
from functools import partial

import torch
import triton_speed as speed
from triton.runtime.errors import OutOfResources

from attncheck.kernels.triton import backward, forward, launch

CHOOSE, RUN = launch.choose, launch.run
# The kernel of each form, the step that chooses its variant, and its matrix products.
FORMS = {
    "prefill": (forward.attend, "forward", 2),
    "dq": (backward.along_keys, "dq", 3),
    "dkdv": (backward.along_queries, "dkdv", 4),
    "decode": (forward.attend, "forward", 2),
}
ALONG_KEYS = [(128, 128, 8), (128, 64, 8), (128, 64, 4), (64, 64, 4), (64, 128, 4)]
TILES = {  # rows, keys, warps
    "prefill": ALONG_KEYS,
    "dq": ALONG_KEYS,
    "dkdv": [(64, 128, 8), (32, 128, 8), (64, 64, 4), (32, 64, 4), (128, 128, 8)],
    "decode": [(16, 32, 2), (16, 64, 2), (16, 64, 4), (16, 128, 4)],
}


def candidates():
    for form, dim in itertools.product(FORMS, (128, 64)):
        for tile, stages in itertools.product(TILES[form], (3, 5) if form == "decode" else (2, 3)):
            for copy_engine in (False,) if form == "decode" else (True, False):
                yield form, dim, (*tile, stages, copy_engine)


def first_launch(form, shape, call):
    """Run `call` with this shape, and return the launch of the form's kernel to repeat."""
    kernel, tuned_step, _ = FORMS[form]
    launches = []

    def choose(needs, step):
        changes = dict(zip(("rows", "keys", "warps", "stages", "copy_engine"), shape, strict=True))
        return CHOOSE(needs, step)._replace(**changes if step == tuned_step else {})

    def run(launched, *arguments):
        if launched is kernel:
            launches.append(partial(RUN, launched, *arguments))
        RUN(launched, *arguments)

    launch.choose, launch.run = choose, run
    call()
    return launches[0]


def rates(candidate, *, timed=True):
    form, dim, shape = candidate
    if form == "decode":
        call, size = speed.decode_problem(dim, batch=64 if timed else 1)
        repeat = first_launch(form, shape, call)
        return [size / speed.seconds(repeat) / 1e9] if timed else []
    found = []
    for length, causal in itertools.product((2048, 8192), (False, True)):
        tensors, work = speed.dense_problem(dim, length, causal)
        repeat = first_launch(form, shape, partial(speed.both_passes, speed.ours, *tensors, causal))
        if not timed:
            break
        found.append(work / 2 * FORMS[form][2] / speed.seconds(repeat, 3, 4) / 1e12)
    return found


def fits(candidate):
    try:
        rates(candidate, timed=False)
    except (OutOfResources, RuntimeError) as error:
        print(*candidate, f"is not usable: {str(error)[:80]}")
        return False
    return True


def main():
    everything = list(candidates())
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        usable = pool.map(fits, everything, chunksize=1)
    print(torch.cuda.get_device_name())
    for candidate in itertools.compress(everything, usable):
        print(*candidate, *(f"{rate:.0f}" for rate in rates(candidate)), flush=True)


if __name__ == "__main__":
    main()
