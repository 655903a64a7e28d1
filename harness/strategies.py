"""Hypothesis strategies for cases.

`cases()` draws whole cases. `shapes()` draws plain ones, and each of the others takes a case and
switches one feature on, so they compose with `flatmap`:

    shapes(dtype="bf16").flatmap(windows).flatmap(sink_tokens)

All of them take case fields as keywords: one value, a list or a range. Constraints that no case
can meet raise `InputError`.
"""

from attncheck.properties.strategies import (
    alibis,
    biases,
    cases,
    causal_masks,
    dropouts,
    fp8_caches,
    layouts,
    masks,
    paged_caches,
    scales,
    shapes,
    sink_logits,
    sink_tokens,
    softcaps,
    splits,
    values,
    varlens,
    windows,
)

__all__ = [
    "alibis",
    "biases",
    "cases",
    "causal_masks",
    "dropouts",
    "fp8_caches",
    "layouts",
    "masks",
    "paged_caches",
    "scales",
    "shapes",
    "sink_logits",
    "sink_tokens",
    "softcaps",
    "splits",
    "values",
    "varlens",
    "windows",
]
