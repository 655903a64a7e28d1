"""Adapters for PyTorch's attention functions, other than the backends of plain SDPA."""

from attncheck.kernels.adapters.library import Library, Table

TORCH_ON_A_GPU = Library(
    "torch.nn.attention.flex_attention",
    "torch 2.9 or later",
    "any",
    hint="it needs torch 2.9 or later",
)
TORCH_VARLEN = Library("torch.nn.attention.varlen", "torch 2.11 or later", "any")
TORCH = Library("torch", "torch", None)

TABLE: Table = {
    TORCH: [("sdpa-lower-right", "lower_right:attention", "PyTorch SDPA, bottom-right causal")],
    TORCH_VARLEN: [("torch-varlen", "varlen:attention", "PyTorch's varlen_attn")],
    TORCH_ON_A_GPU: [
        ("flex", "flex:dynamic", "FlexAttention, compiled for any length"),
        ("flex-static", "flex:static", "FlexAttention, compiled for each shape"),
        ("flex-mods", "flex:mods", "FlexAttention, with a score_mod and a mask_mod"),
    ],
}
