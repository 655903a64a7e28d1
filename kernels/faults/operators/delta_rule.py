"""Faults of the gated delta rule. Each is our chunked kernel, with one thing done wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import Kernel, kernel
from attncheck.kernels.delta_rule import chunked
from attncheck.kernels.faults.catalogue import planted

Results = tuple[Tensor, Tensor | None]
_CLASS = "gated delta rule"
_OPERANDS = ("q", "k", "v", "g", "beta")
_WORKSPACE: dict[torch.Size, Tensor] = {}


def _with_every_feature(function: Callable[[dict[str, Any]], Results]) -> Kernel:
    """Make a kernel like `chunked` of a function that takes its arguments by name."""

    def delta_rule(*operands: Tensor, **keywords: Any) -> Results:
        return function(dict(zip(_OPERANDS, operands, strict=True)) | keywords)

    vars(delta_rule)["__wrapped__"] = chunked
    delta_rule.__doc__ = function.__doc__
    return kernel(
        delta_rule, name=function.__name__, head_dims=(16, 32, 64), value_dims=(16, 32, 64)
    )


_planted = planted(_CLASS, maker=_with_every_feature)


def _sound(given: dict[str, Any], **changes: Any) -> Results:
    results: Results = chunked(**given | changes)
    return results


@_planted
def decay_is_2_percent_off(given: dict[str, Any]) -> Results:
    """Every gate is 2% too strong."""
    return _sound(given, g=given["g"] * 1.02)


@_planted
def chunk_starts_without_decay(given: dict[str, Any]) -> Results:
    """Each later chunk's first token does not decay the state. Packed sequences count together."""
    kept = torch.ones_like(given["g"])
    kept[:, given["chunk_size"] :: given["chunk_size"]] = 0
    return _sound(given, g=given["g"] * kept)


@_planted
def partial_chunk_misses_the_state(given: dict[str, Any]) -> Results:
    """After whole chunks, the tokens of a partial one are not written to the final state."""
    (out, state), tokens = _sound(given), given["v"].shape[1]
    whole = tokens - tokens % given["chunk_size"]
    if whole and state is not None and given["cu_seqlens"] is None:
        state = _sound(given, **{name: given[name][:, :whole] for name in _OPERANDS})[1]
    return out, state


@_planted
def state_runs_into_the_next_sequence(given: dict[str, Any]) -> Results:
    """Without initial states, packed sequences are not told apart in the output."""
    out, state = _sound(given)
    if given["cu_seqlens"] is not None and given["initial_state"] is None:
        out = _sound(given, cu_seqlens=None)[0]
    return out, state


@_planted
def empty_sequence_loses_its_state(given: dict[str, Any]) -> Results:
    """A sequence with no token ends with a state of 0, and not with its initial one."""
    out, state = _sound(given)
    if given["cu_seqlens"] is not None and state is not None:
        state = state * (given["cu_seqlens"].diff() > 0).view(-1, 1, 1, 1)
    return out, state


@_planted
def value_heads_are_interleaved(given: dict[str, Any]) -> Results:
    """Value head h uses key head h % H."""
    group = given["v"].shape[2] // given["k"].shape[2]
    return _sound(given, **{name: given[name].repeat(1, 1, group, 1) for name in "qk"})


@_planted
def square_state_is_not_transposed(given: dict[str, Any]) -> Results:
    """The state's layout is guessed from its shape."""
    is_square = given["k"].shape[3] == given["v"].shape[3]
    return _sound(given, state_layout="kv" if is_square else given["state_layout"])


@_planted
def beta_is_clamped_to_1(given: dict[str, Any]) -> Results:
    """A beta over 1, which gives the state negative eigenvalues, is cut off."""
    return _sound(given, beta=given["beta"].where(given["beta"] <= 1, 1))


@_planted
def channel_gates_are_averaged(given: dict[str, Any]) -> Results:
    """Every channel decays by its head's mean gate."""
    return _sound(given, g=given["g"].mean(3) if given["g"].dim() == 4 else given["g"])


@_planted
def strong_decay_overflows(given: dict[str, Any]) -> Results:
    """The decay between two tokens is a quotient of exps, which is 0 / 0 when they underflow."""
    out, state = _sound(given)
    so_far = given["g"].detach()[:, : given["chunk_size"]].sum(1).amin().exp()
    return out * (so_far / so_far).to(out.dtype), state


@_planted
def normalising_lacks_eps(given: dict[str, Any]) -> Results:
    """Q and K are divided by their exact lengths, however short."""
    if not given["normalise"]:
        return _sound(given)
    unit = {x: torch.nn.functional.normalize(given[x].float(), dim=3) for x in "qk"}
    return _sound(given, normalise=False, **{x: y.to(given[x].dtype) for x, y in unit.items()})


@_planted
def padded_slot_writes_the_last_state(given: dict[str, Any]) -> Results:
    """An index of -1 counts from the end of the pool."""
    if given["state_pool"] is None:
        return _sound(given)
    return _sound(given, state_indices=given["state_indices"] % len(given["state_pool"]))


@_planted
def dg_ignores_the_final_state(given: dict[str, Any]) -> Results:
    """The gradient of the final state does not reach the gates."""
    out, state = _sound(given)
    return out, state if state is None else _sound(given, g=given["g"].detach())[1]


@_planted
def later_tokens_set_the_scale(given: dict[str, Any]) -> Results:
    """V is held in 16-bit fixed point, with one scale for all tokens of a head."""
    v = given["v"].float()
    step = v.detach().abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / 2**15
    fixed = v + ((v / step).round() * step - v).detach()
    return _sound(
        given, v=fixed.to(torch.bfloat16) if given["v"].dtype == torch.bfloat16 else given["v"]
    )


@_planted
def state_comes_from_the_last_call(given: dict[str, Any]) -> Results:
    """Without an initial state, it goes on from the one that its workspace still holds."""
    out, state = _sound(given)
    if state is not None:
        if given["initial_state"] is None and (old := _WORKSPACE.get(state.shape)) is not None:
            out, state = _sound(given, initial_state=old.to(state.device))
            assert state is not None
        _WORKSPACE.clear()
        _WORKSPACE[state.shape] = state.detach().clone()
    return out, state


@_planted
def decode_skips_the_decay(given: dict[str, Any]) -> Results:
    """The path for one token does not decay the state."""
    return _sound(given, g=given["g"] * (given["g"].shape[1] > 1))
