"""Adapters for fla, the Flash Linear Attention library."""

from attncheck.kernels.adapters.library import Library, Table

FLA = Library("fla.ops.kda", "pip install fla-core", "any")

TABLE: Table = {
    FLA: [
        ("fla-gdn", "delta_rule:gdn", "fla, the gated delta rule by chunks"),
        ("fla-gdn-recurrent", "delta_rule:gdn_recurrent", "The same, token by token"),
        ("fla-kda", "delta_rule:kda", "fla, KDA by chunks"),
        ("fla-kda-recurrent", "delta_rule:kda_recurrent", "The same, token by token"),
        ("fla-kda-decode", "delta_rule:kda_decode", "The same, one step on a pool of states"),
    ],
}
