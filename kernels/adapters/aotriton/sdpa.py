"""AOTriton, through the flash and efficient backends of torch for ROCm.

This adapter has not been run on an AMD GPU. Its declarations come from reading source.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import attncheck

_OPERATORS = ("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")
# Errors by which torch says that neither backend does a case. Any other is a failure.
_REFUSALS = (
    "No available kernel",
    "No viable backend",
    "cannot produce valid seed and offset outputs when the batch size exceeds",
)


def _release() -> tuple[int, ...]:
    """Return AOTriton's release, from its file name or header, since torch does not report it."""
    numbers = r"(\d+)\.(\d+)(?:\.(\d+))?"
    if given := os.environ.get("ATTNCHECK_AOTRITON_VERSION"):
        if not (found := re.fullmatch(rf"{numbers}(?:b|tp)?", given.strip().lower())):
            raise ImportError(f"ATTNCHECK_AOTRITON_VERSION must be like 0.11b, got {given!r}")
        return tuple(map(int, found.groups("0")))
    home = Path(torch.__file__).parent
    loaded, header = Path("/proc/self/maps"), home / "include/aotriton/config.h"
    for names in (
        loaded.read_text(errors="replace") if loaded.exists() else "",
        " ".join(each.name for each in home.glob("lib/libaotriton*")),
    ):
        if versions := re.findall(rf"libaotriton\w*\.so\.{numbers}", names):
            return max(tuple(int(x or 0) for x in each) for each in versions)  # some are links
    text = header.read_text() if header.exists() else ""
    macros = dict(re.findall(r"define\s+AOTRITON_VERSION_(\w+)\s+(\d+)", text))
    if {"MAJOR", "MINOR"} <= macros.keys():
        return tuple(int(macros.get(each, 0)) for each in ("MAJOR", "MINOR", "PATCH"))
    # A guess would apply another release's known problems.
    raise ImportError("AOTriton's release was not found; set ATTNCHECK_AOTRITON_VERSION, as 0.11b")


_RELEASE = _release()
_DECLARED: dict[str, Any] = {
    "lse_base": "e" if _RELEASE >= (0, 11) else 2,
    "arithmetic": attncheck.Arithmetic(normalised_weights=False),
    "devices": "cuda",
    "versions": {"aotriton": ".".join(map(str, _RELEASE)).removesuffix(".0") + "b"},
}


@attncheck.kernel(
    dtypes=["bf16", "fp16", "fp32"],
    head_dims=range(8, 513, 8),  # torch pads or refuses the others
    value_dims=range(8, 513, 8) if _RELEASE >= (0, 12) else None,
    align="top_left",
    gradients=["q", "k", "v", "bias"],
    **_DECLARED,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    bias: Tensor | None,
    dropout_p: float,
    seed: int,
) -> tuple[Tensor, Tensor | None]:
    """Call SDPA and let torch pick the backend. Only the efficient one takes float32 or a bias."""
    if causal and bias is not None:
        raise attncheck.Unsupported("torch documents is_causal with attn_mask as an error")
    _prefer_aotriton()
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    watch = _Watch()  # type: ignore[no-untyped-call]
    with _declining(), _seeded(q.device, seed if dropout_p else None), sdpa_kernel(backends), watch:
        out = scaled_dot_product_attention(
            q, k, v, bias, dropout_p, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )
    if not watch.results:
        raise attncheck.Unsupported("torch ran neither its flash nor its efficient operator")
    lse = watch.results[1]  # the efficient backend computes it only when a gradient is wanted
    return out, lse[:, :, : q.shape[2]] if lse is not None and lse.numel() else None


@attncheck.kernel(
    head_dims=range(8, 257, 8),
    gradients=["q", "k", "v"],
    align="bottom_right" if _RELEASE >= (0, 11) else "top_left",
    **_DECLARED,
)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    dropout_p: float,
    seed: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    """Call the operator under `varlen_attn`, since that function has no dropout."""
    if _RELEASE < (0, 11) and causal and max_seqlen_q == 1 < max_seqlen_k:
        raise attncheck.Unsupported("torch turns causal off for one query, which is not top-left")
    _prefer_aotriton()
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    with _seeded(q.device, seed if dropout_p else None):
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *lengths, dropout_p, causal, return_debug_mask=False, scale=scale
        )
    if lse.ndim == 3:  # (B, H, longest) before AOTriton 0.12b
        in_use = torch.arange(lse.shape[2], device=lse.device) < cu_seqlens_q.diff()[:, None]
        lse = lse.transpose(0, 1)[:, in_use]
    return out, lse


def _prefer_aotriton() -> None:
    """Make torch use AOTriton. The setting stays, since the backward pass reads it again."""
    # Without this, torch refuses the architectures that AOTriton calls experimental.
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    if hasattr(torch.backends.cuda, "preferred_rocm_fa_library"):  # torch 2.6 has no other
        torch.backends.cuda.preferred_rocm_fa_library("aotriton")


class _Watch(TorchDispatchMode):
    """A mode that keeps the fused operator's results, of which SDPA returns only the first."""

    results: tuple[Any, ...] = ()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares each worker the import of torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.__name__.startswith(_OPERATORS):
            self.results = results
        return results


@contextlib.contextmanager
def _declining() -> Iterator[None]:
    """Turn torch's refusals into `Unsupported`, with the reasons that it gives as warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except RuntimeError as error:
            if not any(refusal in str(error) for refusal in _REFUSALS):
                raise
            said = (str(each.message).split(" (Triggered")[0] for each in caught)
            reasons = [x for x in said if "because:" not in x and "runtime disabled" not in x]
            raise attncheck.Unsupported(" ".join(reasons) or str(error)) from None


def _seeded(device: torch.device, seed: int | None) -> contextlib.ExitStack:
    """Seed the device's own generator, and return a context that puts it back on exit."""
    restore = contextlib.ExitStack()
    if seed is not None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore
