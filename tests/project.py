"""A user's project with a small real kernel, and commands that see its files as they are now."""

import contextlib
import importlib
import sys
from pathlib import Path

SUITE = """
cases = {cases}
time = 600
shrink_time = 0
max_elements = 3000
[draw]
values = ["normal", "peaked"]
"""
HELPER = """
import torch

def weights(scores):
    return (scores * {factor}).softmax(-1)
"""
KERNEL = """
import attncheck, os, torch
from helper import weights

@attncheck.kernel(**{declared!r})
def attention(q, k, v{keywords}):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    {body}
    return (weights(scores * float(os.environ.get("FACTOR", 1))) @ v.float()).to(q.dtype)
"""
DECLARED = {"gqa": False, "unequal_lengths": False, "head_dims": [16, 32], "strides": "contiguous"}
SOFTCAP = "scores = scores if softcap is None else softcap * (scores / softcap).tanh()"
CAUSAL = "scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores"


def write(folder=".", *, keywords="", body="pass", factor=1, cases=12, **declared):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    keywords = keywords and f", *, {keywords}"
    (folder / "mine.py").write_text(
        KERNEL.format(declared=DECLARED | declared, keywords=keywords, body=body)
    )
    (folder / "helper.py").write_text(HELPER.format(factor=factor))
    (folder / "suite.toml").write_text(SUITE.format(cases=cases))


@contextlib.contextmanager
def as_a_new_process():
    path, wrote, sys.dont_write_bytecode = sys.path[:], sys.dont_write_bytecode, True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, wrote
        for name in [x for x in sys.modules if x.rstrip("_") in ("mine", "helper", "adapter")]:
            del sys.modules[name]
