"""The figures that a report gives for one kernel on one architecture, as plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from attncheck.adiffs.gate.drift import Drift, Pairs
from attncheck.adiffs.reports import needs
from attncheck.adiffs.results import Numbers, ResultTable, Rows
from attncheck.properties.autotuning import pins
from attncheck.properties.verdict.result import STATUSES
from attncheck.suites.combinations import Combinations

Data = dict[str, Any]

_LEAST_IN_A_POINT = 3


def cell(results: ResultTable, rows: Rows) -> Data:
    """Count the rows' outcomes. `load` is the largest share of a limit that a pass used."""
    loads = results.load[rows & (results.status == "pass")]
    return {
        "tested": int((rows & results.tested).sum()),
        "failed": int((rows & (results.status == "fail")).sum()),
        "known": int((rows & (results.status == "known")).sum()),
        "load": float(loads.max()) if loads.size else None,
    }


def features(results: ResultTable) -> Data:
    """Return each feature's cell, with the failures that need it, and those that may."""
    everything = np.ones(len(results.cases), bool)
    needing, unsure = needs.marks(results)

    def failures(rows: Rows) -> Data:
        return {key: n for key, n in cell(results, rows).items() if key in ("failed", "known")}

    found = {"all": cell(results, everything)}
    found["all"] |= {
        "of_another_family": False,
        "needed_by": failures(everything),
        "unsure": failures(~everything),
    }
    own = {*results.dtypes, *results.family.case.schema.labels.values()}
    for name, rows in (results.dtypes | results.features).items():
        marked = {"needed_by": failures(rows & needing[name]), "unsure": failures(rows & unsure)}
        found[name] = cell(results, rows) | marked | {"of_another_family": name not in own}
    return found


def errors(results: ResultTable) -> list[Data]:
    """Return the errors by dtype and tensor, over the cases whose errors are roundings."""
    found = []
    for tensor in results.tensors:
        usable = results.accurate & results.checked(tensor)
        absolute, size = (results.number(tensor, x) for x in ("max_abs_error", "max_abs_value"))
        for dtype, of_dtype in results.dtypes.items():
            if (rows := usable & of_dtype).any():
                found.append(
                    {
                        "dtype": dtype,
                        "tensor": tensor,
                        "cases": int(rows.sum()),
                        "absolute": _spread(absolute[rows]),
                        "relative": _spread(absolute[rows] / size[rows]),
                        "worst": _spread(results.number(tensor, "worst")[rows]),
                        "rms": _spread(results.number(tensor, "rms")[rows]),
                        "bias": float(np.median(results.number(tensor, "bias")[rows])),
                    }
                )
    return sorted(found, key=lambda each: each["dtype"])


def trend(results: ResultTable, fact: str) -> dict[str, list[Data]]:
    """Return each tensor's error against a size, which is rounded up to a power of 2."""
    codes, values = results.column(fact)
    if None in values:  # its family has no such size
        return {}
    powers = np.array([1 << (value - 1).bit_length() for value in values], int)[codes]
    found = {}
    for tensor in results.tensors:
        usable = results.accurate & results.checked(tensor)
        rms, worst = (results.number(tensor, name) for name in ("rms", "worst"))
        found[tensor] = [
            {
                "size": int(power),
                "cases": int(rows.sum()),
                "rms": float(np.median(rms[rows])),
                "worst": float(worst[rows].max()),
            }
            for power in np.unique(powers)
            if (rows := usable & (powers == power)).sum() >= _LEAST_IN_A_POINT
        ]
    return found


def against_baseline(
    all_pairs: Sequence[Pairs], drifts: Sequence[tuple[Pairs, Drift]]
) -> list[Data]:
    found = []
    for pairs in all_pairs:
        for dtype, of_dtype in pairs.comparison.candidate.dtypes.items():
            if (rows := of_dtype[pairs.rows]).any():
                low, high = np.exp(np.quantile(pairs.log_ratio[rows], [0.1, 0.9])).tolist()
                drifted = (x for of, x in drifts if of is pairs and x.rows[rows].any())
                found.append(
                    {
                        "dtype": dtype,
                        "tensor": pairs.tensor,
                        "pairs": int(rows.sum()),
                        "baseline": float(np.median(pairs.before[rows])),
                        "candidate": float(np.median(pairs.after[rows])),
                        "ratio": {"low": low, "median": pairs.ratio(rows), "high": high},
                        "least_growth": float(pairs.least[rows].max()),
                        "drift": [each.where for each in drifted],
                    }
                )
    return sorted(found, key=lambda each: each["dtype"])


def coverage(results: ResultTable) -> Data:
    def seen(fact: str) -> list[Any]:
        codes, values = results.column(fact)
        return sorted({values[code] for code in np.unique(codes[results.tested])} - {None})

    recipes = seen("values")
    own = sorted(results.features.keys() & results.family.case.schema.labels.values())
    sizes = {fact: seen(fact) for fact in ("batch", "heads_q", "seq_q", "seq_k", "head_dim")}
    return {
        "statuses": {status: int((results.status == status).sum()) for status in STATUSES},
        "tensors": {name: int(results.checked(name).sum()) for name in results.tensors},
        "properties": results.properties,
        "configurations": _configurations(results),
        "sizes": {fact: [each[0], each[-1]] for fact, each in sizes.items() if each},
        "features_not_tested": [x for x in own if not (results.features[x] & results.tested).any()],
        "combinations": _combinations(results),
        "paths": _paths(results),
        "values_not_tested": [x for x in results.family.recipes if x not in recipes],
        "not_tested": [
            {"status": status, "reason": reason, "cases": cases}
            for (status, reason), cases in results.reasons.most_common(8)
        ],
        "not_checked": [
            {"result": name, "reason": reason, "cases": cases}
            for (name, reason), cases in results.unchecked.most_common(8)
        ],
    }


def _paths(results: ResultTable) -> Data:
    paths = results.paths
    return {
        "reached": len(paths.cases),
        "signatures": len(paths.signatures),
        "steered_cases": int(results.steered.sum()),
        "once": [{"path": name, "case": paths.examples[name]} for name in paths.once],
    }


def _configurations(results: ResultTable) -> dict[str, dict[str, int]]:
    """Return the number of cases on which each autotuned kernel's configurations were tried."""
    rows = range(len(results.cases)) if pins.PROPERTY in results.properties else ()
    cases = Counter(trial for row in rows for trial in results.trials_of(row))
    return {
        kernel: {" ".join(pins.settings_of(pin)): cases[pin] for pin in tried}
        for kernel, tried in pins.by_kernel(sorted(cases)).items()
    }


def _combinations(results: ResultTable) -> Data:
    """Summarise the tested combinations of features that suites can draw and the kernel claims."""
    claimed = {x for run in results.runs for x in run.about(results.kernel).get("features", ())}
    found = {name: rows[results.tested] for name, rows in results.features.items()}
    combinations = Combinations(claimed | {name for name, rows in found.items() if rows.any()})
    bits = sum(rows.astype(np.int64) << bit for bit, rows in enumerate(found.values()))
    for each in np.unique(bits).tolist():
        if combinations.missing:
            combinations.add({name for bit, name in enumerate(found) if each >> bit & 1})
    return combinations.summary()


def _spread(numbers: Numbers) -> Data:
    return {"median": float(np.median(numbers)), "largest": float(numbers.max())}
