"""Show the failure in a call that `attncheck watch` saved. This needs only torch and safetensors.

    python reproduce.py FILE [flash | efficient | cudnn | math]

It holds the call's worst element to attention in float64: as the program got it, and as a backend
of SDPA gives it now. That is the backend named here, or else the one that ran. The exit code is 1
if the named backend is wrong, or without one if the saved result is.
"""

import json
import sys
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
NOT_IN_SDPA = ("sink_logits", "alibi_slopes", "keep", "k_descale", "seqlens_q", "seqlens_k")


class Call:
    def __init__(self, path: str) -> None:
        file: Any = safe_open(path, "pt")
        names, self.settings = file.keys(), file.metadata()
        self.tensors: dict[str, Tensor] = {name: file.get_tensor(name) for name in names}
        self.about = json.loads(self.settings["attncheck"])
        self.name, self.index = self.about["tensor"], tuple(self.about["index"])
        self.scale = float(self.settings.get("scale", self.tensors["q"].shape[-1] ** -0.5))
        self.causal = self.settings["causal"] == "true"
        self.left, self.right = (
            None if x == "none" else int(x) for x in self.settings["window"].split(",")
        )

    def part(self, name: str, b: int, head: int) -> Tensor:
        """Return one head of one sequence, of a tensor that may be broadcast along those."""
        tensor = self.tensors[name]
        return tensor[b % len(tensor), head % tensor.shape[1]]

    def band(self, b: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each key lies right of those rows' diagonal, and whether it is seen."""
        queries, keys = (
            int(self.tensors[f"seqlens_{x}"][b])
            if f"seqlens_{x}" in self.tensors
            else self.tensors[x].shape[2]
            for x in "qk"
        )
        key = torch.arange(self.tensors["k"].shape[2])
        offset = key - rows[:, None] - (keys - queries) * (self.settings["align"] != "top_left")
        seen = (key < keys) & (rows[:, None] < queries)
        if self.causal or self.right is not None:
            seen &= offset <= (0 if self.causal else self.right or 0)
        if self.left is not None:
            seen &= (offset >= -self.left) | (key < int(self.settings["sink_tokens"]))
        return offset, seen

    def exact(self) -> float:
        """Return the worst element in float64. Only what reaches it is computed."""
        given, (b, head, row, dim) = self.tensors, self.index
        group, is_of_keys = given["q"].shape[1] // given["k"].shape[1], self.name in ("dk", "dv")
        rows = torch.arange(given["q"].shape[2]) if is_of_keys else torch.tensor([row])
        offset, in_band = self.band(b, rows)
        total = 0.0
        for h in range(head * group, (head + 1) * group) if is_of_keys else [head]:
            operands = {}
            for x in "qkv":
                descale = self.part(f"{x}_descale", b, h // group) if f"{x}_descale" in given else 1
                values = given[x][b, h][rows] if x == "q" else given[x][b, h // group]
                operands[x] = (values.double().nan_to_num(0, 0, 0) * descale).requires_grad_()
            pairs = {
                x: self.part(x, b, h).expand(given["q"].shape[2], -1)[rows]
                for x in ("mask", "bias", "keep")
                if x in given
            }
            scores = operands["q"] @ operands["k"].T * self.scale
            if cap := float(self.settings.get("softcap", 0)):
                scores = (scores / cap).tanh() * cap
            scores = scores + pairs.get("bias", 0)
            if "alibi_slopes" in given:
                scores = scores - given["alibi_slopes"][h] * offset.abs()
            scores = scores.masked_fill(~(in_band & pairs.get("mask", True)), -torch.inf)
            sink = float(given["sink_logits"][h]) if "sink_logits" in given else -torch.inf
            column = scores.new_full((len(rows), 1), max(sink, -1e300))  # so that no row is empty
            weights = torch.cat([scores, column], 1).softmax(1)[:, :-1]
            weights = weights * pairs.get("keep", 1) / (1 - float(self.settings["dropout_p"]))
            found = weights @ operands["v"]
            if self.name != "out":
                dout = given["dout"][b, h][rows].double()
                (found,) = torch.autograd.grad(found, operands[self.name[1]], dout)
            total += found[row if is_of_keys else 0, dim].item()
        return total

    def again(self, backend: str) -> float:
        """Return the worst element as a backend of SDPA gives it now."""
        if lacking := [
            x for x in (*NOT_IN_SDPA, "softcap") if x in self.tensors or x in self.settings
        ]:
            raise RuntimeError(f"SDPA has no {lacking[0]}")
        device = self.about["device"] if torch.cuda.is_available() else "cpu"
        given = {name: each.to(device) for name, each in self.tensors.items()}
        for name, strides in self.about["strides"].items():
            shape, once = given[name].shape, tuple(slice(None if x else 1) for x in strides)
            laid_out = given[name].new_empty_strided(shape, strides)
            laid_out[once] = given[name][once]
            given[name] = laid_out
        q, k, v = (given[name].requires_grad_("dout" in given) for name in "qkv")
        is_aligned = self.settings["align"] == "top_left" or q.shape[2] == k.shape[2]
        mask, is_causal = given.get("mask"), self.causal and is_aligned and self.left is None
        if not is_causal and not (in_band := self.band(0, torch.arange(q.shape[2]))[1]).all():
            mask = in_band.to(device) & given.get("mask", True)
        if "bias" in given:
            mask = given["bias"] if mask is None else given["bias"].where(mask, -torch.inf)
        with sdpa_kernel(BACKENDS[backend]):
            found = scaled_dot_product_attention(
                q,
                k,
                v,
                mask,
                is_causal=is_causal,
                scale=self.scale,
                enable_gqa=q.shape[1] > k.shape[1],
            )
        if self.name != "out":
            (found,) = torch.autograd.grad(found, given[self.name[1]], given["dout"])
        return float(found.detach()[self.index])


def main(path: str, backend: str | None = None) -> int:
    call = Call(path)
    about, exact = call.about, call.exact()
    print(f"{about['layer']!a} at step {about['step']}, on {about['backend']!a}")
    print(f"{call.name} at {call.index} is {exact:.7g} in float64")

    def is_wrong(source: str, got: float) -> bool:
        wrong = not abs(got - exact) <= (about["allowed"] or sys.float_info.max)
        print(f"{source}: {got:.7g}, which is {'WRONG' if wrong else 'right'}")
        return wrong

    was_wrong = is_wrong("As it was saved", float(call.tensors[call.name][call.index]))
    if (tried := backend or about["backend"].removeprefix("sdpa-")) in BACKENDS:
        try:
            is_still_wrong = is_wrong(f"From SDPA's {tried} backend now", call.again(tried))
        except RuntimeError as error:
            print(f"SDPA's {tried} backend cannot run it here: {error}")
            return 125 if backend else int(was_wrong)
        return int(is_still_wrong if backend else was_wrong)
    return int(was_wrong)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not {*sys.argv[2:]} <= {*BACKENDS}:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(*sys.argv[1:]))
