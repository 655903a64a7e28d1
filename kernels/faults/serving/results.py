"""Faults in outputs of other formats, in the largest logit, and in FP8 gradients."""

from torch import Tensor

from attncheck.kernels.faults.catalogue import planted
from attncheck.kernels.sound.flash import Results
from attncheck.kernels.sound.masking import Window, diagonals
from attncheck.kernels.sound.serving import dense
from attncheck.kernels.sound.serving import results as twin

CLASS = "other results"


@planted(CLASS)
def fp8_output_rounded_before_scaling(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, out_descale: Tensor
) -> Results:
    """With one query, the output is cast to FP8 before it is divided by its descale, too."""
    visible = diagonals(q, k, causal, (None, None))
    out, lse = dense.attend(dense.scores_of(q, k, scale), visible, v, q.dtype)
    out = out.float().clamp(-448, 448).to(twin.FP8) if q.shape[2] == 1 else out
    return (out.float() / out_descale).to(twin.FP8), lse


@planted(CLASS, **twin.WIDE)
def fp32_output_passes_through_16_bits(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Beyond 64 keys, the float32 output is only a copy of one in the input dtype."""
    out, lse, largest = twin.wide_output(q, k, v, scale=scale, causal=causal, window=(None, None))
    return out.to(q.dtype).float() if k.shape[2] > 64 else out, lse, largest


@planted(CLASS, **twin.WIDE)
def max_logit_counts_hidden_keys(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window
) -> tuple[Tensor, Tensor, Tensor]:
    """The largest logit is taken before the window's left side is masked."""
    out, lse, _ = twin.wide_output(q, k, v, scale=scale, causal=causal, window=window)
    return (
        out,
        lse,
        twin.wide_output(q, k, v, scale=scale, causal=causal, window=(None, window[1]))[2],
    )


@planted(CLASS)
def fp8_ds_is_not_scaled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    dout: Tensor | None,
) -> dict[str, Tensor]:
    """dS is never scaled up before it is cast to FP8, so that small ones vanish."""

    def rounded(ds: Tensor) -> Tensor:
        return twin.in_fp8(ds, ds.abs().amax().clamp_min(448))

    operands = twin.real(q, q_descale), twin.real(k, k_descale), twin.real(v, v_descale)
    return twin.both_passes(
        *operands, None if dout is None else dout.float(), scale, causal, rounded
    )


@planted(CLASS)
def fp8_dq_has_the_first_heads_descale(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    dout: Tensor | None,
) -> dict[str, Tensor]:
    """dQ is multiplied by the descale of K's first head."""
    operands = twin.real(q, q_descale), twin.real(k, k_descale), twin.real(v, v_descale)
    results = twin.both_passes(*operands, None if dout is None else dout.float(), scale, causal)
    if dout is not None:
        results["dq"] = twin.real(results["dq"], k_descale[:, :1] / k_descale).bfloat16()
    return results
