"""The optional features of a case: what a failure may need, and what coverage counts."""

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


def family(feature: str) -> str:
    """The name under which a summary lists a feature."""
    return "layouts" if feature in LAYOUT_FIELDS else feature
