"""AOTriton's adapters."""

from attncheck.kernels.adapters.library import Library, Table

AOTRITON = Library("torch", "torch for ROCm", "AMD", has_run=False)

TABLE: Table = {
    AOTRITON: [
        ("aotriton", "sdpa:attention", "AOTriton, through SDPA"),
        ("aotriton-varlen", "sdpa:varlen", "AOTriton, packed"),
    ],
}
