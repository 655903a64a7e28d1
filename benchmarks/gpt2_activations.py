"""Do sound kernels pass, and broken ones fail, on the activations of a real model?

    pip install transformers
    python benchmarks/gpt2_activations.py [--tokens N] [--dtypes bf16 fp16 fp32] [--device D]

GPT-2 reads the start of this project's manual. Each layer's q, k and v, and the gradient that the
language-model loss sends to its output, are rounded to each dtype and given to each kernel. It
exits 1 if a sound kernel fails in some layer, or a broken one passes in all.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attncheck
from attncheck import Arithmetic
from attncheck.kernels import tiled
from attncheck.reference.formats import DTYPES, FORMATS
from attncheck.reference.wording import table
from attncheck.suites.workers import devices

MODEL = "openai-community/gpt2"
PAGES = [Path(__file__).parent.parent / "docs" / name for name in ("verdict.md", "cases.md")]


@dataclass(frozen=True)
class Candidate:
    name: str
    function: Callable[[Tensor, Tensor, Tensor], Tensor | tuple[Tensor, Tensor]]
    arithmetic: Arithmetic | None = None
    sound: bool = True


def capture(tokens: int, device: torch.device) -> list[list[Tensor]]:
    """For each layer: q, k, v and dout, as float32 (1, 12, tokens, 64)."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prose = [x for page in PAGES for x in page.read_text().splitlines() if not x.startswith("|")]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(" ".join(prose), truncation=True, max_length=tokens, return_tensors="pt")
    ids = ids.input_ids.to(device)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
    projections, outputs = [], []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, qkv: projections.append(qkv))
        block.attn.c_proj.register_forward_pre_hook(lambda _, given: outputs.append(given[0]))
    loss = model(ids, labels=ids).loss
    # The sum over tokens, which does for fp16 what a loss scale does in training.
    douts = torch.autograd.grad(loss * ids.numel(), outputs)
    print(f"{MODEL}: {ids.numel()} tokens, loss {loss.item():.2f}")

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.detach().unflatten(2, (model.config.n_head, -1)).transpose(1, 2)

    layers = [
        [by_head(each) for each in (*qkv.chunk(3, 2), dout)]
        for qkv, dout in zip(projections, douts, strict=True)
    ]
    for (q, k, v, _), out in zip(layers, outputs, strict=True):  # are these the model's own?
        attncheck.assert_attention_close(by_head(out), q, k, v, causal=True)
    print(f"The model's own attention passes in all {len(layers)} layers.")
    return layers


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=True)


def loses_the_oldest_key(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Only the last query is affected: it does not see the first key."""
    return tiled.attention(q, k, v, causal=True, window=(q.shape[2] - 2, 0))


def candidates(dtype: str, device: torch.device) -> list[Candidate]:
    causal = partial(tiled.attention, causal=True)
    found = [Candidate("tiled", causal), Candidate("sdpa math", partial(sdpa, SDPBackend.MATH))]
    flash = partial(sdpa, SDPBackend.FLASH_ATTENTION)
    if device.type == "cpu":  # this one accumulates dK and dV in the input dtype
        found.append(Candidate("sdpa flash", flash, Arithmetic(gradient_accumulator="input")))
    elif dtype != "fp32":
        found.append(Candidate("sdpa flash", flash))
    return [
        *found,
        Candidate("scale 2% too large", partial(causal, scale=1.02 / 8), sound=False),
        Candidate("last row loses a key", loses_the_oldest_key, sound=False),
    ]


def judge(candidate: Candidate, layer: list[Tensor], dtype: str) -> str:
    """The report's text. A broken kernel has to be caught on its output alone."""
    q, k, v, dout = (each.to(FORMATS[dtype].dtype).detach() for each in layer)
    returned = candidate.function(*(each.requires_grad_() for each in (q, k, v)))
    out, lse = returned if isinstance(returned, tuple) else (returned, None)
    more = {}
    if candidate.sound:
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
        more = {"lse": lse, "dout": dout, "dq": dq, "dk": dk, "dv": dv}
    try:
        return attncheck.assert_attention_close(
            out, q, k, v, causal=True, arithmetic=candidate.arithmetic, **more
        ).text
    except attncheck.CheckFailed as error:
        return error.report.text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=512, help="at most 1024")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--device")
    options = parser.parse_args()
    device = devices.resolve(options.device)
    print(f"torch {torch.__version__} on {devices.name(device)}")
    layers = capture(min(options.tokens, 1024), device)

    rows = [("kernel", "dtype", "passed", "failed", "worst out", "worst of all", "seconds")]
    surprises = 0
    for dtype in options.dtypes:
        for candidate in candidates(dtype, device):
            start = time.monotonic()
            texts = [judge(candidate, layer, dtype) for layer in layers]
            passed, failed = (sum(x.startswith(word) for x in texts) for word in ("PASS", "FAIL"))
            surprises += passed < len(texts) if candidate.sound else not failed
            for number, text in enumerate(texts):
                if candidate.sound and (not text.startswith("PASS") or "Zeros in" in text):
                    print(f"{candidate.name}, {dtype}, layer {number}: {text}\n")
            sigmas = re.findall(r"(?m)^ +(\w+) +(\S+) \(5\)", "\n".join(texts))
            worst_out = max(float(each) for name, each in sigmas if name == "out")
            worst = max(float(each) for _, each in sigmas)
            figures = (passed, failed, worst_out, worst, round(time.monotonic() - start))
            rows.append((candidate.name, dtype, *(f"{each:g}" for each in figures)))
            print(*rows[-1], file=sys.stderr, flush=True)
    print(table(rows))
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
