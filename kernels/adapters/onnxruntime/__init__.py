"""ONNX Runtime's adapters."""

from attncheck.kernels.adapters.library import Library, Table

ONNXRUNTIME = Library(
    "onnxruntime", "pip install onnxruntime onnx", None, hint="the adapter needs onnx too"
)

TABLE: Table = {
    ONNXRUNTIME: [
        ("onnxruntime-gqa", "group_query:attention", "ONNX Runtime's GroupQueryAttention, CPU"),
        ("onnxruntime-mha", "multi_head:attention", "ONNX Runtime's MultiHeadAttention, CPU"),
    ]
}
