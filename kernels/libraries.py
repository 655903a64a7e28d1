"""Which library each adapter needs, and finding out whether it is there without importing it."""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import sys
from dataclasses import dataclass

import torch

from attncheck.kernels.contract import Kernel
from attncheck.reference.errors import Unavailable

NOT_YET_RUN = "adapter not yet run on hardware"


@dataclass(frozen=True)
class Library:
    module: str  # that shows that it is installed
    install: str  # what to do if it is not
    gpu: str | None  # NVIDIA, AMD or any; None if a CPU will do
    has_run: bool = True  # its adapters have been run on hardware

    def require(self, device: torch.device) -> None:
        vendor = "AMD" if torch.version.hip else "NVIDIA"
        lacks = [] if _is_installed(self.module) else [self.install]
        if self.gpu and (device.type != "cuda" or self.gpu not in ("any", vendor)):
            lacks.append("a GPU" if self.gpu == "any" else f"an {self.gpu} GPU")
        if lacks:
            raise Unavailable(f"needs {', and '.join(lacks)}")


@dataclass(frozen=True)
class Adapter:
    description: str
    library: Library
    place: str  # file:function, in `adapters/`

    def __call__(self, device: torch.device) -> Kernel:
        self.library.require(device)
        file, _, function = self.place.partition(":")
        try:
            module = importlib.import_module(f"attncheck.kernels.adapters.{file}")
        except Exception as error:
            why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            raise Unavailable(f"cannot import {self.library.module}: {why}") from None
        found: Kernel = getattr(module, function)
        return dataclasses.replace(found, source=f"{module.__file__}:{function}")


def _is_installed(module: str) -> bool:
    """`find_spec` would import a module's parents."""
    if sys.modules.get(module):
        return True
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return False
    for name in rest:
        places = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, list(places)) if places else None
    return spec is not None


ADAPTERS: dict[str, Adapter] = {}
