"""TileGym's adapters."""

from attncheck.kernels.adapters.library import Library, Table

TILEGYM = Library("tilegym", "pip install 'tilegym[tileiras]'", "NVIDIA")

TABLE: Table = {
    TILEGYM: [
        ("tilegym-fmha", "attention:fmha", "TileGym, inference"),
        ("tilegym-fmha-backward", "attention:fmha_backward", "TileGym, training"),
        ("tilegym-decode", "attention:decode", "TileGym, split-KV decode"),
        ("tilegym-sink", "attention:sink", "TileGym, sink logits"),
        ("tilegym-sink-decode", "attention:sink_decode", "The same, decode"),
        ("tilegym-gemma", "attention:gemma", "TileGym, soft cap and window"),
        ("tilegym-gemma-decode", "attention:gemma_decode", "The same, decode"),
        ("tilegym-mla", "mla:prefill", "TileGym, MLA prefill"),
        ("tilegym-sparse-mla", "mla:sparse", "The same, with top-k indices"),
        ("tilegym-mla-decode", "mla:decode", "TileGym, MLA decode"),
        ("tilegym-mla-decode-split", "mla:decode_split", "The same, split-KV"),
        ("tilegym-gdn", "operators:gdn", "TileGym, the gated delta rule by chunks"),
        ("tilegym-gdn-recurrent", "operators:gdn_recurrent", "The same, token by token"),
        ("tilegym-rope", "operators:rope", "TileGym, RoPE"),
        ("tilegym-rms-norm", "operators:rms_norm", "TileGym, RMS norm"),
    ],
}
