"""Every rank's part, merged by the kernel's own LSEs, gives the whole."""

import dataclasses
import math

import torch

from attncheck.properties.checked_case import CheckedCase, Trial, require
from attncheck.properties.trials.invariance import merged_expectation
from attncheck.properties.verdict.judge import copied
from attncheck.properties.verdict.result import Result

_MOST_RANKS = 8
_NO_SHARE = -5000.0  # an LSE below this gets none. Some kernels mark an empty row with -1e4
_EMPTY = (
    "A rank that has no key for a row must give an LSE of -inf or +inf there, "
    "so that it gets no share."
)


def _merge(checked: CheckedCase) -> Result | None:
    case, judge = checked.case, checked.judge
    require(1 < case.cp_world_size <= _MOST_RANKS and "lse" in checked.got)
    require(not (checked.is_random or case.sink_logits or case.is_sampled or case.append))
    problem = dataclasses.replace(checked.problem, dout=None)
    ranks = range(min(case.cp_world_size, -(-case.max_k // case.cp_interleave)))
    parts = [dataclasses.replace(problem, case=case.replace(cp_rank=rank)) for rank in ranks]
    require(all(not checked.within.refusal(each.case) for each in parts))
    results = [copied(checked.call(each).run(backward=False)) for each in parts]
    require(all("lse" in each for each in results))
    checked.begin(checked.trial)
    whole = dataclasses.replace(problem, case=case.replace(cp_world_size=1))
    of_whole, owns = judge.expect(whole), [judge.expect(each) for each in parts]

    lses = torch.stack([got["lse"] for got in results])
    shares = lses.masked_fill(lses == math.inf, -math.inf).softmax(0)
    shares = shares.masked_fill(of_whole.empty_rows, 0)
    merged = {"out": (shares * torch.stack([got["out"] for got in results])).sum(0)}
    result = judge.verdict(whole, merged, merged_expectation(of_whole, parts, owns))
    if not result.failed:
        return None
    each_part = zip(parts, results, owns, strict=True)
    wrong = [part.case for part, got, own in each_part if judge.verdict(part, got, own).failed]
    checked.variant = wrong[0] if wrong else None
    when = f"That was with all {len(parts)} ranks merged by their LSE. {_EMPTY * (not wrong)}"
    return dataclasses.replace(result, message=f"{result.message}\n{when.strip()}")


def _empty_rows(checked: CheckedCase) -> Result | None:
    """Look at this rank alone. That takes no further call, and serves cases that are not merged."""
    case, judge, got = checked.case, checked.judge, checked.got
    require(case.cp_world_size > 1 and "lse" in got and judge.empty_lse is None)
    require(not (checked.is_random or case.is_sampled or case.padded_slots))
    empty = checked.expectation.empty_rows & checked.expectation.tensors["lse"].sigma.isinf()
    require(empty.any())
    shared = empty & ~((got["lse"] < _NO_SHARE) | (got["lse"] == math.inf))
    problem = dataclasses.replace(checked.problem, dout=None)
    whole = dataclasses.replace(problem, case=case.replace(cp_world_size=1))
    if not shared.any() or not (shared & ~judge.expect(whole).empty_rows).any():
        return None
    strict = dataclasses.replace(judge, empty_lse=-math.inf)
    result = strict.verdict(problem, {x: got[x] for x in ("out", "lse")}, strict.expect(problem))
    return dataclasses.replace(result, message=f"{result.message}\n{_EMPTY}")


TRIALS = {"merge:ranks": Trial(_merge, 6)}
EMPTY_ROWS = Trial(
    _empty_rows, lambda checked: math.inf if checked.case.cp_world_size > 1 else 1e-9
)
