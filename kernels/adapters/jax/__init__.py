"""JAX's adapters."""

from attncheck.kernels.adapters.library import Library, Table

JAX = Library("jax", "pip install jax", None)
JAX_CUDA = Library("jax", "pip install 'jax[cuda13]'", "NVIDIA")

TABLE: Table = {
    JAX: [("jax-xla", "attention:xla", "JAX's dot_product_attention, XLA")],
    JAX_CUDA: [("jax-cudnn", "attention:cudnn", "JAX's dot_product_attention, cuDNN")],
}
