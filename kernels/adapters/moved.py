"""The adapters' module names in the first release, which its run folders and reproducers hold."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    **{f"aiter_{x}": f"aiter.{x}" for x in ("attention", "fp8", "prefill")},
    **{f"flash_attention_{x}": f"flash_attention.version_{x}" for x in "234"},
    **{f"flashinfer_{x}": f"flashinfer.{x}" for x in ("batch_decode", "batch_prefill", "single")},
    **{f"tilegym_{x}": f"tilegym.{x}" for x in ("attention", "mla")},
    "aotriton_sdpa": "aotriton.sdpa",
    "flex": "pytorch.flex",
    "jax_attention": "jax.attention",
    "sdpa_lower_right": "pytorch.lower_right",
    "torch_varlen": "pytorch.varlen",
}


class MovedAdapters(MetaPathFinder, Loader):
    """It imports each old name as the very module that has taken its place."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        package, name = fullname.rpartition(".")[::2]
        return ModuleSpec(fullname, self) if package == __package__ and name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        package, _, name = module.__name__.rpartition(".")
        sys.modules[module.__name__] = importlib.import_module(f"{package}.{MOVED[name]}")
