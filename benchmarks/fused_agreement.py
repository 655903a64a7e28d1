"""How near the fused reference comes to the plain one, on the cases that `stress` draws.

python benchmarks/fused_agreement.py [--device D] [--cases N] [--scores N]

The sound kernels take turns, each with its own arithmetic. A CPU needs TRITON_INTERPRET=1.
"""

import argparse
import itertools
import statistics
from collections import defaultdict

import torch

from attncheck import Unsupported
from attncheck.kernels import tiled
from attncheck.kernels.sound import SOUND
from attncheck.properties import inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.checked_case import without_unused_backward
from attncheck.properties.expectations import fused_path
from attncheck.properties.observer import UNOBSERVED
from attncheck.properties.readback import dropout
from attncheck.properties.verdict.judge import measured
from attncheck.reference.attention.masks import Visibility
from attncheck.reference.expected import expect
from attncheck.reference.formats import FORMATS
from attncheck.reference.fused import expected as fused
from attncheck.suites import suite, units


def answered(kernel, seed, device, most_scores):
    """Problems, with the kernel's arithmetic and results."""
    stress = suite.load("stress", gpu=device.type == "cuda")
    for unit in units.units(stress, kernel, [], seed, units.Shard()):
        case = kernel.adopt(unit.case)
        if case.batch * case.heads_q * max(case.max_q, 64) * max(case.max_k, 64) > most_scores:
            continue
        problem = inputs.build(case, device)
        if kernel.empty_rows or not Visibility(problem).has_empty_rows():
            try:
                got = Call(kernel, problem, UNOBSERVED).run()
            except Unsupported:
                continue
            yield (
                without_unused_backward(dropout.with_keep(kernel, problem, UNOBSERVED), got),
                kernel.arithmetic,
                got,
            )


def largest(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def scale_of(expected, case):
    """Where terms cancel, it is theirs: the size of which sigma is one rounding."""
    return max(largest(expected.value), largest(expected.sigma) / FORMATS[case.dtype].unit)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--scores", type=int, default=2**14, help="the most that a case may have")
    given = parser.parse_args()
    kernels, device = [tiled.attention, *SOUND.values()], torch.device(given.device)
    streams = (answered(x, seed, device, given.scores) for seed, x in enumerate(kernels))
    turns = itertools.chain.from_iterable(zip(*streams, strict=False))
    gaps, ratios, confirmed = defaultdict(list), defaultdict(list), 0
    for problem, arithmetic, got in itertools.islice(turns, given.cases):
        fast, plain = fused.expect(problem, arithmetic), expect(problem, arithmetic).tensors
        fused_path.require_agreement(fast.tensors, plain)
        confirmed += not all(x.passed for x in measured(got, fast, problem.case).values())
        for name, right in plain.items():
            ours = fast.tensors[name]
            if scale := scale_of(right, problem.case):
                gaps[name].append(largest(ours.value - right.value) / scale)
            if (finite := right.sigma.isfinite() & (right.sigma > 0)).any():
                ratio = (ours.sigma / right.sigma)[finite]
                ratios[name].append((float(ratio.median()), float(ratio.max())))
    for name, found in ratios.items():
        usual, most = zip(*found, strict=True)
        print(
            f"{name}: values differ by at most {max(gaps[name]):.1e} of the scale; the fused sigma "
            f"is usually {statistics.median(usual):.2f} of the plain one, at most {max(most):.2f}"
        )
    print(f"{confirmed} of {given.cases} cases needed the plain path to pass")


if __name__ == "__main__":
    main()
