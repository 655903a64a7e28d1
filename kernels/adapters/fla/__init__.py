"""Adapters for fla, the Flash Linear Attention library."""

import dataclasses

from attncheck.kernels.adapters.library import Library, Table

FLA = Library("fla.ops.kda", "pip install fla-core", "any")

TABLE: Table = {
    FLA: [
        ("fla-gdn", "delta_rule:gdn", "fla, the gated delta rule by chunks"),
        ("fla-gdn-recurrent", "delta_rule:gdn_recurrent", "The same, token by token"),
        ("fla-kda-recurrent", "delta_rule:kda_recurrent", "fla, KDA token by token"),
        ("fla-kda-decode", "delta_rule:kda_decode", "The same, one step on a pool of states"),
    ],
    dataclasses.replace(FLA, has_run=False): [("fla-kda", "delta_rule:kda", "fla, KDA by chunks")],
}
