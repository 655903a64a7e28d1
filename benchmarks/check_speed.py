"""The time and memory that checking takes, beside its baselines.

python benchmarks/check_speed.py [--device D] [--shorten N] [--beside FOLDER] [WORK ...]

Each measurement has a process of its own. Memory is the peak above what that process held before:
on a GPU what torch allocated, and on a CPU the resident set. A GPU is warmed up first, and a time
under a second there is the median of five. For `--beside`, install another version with
`pip install --no-deps --target FOLDER`.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck import Case
from attncheck.kernels import registry
from attncheck.properties import inputs
from attncheck.properties.check import Setup, check_case
from attncheck.properties.expectations.source import ReferenceOptions
from attncheck.reference.attention.values import Attention

# Each of these prepares for a case and a device, and returns what is to be timed.


def plain_reference(case, device):
    problem = inputs.build(case, device)
    return lambda: [block.out for block in Attention(problem).blocks()]


def fused_reference(case, device):
    from attncheck.reference.fused.launch import Launcher
    from attncheck.reference.fused.values import Values

    problem = inputs.build(case, device)

    def work():
        attention = Attention(problem)
        Values(attention, Launcher(attention))

    return work


def sdpa_math(case, device):
    problem = inputs.build(case, device)
    operands = [problem.real(name) for name in "qkv"]

    def work():
        with sdpa_kernel(SDPBackend.MATH):
            scaled_dot_product_attention(*operands, is_causal=True)

    return work


def matrix_product(case, device):
    square = torch.randn(case.max_q, case.max_q, dtype=torch.float64, device=device)

    def work():
        torch.mm(square, square)

    return work


def whole_check(case, device, path="auto"):
    name = "tiled" if device.type == "cpu" else "triton" if case.window_left else "sdpa-flash"
    kernel = registry.resolve(name, device)

    def work():
        result = check_case(Setup(kernel, device, ReferenceOptions(path)), case)
        if result.status != "pass" or result.fallback:
            raise SystemExit(f"{case}: {result.status}: {result.message or result.fallback}")
        return result.reference

    return work


def unscreened_check(case, device):
    return whole_check(case, device, "fused")


def plain_check(case, device):
    return whole_check(case, device, "plain")


def peers(case, device):
    """Dense attention and its gradients, in fp32 for a reference and in bf16 for a baseline."""
    problem = inputs.build(case, device)

    def work():
        future = torch.ones(case.max_q, case.max_k, dtype=torch.bool, device=device).triu(1)
        for dtype in (torch.float32, torch.bfloat16):
            q, k, v = (getattr(problem, x).to(dtype, copy=True).requires_grad_() for x in "qkv")
            scores = (q * case.softmax_scale @ k.mT).masked_fill(future, -torch.inf)
            (scores.softmax(-1) @ v).backward(problem.dout.to(dtype))

    return work


def _measure(prepare, case, device):
    work = prepare(case, device)
    if device.type == "cpu":
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        way = work()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return time.perf_counter() - started, (peak - before) / 2**30, way
    torch.cuda.set_device(device)
    if case.scores < 2**34:
        work()
    else:  # it is enough to have compiled
        prepare(case.replace(seq_q=8192, seq_k=8192), device)()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    while len(times) < 5 and max(times, default=0) < 1:
        started = time.perf_counter()
        way = work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times), (torch.cuda.max_memory_allocated() - before) / 2**30, way


def measure(prepare, case, device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, memory, way = process.submit(_measure, prepare, case, device).result()
    name = prepare.__name__ + f" ({way})" * isinstance(way, str)
    print(f"  {name}, {case.max_q:,} tokens: {seconds:.4g} s, {memory:.2f} GiB", flush=True)
    return seconds, memory


def forward(device, shorten):
    case = Case(heads_q=15, seq_q=8192 // shorten, head_dim=128, causal=True, grad=False)
    theirs, product = (measure(each, case, device)[0] for each in (sdpa_math, matrix_product))
    for prepare in (plain_reference, fused_reference)[: 1 + (device.type == "cuda")]:
        ours = measure(prepare, case, device)[0]
        rate = (2 * case.scores * case.head_dim / ours) / (2 * case.max_q**3 / product)
        print(f"  {theirs / ours:.2f} times as fast as SDPA math, at {rate:.0%} of the matrix rate")


def whole(device, shorten, checks=(whole_check,)):
    case = Case(heads_q=15, seq_q=8192 // shorten, head_dim=128, causal=True)
    seconds, memory = measure(peers, case, device)
    for prepare in checks:
        ours = measure(prepare, case, device)
        print(f"  {seconds / ours[0]:.2f} times as fast, in {ours[1] / memory:.2f} of the memory")


def unscreened(device, shorten):
    whole(device, shorten, (unscreened_check, plain_check)[device.type == "cpu" :])


def long(device, shorten):
    case = Case(heads_q=8, seq_q=2**17 // shorten, head_dim=128, causal=True)
    if device.type == "cpu":
        case = Case(seq_q=2**15 // shorten, causal=True)
    for each in (case, case.replace(sample_rows=256)):
        print(f"  with sample_rows={each.sample_rows}")
        measure(whole_check, each, device)


def million(device, shorten):
    if device.type == "cuda":
        measure(whole_check, Case(seq_q=2**20 // shorten, head_dim=128, causal=True), device)


def growth(device, shorten):
    least, heads = (2**13, 4) if device.type == "cuda" else (1600, 1)
    for window in (None, 128):
        print(f"  with window_left={window}")
        case = Case(heads_q=heads, causal=True, window_left=window)
        cases = (case.replace(seq_q=n, seq_k=n) for n in (least // shorten, 10 * least // shorten))
        short, longer = (measure(whole_check, each, device) for each in cases)
        print(f"  {longer[0] / short[0]:.1f} times the time, {longer[1] / short[1]:.1f} the memory")


def rate(options, environment=None):
    line = f"-m attncheck run smoke {options} --out run"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *line.split()]
        subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        results = [*map(json.loads, Path(folder, "run/results.jsonl").read_text().splitlines())]
    tested = [x["seconds"] for x in results if x["status"] in ("pass", "fail", "known")]
    return len(tested) / max(tested)


def smoke(device, shorten, beside=None):
    """A first, short run fills Triton's cache on disk, as any earlier run would have."""
    options = f"--kernel sdpa-flash --device {device}"
    if device.type == "cuda":
        rate(f"{options} --cases 120")
    options += f" --workers {os.cpu_count()} --time {30 // shorten}"
    runs = [("steered", "", None), ("unsteered", " --no-steer", None)]
    if beside:
        runs.append((beside, "", os.environ | {"PYTHONPATH": str(beside.resolve())}))
    for properties in ("all", "values"):
        for name, more, environment in runs:
            more += " --property values" * (properties == "values")
            found = rate(options + more, environment)
            print(f"  {properties}, {name}: {found:.1f} tested cases a second", flush=True)


WORK = {each.__name__: each for each in (forward, whole, unscreened, long, million, growth, smoke)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; by default all")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shorten", type=int, default=1, help="divides the lengths and the time")
    parser.add_argument("--beside", type=Path, help="where another version is installed, for smoke")
    given = parser.parse_args()
    if unknown := set(given.work) - WORK.keys():
        parser.error(f"no such work: {', '.join(unknown)}")
    device = torch.device(given.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    works = WORK | {"smoke": partial(smoke, beside=given.beside)}
    for work in given.work or works:
        print(work, flush=True)
        works[work](device, given.shorten)


if __name__ == "__main__":
    main()
