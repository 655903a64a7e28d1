"""How well `adiffs record` finds faults that are planted in the cases that suites draw.

    python benchmarks/record_rates.py [--seeds 4] [--first-seed 0] [--show]

No kernel runs. A rule says which cases fail, and the real shrinker follows that rule. Whether a
row is empty takes a case's tensors to tell, so no case has one here. The columns are:

    stray   runs in which a predicate names a field that the fault does not depend on
    listed  runs in which some failures were only listed, for want of evidence
    covers  the share of the fault's failures that are covered, among other seeds' cases
    lets in the share of the cases outside the fault that are covered, among those same cases
    broad   runs in which that share is over a half
"""

import argparse
import itertools
import math
import zlib
from collections import defaultdict
from statistics import fmean

import torch

from attncheck.adiffs.predicate import facts_of
from attncheck.adiffs.recording.condense import condense
from attncheck.kernels import registry
from attncheck.properties.triage.shrink import shrink
from attncheck.properties.verdict.result import Result
from attncheck.suites.drawing.stream import Stream
from attncheck.suites.suite import load

SOURCES = (("tiled", "smoke"), ("tiled", "stress"), ("sdpa-math", "smoke"))
SIZES = (40, 150, 500)
PARTS = {  # each is named after the fields that may express it
    "causal": lambda x: x.causal,
    "softcap": lambda x: x.softcap is not None,
    "dropout_p": lambda x: x.dropout_p > 0,
    "bias": lambda x: x.bias != "none",
    "window_left": lambda x: x.window_left is not None,
    "gqa/group": lambda x: x.gqa,
    "layout_k": lambda x: x.layout_k != "contiguous",
    "layout_q": lambda x: x.layout_q == "transposed",
    "dtype": lambda x: x.dtype == "fp16",
    "seq_k": lambda x: x.max_k > 128,
    "seq_q": lambda x: x.max_q % 32 == 1 and x.max_q > 1,
    "head_dim": lambda x: x.head_dim % 16 == 8,
    "mask": lambda x: x.mask == "none",
}
FAULTS = {  # a space means "and", a bar "or", and the number is the share of its cases that fail
    "one feature": [("causal", 1), ("softcap", 1), ("bias", 1), ("gqa/group", 1)],
    "a layout": [("layout_k", 1), ("layout_q", 1), ("layout_k causal", 1)],
    "two together": [("causal dropout_p", 1), ("bias gqa/group", 1), ("causal mask", 1)],
    "three together": [
        *(("causal gqa/group dtype", 1), ("window_left softcap seq_k", 1)),
        ("bias dropout_p layout_k", 1),
    ],
    "a length bound": [("seq_k", 1), ("seq_k dropout_p", 1)],
    "a residue": [("seq_q", 1), ("head_dim", 1)],
    "a dtype": [("dtype", 1), ("dtype bias", 1)],
    "two faults": [("softcap|causal dropout_p", 1), ("bias dtype|layout_q", 1)],
    "in some cases": [
        *(("causal", 0.5), ("dropout_p", 0.8), ("dtype seq_k", 0.3)),
        *(("gqa/group", 0.1), ("layout_k", 0.5), ("", 0.05)),
    ],
}


def drawn(kernel, suite, seed):
    stream = Stream(load(suite), kernel, seed)
    cases = itertools.chain.from_iterable(map(stream.page, itertools.count()))
    return {case: facts_of(case, False) for case in itertools.islice(cases, max(SIZES))}


def is_within(rule, case):
    return any(all(PARTS[x](case) for x in each.split()) for each in rule.split("|"))


def fails(rule, rate, case):
    return is_within(rule, case) and (rate == 1 or zlib.crc32(str(case).encode()) < rate * 2**32)


def shrunk(kernel, rule, rate, case):
    def reproduce(case):
        return Result(kernel="", case=case, status="fail") if fails(rule, rate, case) else None

    return shrink(kernel, reproduce(case), reproduce, math.inf)[0].case


def scored(rule, predicates, hit, outside):
    def share(rows):
        return fmean(any(x.holds(facts) for x in predicates) for facts in rows) if rows else None

    named = {name for x in predicates if "seed" not in x.conditions for name in x.conditions}
    lets_in = share(outside)
    return {
        "stray": bool(named - {*rule.replace("|", " ").replace("/", " ").split()}),
        "listed": any("seed" in x.conditions for x in predicates),
        "covers": share(hit),
        "lets in": lets_in,
        "broad": lets_in and lets_in > 0.5,
    }


def trials(kernel, run, fresh, rule, rate):
    """Yield the size, the failures, the shrunk cases, the predicates and the scores of each run."""
    hit = [facts for case, facts in fresh.items() if fails(rule, rate, case)]
    outside = [facts for case, facts in fresh.items() if not is_within(rule, case)]
    failed = dict.fromkeys(case for case in run if fails(rule, rate, case))
    firsts = [next((x for x in failed if is_within(each, x)), None) for each in rule.split("|")]
    smallest = {x: facts_of(shrunk(kernel, rule, rate, x), False) for x in firsts if x}
    for size in SIZES:
        cases = list(run)[:size]
        bad, good = ([run[x] for x in cases if (x in failed) == side] for side in (True, False))
        for small in ([smallest[x] for x in cases if x in smallest], []) if bad else ():
            found = condense(small + bad, good, shrunk=range(len(small)))
            predicates = [predicate for predicate, _ in found]
            yield size, len(bad), bool(small), predicates, scored(rule, predicates, hit, outside)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="runs of each suite, 2 or more")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print the stray and broad predicates")
    options, table = parser.parse_args(), defaultdict(list)
    faults = [(kind, *each) for kind, listed in FAULTS.items() for each in listed]
    for name, suite in SOURCES:
        kernel = registry.resolve(name, torch.device("cpu"))
        runs = [drawn(kernel, suite, options.first_seed + n) for n in range(options.seeds)]
        for (n, run), (kind, rule, rate) in itertools.product(enumerate(runs), faults):
            for size, bad, small, found, scores in trials(kernel, run, runs[n - 1], rule, rate):
                failures = "1 to 3" if bad < 4 else "4 to 15" if bad < 16 else "16 or more"
                rows = ("all", f"{size:3} cases", f"failures: {failures}", f"fault: {kind}")
                for row in enumerate(rows):
                    table[not small, *row].append(scores)
                if options.show and (scores["stray"] or scores["broad"]):
                    print(f"{rule} at {rate}, {bad} of {size}, {small=}:", *found, sep="\n    ")
    for (unshrunk, _, row), scores in sorted(table.items()):
        if row == "all":
            title = f"{'without' if unshrunk else 'with'} the shrunk case"
            print(f"\n{title:26}{'runs':>6}", *(f"{name:>8}" for name in scores[0]))
        means = (fmean(x[name] for x in scores if x[name] is not None) for name in scores[0])
        print(f"{row:26}{len(scores):6}", *(f"{mean:8.1%}" for mean in means))


if __name__ == "__main__":
    main()
