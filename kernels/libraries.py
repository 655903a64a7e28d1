"""Every adapter, by its name."""

from importlib import import_module

from attncheck.kernels.adapters.library import Adapter

_FOLDERS = (
    *("pytorch", "jax", "onnxruntime", "flash_attention", "flashinfer", "tilegym", "fla"),
    *("vllm", "sglang", "sageattention", "aotriton", "aiter"),
)
ADAPTERS = {
    name: Adapter(description, library, f"{folder}.{place}")
    for folder in _FOLDERS
    for library, rows in import_module(f"attncheck.kernels.adapters.{folder}").TABLE.items()
    for name, place, description in rows
}
