"""The optional features of a case: what a failure may need, and what coverage counts."""

from typing import Any

from attncheck.reference.case import DEFAULTS, Case
from attncheck.reference.fields import LAYOUT_FIELDS

FEATURES = (
    *("dropout_p", "fp8", "paging", "varlen", "num_splits", "mask", "bias", "alibi", "softcap"),
    *("sink_logits", "sink_tokens", "window_left", "window_right", "causal", "scale"),
    *("shared_kv", *LAYOUT_FIELDS, "gqa", "unequal_dims"),
)
# The value of each feature when it is off.
OFF = {name: DEFAULTS.get(name, False) for name in FEATURES}


def features_of(case: Case) -> frozenset[str]:
    return frozenset(name for name, off in OFF.items() if getattr(case, name) != off)


def without(case: Case, feature: str) -> dict[str, Any]:
    """The changes that switch a feature off."""
    if feature == "gqa":
        return {"heads_kv": case.heads_q}
    if feature == "unequal_dims":
        return {"value_dim": case.head_dim}
    changes = {feature: DEFAULTS[feature]}
    if feature == "varlen":
        changes["seq_q"] = case.max_q
    if feature in ("varlen", "paging") and "none" in (case.varlen, case.paging):
        changes["seq_k"] = case.max_k
    if feature == "paging" and case.fp8_scale == "page":
        changes["fp8_scale"] = "head"
    return changes


def family(feature: str) -> str:
    """The name under which a summary lists a feature."""
    return "layouts" if feature in LAYOUT_FIELDS else feature
