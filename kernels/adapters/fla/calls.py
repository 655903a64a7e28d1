"""Counting a program's calls to fla."""

from attncheck.kernels.adapters.entry_point import EntryPoints, unread
from attncheck.kernels.adapters.served import DELTA_RULE

ENTRY_POINTS: EntryPoints = {
    f"fla.ops.{place}": unread(name, DELTA_RULE)
    for place, name in {
        "gated_delta_rule.chunk:chunk_gated_delta_rule": "fla-gdn",
        "gated_delta_rule.fused_recurrent:fused_recurrent_gated_delta_rule": "fla-gdn-recurrent",
        "kda.chunk:chunk_kda": "fla-kda",
        "kda.fused_recurrent:fused_recurrent_kda": "fla-kda-recurrent",
        "kda.fused_recurrent:fused_recurrent_kda_fwd": "fla-kda-decode",
    }.items()
}
