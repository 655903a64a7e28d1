"""AOTriton's adapters."""

from attncheck.kernels.adapters.library import Library, Table

AOTRITON = Library("torch", "torch for ROCm", "AMD", has_run=False)
# The kernels' files are in no package, so this module is never found.
AOTRITON_SOURCE = Library(
    "aotriton.tritonsrc",
    "",
    "any",
    source="ATTNCHECK_AOTRITON_SOURCE",
    in_triton=True,
)

TABLE: Table = {
    AOTRITON: [
        ("aotriton", "sdpa:attention", "AOTriton, through SDPA"),
        ("aotriton-varlen", "sdpa:varlen", "AOTriton, packed"),
    ],
    AOTRITON_SOURCE: [
        (
            "aotriton-source",
            "source:split",
            "AOTriton's Triton source; off ROCm, only its algorithm",
        ),
        ("aotriton-source-fused", "source:fused", "The same, with its fused backward pass"),
    ],
}
