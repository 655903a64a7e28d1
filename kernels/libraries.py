"""Every adapter, by its name, and every entry point that `watch` reads."""

from importlib import import_module
from importlib.util import find_spec

from attncheck.kernels.adapters.entry_point import EntryPoints
from attncheck.kernels.adapters.library import Adapter

_FOLDERS = (
    *("pytorch", "jax", "onnxruntime", "flash_attention", "flashinfer", "tilegym", "fla"),
    *("vllm", "sglang", "sageattention", "aotriton", "aiter", "transformers"),
)
ADAPTERS = {
    name: Adapter(description, library, f"{folder}.{place}")
    for folder in _FOLDERS
    for library, rows in import_module(f"attncheck.kernels.adapters.{folder}").TABLE.items()
    for name, place, description in rows
}


def entry_points() -> EntryPoints:
    modules = (f"attncheck.kernels.adapters.{folder}.calls" for folder in _FOLDERS)
    tables = (import_module(each).ENTRY_POINTS for each in modules if find_spec(each))
    return {place: each for table in tables for place, each in table.items()}
