"""SageAttention's adapters."""

from attncheck.kernels.adapters.library import Library, Table

SAGEATTENTION = Library(
    "sageattention",
    "pip install sageattention==1.0.6",
    "any",
    source="ATTNCHECK_SAGEATTENTION_SOURCE",
)

TABLE: Table = {
    SAGEATTENTION: [
        ("sageattention", "version_1:dense", "SageAttention 1, which rounds Q and K to INT8"),
        ("sageattention-varlen", "version_1:varlen", "The same, on packed sequences"),
    ],
}
