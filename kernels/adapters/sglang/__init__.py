"""SGLang's adapters."""

from attncheck.kernels.adapters.library import Library, Table

SGLANG = Library(
    "sglang",
    "pip install sglang",
    "any",
    hint="it takes release 1.0, whose kernels also load alone from ATTNCHECK_SGLANG_SOURCE",
    source="ATTNCHECK_SGLANG_SOURCE",
    in_triton=True,
)

TABLE: Table = {
    SGLANG: [
        ("sglang-extend", "extend:two_stages", "SGLang's Triton kernel for new tokens on a prefix"),
        ("sglang-extend-unified", "extend:unified", "The same, for deterministic inference"),
        ("sglang-decode", "decode:grouped", "SGLang's Triton decode, with grouped heads"),
        ("sglang-decode-mha", "decode:ungrouped", "The same, with a KV head for each query head"),
        ("sglang-decode-mla", "decode:latent", "The same, on MLA's latent cache"),
        ("sglang-merge", "merge:merge_state", "SGLang's Triton merge of two partial results"),
    ],
}
