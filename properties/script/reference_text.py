"""Attention in float64 as a few lines of plain torch, with only the features that a case has."""

import re
import textwrap
from collections.abc import Iterator

from torch import Tensor

from attncheck.kernels.contract import Kernel
from attncheck.properties.calling.call import Call
from attncheck.properties.calling.storage import Storage
from attncheck.properties.readback import dropout
from attncheck.properties.script import operands_text
from attncheck.properties.script.data import Data
from attncheck.properties.script.operands_text import key_lengths
from attncheck.reference.attention.blocks import Block
from attncheck.reference.band import Band
from attncheck.reference.features import BY_FIELD, features_in
from attncheck.reference.features.feature import ScoreFunction, ScoreTerm, Script
from attncheck.reference.features.masks.ranges import Ranges
from attncheck.reference.tensors import DIFFERENTIABLE, GRADIENTS, RESULTS, ROW_STATISTICS

_POSITIONS = (
    "i = torch.arange(lengths_q[b], device=device)[:, None]",
    "j = torch.arange(lengths_k[b], device=device)",
    "i = i + lengths_k[b] - lengths_q[b]  # the last query stands at the last key",
)
_RANKS = """\
own_lengths = {lengths}

def among_all(x, b):
    \"\"\"Put this rank's keys in their places, with zeros for the others.\"\"\"
    whole = x.new_zeros(x.shape[0], lengths_k[b], x.shape[2])
    whole[:, torch.arange(lengths_k[b], device=device) // {run} % {ranks} == {rank}] = x
    return whole

def keys(x, b):
    return among_all(own_keys(x, b), b)"""


def reference(kernel: Kernel, call: Call, tensor: str, data: Data, wanted: Tensor | None) -> str:
    """Return code that defines `queries(x, b)`, `keys(x, b)` and `expected(b)` from `given`.

    `wanted` has the expected values, where a few lines could not compute them from `given`.
    """
    case, translation = call.problem.case, call.translation
    lengths = f"lengths_q, lengths_k = {_listed(case.lengths_q)}, {_listed(case.lengths_k)}"
    parts = [lengths, _taking("queries", "lengths_q", translation.queries, call)]
    parts.append(_taking("keys", key_lengths(call), translation.keys, call))
    if translation.outputs is not translation.queries:
        parts.append(_taking("outputs", "lengths_q", translation.outputs, call))
    if case.cp_world_size > 1:
        numbers = {"run": case.cp_interleave, "ranks": case.cp_world_size, "rank": case.cp_rank}
        parts[2] = parts[2].replace("def keys(", "def own_keys(")
        parts.append(_RANKS.format(lengths=_listed(case.own_lengths_k), **numbers))
    steps = (
        _steps(kernel, call, tensor, data)
        if wanted is None
        else _stored(call, tensor, wanted, data)
    )
    body = textwrap.indent("\n".join(steps), "    ")
    if tensor.endswith("_cache"):
        lines = [*operands_text.stored(call, tensor[0], ""), f"return {tensor[0]}"]
        parts.append("\n    ".join(["def cache(b):", *lines]))
    return "\n\n".join([*parts, f"def expected(b):\n{body}"])


def _stored(call: Call, tensor: str, wanted: Tensor, data: Data) -> Iterator[str]:
    yield "# These are the results of attncheck's float64 reference."
    values, side = data.compact("wanted", wanted), RESULTS[tensor].side
    yield f"return {values}[b, :, : lengths_{side}[b]]" if side else f"return {values} * (b == 0)"


def taken(call: Call, tensor: str, of: str) -> str:
    """Return an expression for sequence `b` of a result as the kernel gave it."""
    if tensor.endswith("_cache"):
        return "cache(b)"
    if tensor == "out":
        scaled = ' * given["out_descale"]' * call.problem.case.has_fp8_out
        return f"{_outputs(call)}({of}, b){scaled}"
    if tensor not in ROW_STATISTICS:
        return f"{'keys' if RESULTS[tensor].side == 'k' else 'queries'}({of}, b)"
    if call.translation.queries.flat:
        return f"queries({of}.T[..., None], b)"
    return f"{of}[b, :, : lengths_q[b], None].double()"


def _outputs(call: Call) -> str:
    return "queries" if call.translation.outputs is call.translation.queries else "outputs"


def _listed(numbers: tuple[int, ...]) -> str:
    is_uniform = len({*numbers}) == 1 < len(numbers)
    return f"[{numbers[0]}] * {len(numbers)}" if is_uniform else f"{[*numbers]}"


def _taking(name: str, lengths: str, storage: Storage, call: Call) -> str:
    lines = [f"def {name}(x, b):", '    """(heads, length, dim)"""']
    turned = ".transpose(0, 1)" * (storage.head_axis > storage.token_axis)
    if storage.paged:
        lines.append(
            f"    pages = [x[page].double(){turned} for page in {operands_text.pages(call)}]"
        )
        joined = f"torch.cat(pages or [x[0].double(){turned}], 1)"
        lines.append(f"    return {joined}[:, : {lengths}[b]]")
    elif storage.flat:
        lines.append(f"    start = {storage.starts[:-1].tolist()}[b]")
        lines.append(f"    return x[start : start + {lengths}[b]].double(){turned}")
    else:
        lines.append(f"    return x[b].double(){turned}[:, : {lengths}[b]]")
    return "\n".join(lines)


def _steps(kernel: Kernel, call: Call, tensor: str, data: Data) -> Iterator[str]:
    case, tensors = call.problem.case, call.tensors()
    repeat = ".repeat({}, 1, 1)" if kernel.interleaved else ".repeat_interleave({}, 0)"
    each_head = repeat.format(case.group) * case.gqa
    for name in "qkv"[: 3 - case.shared_kv]:
        yield from operands_text.stored(call, name, each_head)
    yield from operands_text.served(call)
    if tensor.endswith("_cache"):
        yield f"return {tensor[0]}"
        return
    yield from (f'{x} = given["{x}"].double()' for x in DIFFERENTIABLE[3:] if x in tensors)
    if tensor in GRADIENTS:
        yield f"{GRADIENTS[tensor]} = leaf = {GRADIENTS[tensor]}.detach().requires_grad_()"
    if case.shared_kv:
        yield f"v = k[..., : {case.value_dim}]"
    yield f"scores = q @ k{each_head}.mT * {case.softmax_scale!r}"
    yield from _scores(call, each_head, data)
    if tensor == "max_logit":
        yield "return scores.amax(2, keepdim=True)"
        return
    if case.sink_logits:
        scaled = f" * {case.softmax_scale!r}" * kernel.scaled_sinks
        yield f"sink = sink_logits[:, None, None]{scaled}"
        yield "scores = torch.cat([scores, sink.expand(-1, lengths_q[b], 1)], 2)"
    if tensor == "lse":
        in_its_base = " / 0.6931471805599453" * (kernel.lse_base == "2")
        lse = f"scores.logsumexp(2, keepdim=True){in_its_base}"
        if kernel.empty_lse is not None and not case.sink_logits:
            lse = f'({lse}).nan_to_num(neginf=float("{kernel.empty_lse}"))'
        yield f"return {lse}"
        return
    yield "empty = scores.isneginf().all(2, keepdim=True)  # such a row gives 0"
    yield "weights = scores.masked_fill(empty, 0).softmax(2).masked_fill(empty, 0)"
    if case.sink_logits:
        yield "weights = weights[..., :-1]"
    if (keep := call.problem.keep) is not None:
        keep = call.translation.regrouped("keep", keep) if kernel.interleaved else keep
        yield "# The weights that the kernel kept, read from its output with Q = 0 and one-hot V."
        yield f"keep = {data.compact('keep', keep)}[b, :, : lengths_q[b], : lengths_k[b]]"
        yield f"weights = weights * keep / {dropout.keep_p_text(call.problem)}"
    yield f"out = weights @ v{each_head}"
    dout = f'{_outputs(call)}(given["dout"], b)'
    if "dout" in tensors and tensors["dout"].element_size() == 1:
        dout += ' * given["dout_descale"]'
    if tensor == "out":
        yield "return out"
    elif "dlse" in tensors:
        in_its_base = " / 0.6931471805599453" * (kernel.lse_base == "2")
        yield f"lse = scores.masked_fill(empty, 0).logsumexp(2, keepdim=True){in_its_base}"
        yield "dlse = " + taken(call, "lse", 'given["dlse"]')
        yield f"return torch.autograd.grad([out, lse], leaf, [{dout}, dlse])[0]"
    else:
        yield f"return torch.autograd.grad(out, leaf, {dout})[0]"


def _scores(call: Call, each_head: str, data: Data) -> list[str]:
    """Return the lines that change the scores, then those of the band, then those of any mask."""
    case, features = call.problem.case, features_in(call.problem)
    own = f"[:{case.batch}]" * (call.parts is not None)  # the call may have further sequences
    part = f"{own}.expand({case.batch}, -1, -1, -1)[b, :, : lengths_q[b], : lengths_k[b]]"
    pieces = Script(call.tensors(), part, each_head)
    changing = [x for kind in (ScoreFunction, ScoreTerm) for x in features if isinstance(x, kind)]
    lines = [line for x in changing for line in x.script(case, pieces)]
    (_, left, right, sinks, *_), hidden = Band.of(case), []
    if right is not None:
        hidden.append(f"j > i + {right}" if right else "j > i")
    if left is not None:
        hidden.append(f"(j < i - {left}) & (j >= {sinks})" if sinks else f"j < i - {left}")
    if revealing := [x for x in features if isinstance(x, Ranges)]:
        outside = " | ".join(f"({each})" for each in hidden) or "j < 0"
        lines += [f"outside = {outside}", *revealing[0].script(case, pieces)]
        hidden = ["outside"]
    lines += [f"scores = scores.masked_fill({each}, -torch.inf)" for each in hidden]
    masks = [x for x in features if x not in (*changing, *revealing)]
    lines += [line for x in masks for line in x.script(case, pieces)]
    if case.mask_mod:
        shown = BY_FIELD["mask_mod"].visible(call.problem, Block(slice(None)))
        assert shown is not None
        lines.append("# What the kernel's mask_mod gives for each score.")
        lines.append(
            f"scores = scores.masked_fill(~{data.compact('shown', shown)}{part}, -torch.inf)"
        )
    if uses := [n for n, line in enumerate(lines) if re.search(r"\b[ij]\b", line)]:
        lines[uses[0] : uses[0]] = _POSITIONS[: 2 + (case.align == "bottom_right")]
    return lines
