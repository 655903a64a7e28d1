"""How much longer a pretrained model takes under `attncheck.watch`, with the defaults.

    python benchmarks/watch_cost.py [MODEL] [--device D] [--attention NAME...]

It needs transformers. Plain and watched runs take turns, after one of each that is not timed, and
the median of three is given. Each watched run is a new watch, with its start and its files.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
import transformers

import attncheck

PROMPT = "Explain, step by step and with an example, why attention kernels are hard to test."


def generating(model, ids):
    model.eval().generate(ids, min_new_tokens=100, max_new_tokens=100, do_sample=False)


def training(model, ids):
    batch = ids.repeat(1, 20)[:, :256]
    model.train()(batch, labels=batch).loss.backward()


def seconds(work, model, ids, is_watched):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with attncheck.watch(folder) if is_watched else contextlib.nullcontext() as seen:
            work(model, ids)
        if ids.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - started, seen


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"])
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids.to(given.device)
    where = torch.cuda.get_device_name() if ids.is_cuda else f"{torch.get_num_threads()} threads"
    print(f"{given.model} in bf16 on {where}, torch {torch.__version__}")
    for implementation in given.attention:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            given.model, dtype=torch.bfloat16, attn_implementation=implementation
        ).to(given.device)
        for work in (generating, training):
            runs = [[seconds(work, model, ids, x) for x in (False, True)] for _ in range(4)]
            plain, watched = (statistics.median(run[n][0] for run in runs[1:]) for n in (0, 1))
            (first, _), seen = runs[0][1], runs[-1][1][1]
            backends = sorted({row.backend for row in seen.rows})
            error = statistics.median(row.error for row in seen.rows if row.checked)
            print(
                f"{work.__name__} on {backends}: {plain:.2f} s, watched {watched:.2f} s, "
                f"{watched / plain:.2f} times; the untimed run took {first:.2f} s; "
                f"{seen.report.counts['pass']} passes checked, with a median error of {error:.1e}"
            )


if __name__ == "__main__":
    main()
