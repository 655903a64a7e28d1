"""From a case to its tensors. A stored case keeps these bits, so nothing here may change."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attncheck.properties.inputs import recipes
from attncheck.reference.attention.sampling import sampled_rows
from attncheck.reference.case import Case
from attncheck.reference.features import FEATURES
from attncheck.reference.features.results.fp8_backward import DOUT_DESCALE, in_fp8
from attncheck.reference.features.storage.quantised import quantise
from attncheck.reference.formats import FORMATS
from attncheck.reference.noise import Noise
from attncheck.reference.problem import Problem, in_use, per_token
from attncheck.reference.quantisation import codes


def build(case: Case, device: torch.device, noise_type: type[Noise] = Noise) -> Problem:
    """Return every input but the dropout mask, which is the kernel's to choose."""
    noise = noise_type(case.seed, device)
    stored: dict[str, Tensor] = {}
    descales: dict[str, Tensor] = {}
    for name, values in zip("qkv", recipes.operands(case, noise), strict=True):
        if name == "v" and case.shared_kv:
            stored["v"] = stored["k"][..., : case.value_dim]
            if "k" in descales:
                descales["v"] = descales["k"]
            if record := case.records.get("k"):
                blocks = slice(-(-case.value_dim // (record.dims or case.head_dim)))
                for each in [x for x in stored if x.startswith("k_")]:
                    stored[f"v{each[1:]}"] = stored[each][..., blocks]
            continue
        layout = getattr(case, f"layout_{name}")
        values, number_format = _broadcast(values, layout), case.format_of(name)
        if record := case.records.get(name):
            if record.descale:
                descales[name] = _whole_descale(case, name, values, noise)
                values = _broadcast(values / descales[name][0, 0].double(), layout)
            stored |= quantise(name, record, values, noise)
            continue
        if number_format != case.dtype:
            descales[name] = _descale(case, name, values, noise)
            # The stored numbers of a broadcast operand are equal, though its descales differ.
            scale = per_token(descales[name], values, case.page_size).double()
            values = _broadcast(values / scale, layout)
        stored[name] = FORMATS[number_format].rounded(values)

    dout = None
    if case.has_gradients:
        values = noise.normal("dout", (case.batch, case.heads_q, case.max_q, case.value_dim))
        values = _broadcast(values, case.layout_do)
        values = values * in_use(case.lengths_q, device) if case.ragged_q else values
        if case.fp8_backward:
            values = in_fp8(case, values).float().double() * DOUT_DESCALE
        dout = FORMATS[case.dtype].rounded(values)
        if case.is_sampled:
            is_checked = torch.zeros((case.max_q, 1), dtype=torch.bool, device=device)
            is_checked[sampled_rows(case), :] = True
            dout = torch.where(is_checked, dout, 0)
    tensors: dict[str, Any] = stored
    so_far = partial(Problem, case=case, dout=dout, descales=descales, **tensors)
    for feature in (each for each in FEATURES if each.is_on(case)):
        tensors |= feature.tensors(case, noise, so_far)
    return so_far(**tensors)


def _broadcast(values: Tensor, layout: str) -> Tensor:
    axis = {"broadcast_batch": 0, "broadcast_heads": 1}.get(layout)
    return values if axis is None else values.narrow(axis, 0, 1).expand_as(values)


def _descale(case: Case, name: str, values: Tensor, noise: Noise) -> Tensor:
    """Return descales near the usual amax / largest, all distinct so that a wrong one shows."""
    peaks = values.abs().amax(3).reshape(case.batch, case.heads_kv, -1)
    if case.fp8_scale == "page" and name != "q":
        peaks = torch.nn.functional.pad(peaks, (0, -case.max_k % case.page_size))
        peaks = peaks.view(case.batch, case.heads_kv, -1, case.page_size).amax(3)
    elif case.fp8_scale == "tensor":
        peaks = peaks.amax().view(1, 1, 1)
    else:
        peaks = peaks.amax(2, keepdim=True)
    headroom = 1 + 3 * noise.uniform(f"{name} descale", peaks.shape)
    descale = torch.where(peaks > 0, peaks, 1) * headroom * (1 / FORMATS[case.fp8].largest)
    return descale.float().expand(case.batch, case.heads_kv, -1).contiguous()


def _whole_descale(case: Case, name: str, values: Tensor, noise: Noise) -> Tensor:
    """Return one descale that brings a quantised operand's largest scale to between 20 and 80."""
    peak = codes.tightest_scales(case.records[name], values).amax()
    descale = torch.where(peak > 0, peak, 1) * (1 + noise.uniform(f"{name} descale", (1,))) * 0.025
    return descale.float().expand(case.batch, case.heads_kv, 1).contiguous()
