"""Attention's optional features. Each has a class, and the rest of attncheck loops over these."""

from attncheck.reference.base_case import Changes, features_of
from attncheck.reference.case import OFF, Case
from attncheck.reference.features import sizes
from attncheck.reference.features.feature import Feature
from attncheck.reference.features.functions import mods
from attncheck.reference.features.masks import (
    block_sparse,
    chunks,
    diagonal,
    mask,
    ranges,
    ranks,
    trees,
)
from attncheck.reference.features.results import fp8_backward, max_logit, output
from attncheck.reference.features.scores import alibi, bias, dropout, scale, sink_logits, softcap
from attncheck.reference.features.storage import (
    append,
    fp8,
    layouts,
    paging,
    quantised,
    rotary,
    splits,
    varlen,
)
from attncheck.reference.fields import LAYOUT_FIELDS
from attncheck.reference.problem import Problem

# Score functions are applied in this order, and then score terms are added in it.
FEATURES: tuple[Feature, ...] = (
    scale.Scale(),
    diagonal.Causal(),
    diagonal.Align(),
    diagonal.LeftWindow(),
    diagonal.RightWindow(),
    diagonal.SinkTokens(),
    sink_logits.SinkLogits(),
    softcap.Softcap(),
    bias.Bias(),
    alibi.Alibi(),
    dropout.Dropout(),
    splits.Splits(),
    mask.Mask(),
    mask.TopK(),
    sizes.SharedKv(),
    varlen.Varlen(),
    paging.Paging(),
    fp8.Fp8(),
    *map(layouts.Layout, LAYOUT_FIELDS),
    sizes.Gqa(),
    sizes.UnequalDims(),
    chunks.Chunks(),
    ranges.Ranges(),
    trees.Tree(),
    block_sparse.BlockSparse(),
    mods.MaskMod(),
    mods.ScoreMod(),
    quantised.QuantisedOperands(),
    append.Append(),
    rotary.Rotary(),
    output.OutBuffer(),
    output.OutDtype(),
    max_logit.MaxLogit(),
    fp8_backward.Fp8Backward(),
    ranks.Ranks(),
)
_GIVEN = {feature.field: feature for feature in FEATURES}
# In the order of the case's fields. A new field comes last, and so disturbs no earlier draw.
BY_FIELD = {name: _GIVEN[name] for name in Case.schema.facts if name in _GIVEN}

# Shrinking drops features in this order, the costly ones first. Any that it lacks go before them.
_DROPPED = (
    *("dropout_p", "fp8", "paging", "varlen", "num_splits", "mask", "bias", "alibi", "softcap"),
    *("sink_logits", "sink_tokens", "window_left", "window_right", "causal", "scale"),
    *("shared_kv", *LAYOUT_FIELDS, "gqa", "unequal_dims"),
)
SWITCHES = (*(name for name in OFF if name not in _DROPPED), *_DROPPED)


def removals(case: Case) -> dict[str, Changes]:
    """Return, for each feature that is on, the changes that switch it off."""
    present = features_of(case)
    return {name: BY_FIELD[name].without(case) for name in SWITCHES if name in present}


def features_in(problem: Problem) -> list[Feature]:
    """Return the features that act on the problem. One with a tensor acts while that is there."""
    case = problem.case
    return [
        x
        for x in FEATURES
        if (x.is_on(case) if x.tensor is None else vars(problem)[x.tensor] is not None)
    ]


def spanning(case: Case, axis: str) -> list[str]:
    """Return the keywords of the tensors, such as a mask, that have this axis of "bhqk" in full."""
    axes = (each.score_axes(case) for each in FEATURES if each.is_on(case))
    return [name for each in axes for name, spanned in each.items() if axis in spanned]


def can_be_cut(case: Case, axis: str, *, in_place: bool = False) -> bool:
    """Return whether some of its sequences, queries or keys ("b", "q", "k") make a like problem.

    They stay `in_place` if they keep their indices, and the queries their diagonals.
    """
    letters = {axis, axis.upper() * in_place}
    return all(letters & {*each.cuts(case)} for each in FEATURES if each.is_on(case))
