"""Run folders made up for the tests of what reads them, through the real writer."""

import random

from attncheck import Arithmetic, Case
from attncheck.adiffs.folders import Adiffs
from attncheck.adiffs.gate.verdict import Gate
from attncheck.properties.verdict.measurement import HeatMap, Measurement
from attncheck.properties.verdict.result import Result
from attncheck.suites.runs.run_folder import RunFolder, record_of


def some_cases(count, seed=0):
    pick = random.Random(seed).choice
    return [
        Case(
            dtype=pick(["bf16", "fp16"]),
            heads_q=pick([1, 2, 4]),
            heads_kv=1,
            seq_q=pick(range(1, 300)),
            seq_k=pick(range(1, 300)),
            head_dim=pick([32, 56, 64, 120, 128]),
            causal=pick([False, True]),
            dropout_p=pick([0, 0, 0.1, 0.5]),
            window_left=pick([None, None, 3, 64]),
            values=pick(["normal", "uniform", "peaked"]),
            seed=number,
        )
        for number in range(count)
    ]


def measured(worst=1.0, *, error=1e-3, got=1.0):
    return Measurement(
        worst=worst,
        rms=min(worst, 1e9) / 5,
        mean=0.01,
        bias=-0.01,
        rms_limit=1.5,
        mean_limit=1.0,
        max_abs_error=3 * error * worst,
        rms_abs_error=error,
        max_abs_value=2.0,
        informative=True,
        index=(0, 0, 0, 0),
        got=got,
    )


def passing(case, **tensors):
    return Result(
        kernel="k",
        case=case,
        status="pass",
        measurements={"out": measured(), "dq": measured()} | tensors,
    )


def failing(case, kind="wrong", message="it is off", **tensors):
    """By default, dq is 10 sigma off."""
    tensors = {} if kind == "error" else tensors or {"dq": measured(10)}
    return Result(
        kernel="k",
        case=case,
        status="fail",
        kind=kind,
        tensor=next(iter(tensors), None),
        message=message,
        measurements=tensors and passing(case, **tensors).measurements,
        fits=(Arithmetic(scores="input"),) if kind == "imprecise" else (),
        heat_map=HeatMap(place="head 0", axes=("row", "dim"), shape=(2, 3), cells="019 450"),
    )


def not_run(case, status):
    return Result(kernel="k", case=case, status=status, message="it would not")


def store(
    path,
    results,
    *,
    architecture="sm89",
    kernel="k",
    finished=True,
    about=(),
    keys=(),
    summary=(),
    **versions,
):
    """`about`, `keys` and `summary` add to the kernel's table, the header and the summary."""
    header = {
        "architecture": architecture,
        "device": "cuda:0",
        "device_name": "Made-up GPU",
        "versions": {"torch": "2.11.0+cu130"} | versions,
        "kernels": {kernel: {"address": kernel, **dict(about)}},
        **dict(keys),
    }
    folder, counts = RunFolder(path, header), {}
    for result in results:
        folder.append(record_of(result) | {"kernel": kernel})
        counts[result.status] = counts.get(result.status, 0) + 1
    if finished:
        folder.finish({kernel: counts | dict(summary)})
    return path


def adiffs_file(folder, text, name="sm89.toml"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder


def findings(runs, baselines=(), folder=None, required=()):
    gate = Gate(runs, baselines, Adiffs(folder), required)
    return [(each.kind, each.blocks) for each in gate.findings]


GAP = """
[[entry]]
name = "loose-dq"
kind = "gap"
kernel = "k"
when.dtype = "bf16"
error.dq = { worst = 10, rms = 2 }
reason = "dQ is summed in bf16"
"""
DEFECT = """
[[entry]]
name = "bad-dq"
kind = "defect"
kernel = "k"
when.causal = true
symptoms = ["wrong"]
tensors = ["dq"]
accepted = true
reason = "nobody trains with it"
"""
