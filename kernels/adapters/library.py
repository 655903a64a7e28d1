"""What an adapter needs, and finding out whether that is there without importing it."""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path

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
    hint: str = ""  # what may help if it is there and cannot be imported
    on_rocm: "Library | None" = None  # if it differs there
    source: str | None = None  # the environment variable that may name a folder of its source
    in_triton: bool = False  # so Triton's interpreter can stand in for the GPU

    def require(self, device: torch.device) -> None:
        vendor = "AMD" if torch.version.hip else "NVIDIA"
        lacks = [self._missing_files()]
        if self.in_triton and not _is_installed("triton"):
            lacks.append("pip install triton")
        is_interpreted = self.in_triton and os.environ.get("TRITON_INTERPRET") == "1"
        has_gpu = device.type == "cuda" and self.gpu in ("any", vendor)
        if self.gpu and not has_gpu and not is_interpreted:
            gpu = "a GPU" if self.gpu == "any" else f"an {self.gpu} GPU"
            lacks.append(gpu + " or TRITON_INTERPRET=1" * self.in_triton)
        if any(lacks):
            raise Unavailable(f"needs {', and '.join(filter(None, lacks))}")

    def _missing_files(self) -> str:
        if self.source and (folder := os.environ.get(self.source)):
            is_there = Path(folder).expanduser().is_dir()
            return "" if is_there else f"a folder in {self.source}, and {folder} is none"
        ways = [self.install, self.source and f"its source folder in {self.source}"]
        return "" if _is_installed(self.module) else ", or ".join(filter(None, ways))


@dataclass(frozen=True)
class Adapter:
    description: str
    library: Library
    place: str  # folder.file:function, in `adapters/`

    def __call__(self, device: torch.device) -> Kernel:
        library = (torch.version.hip and self.library.on_rocm) or self.library
        library.require(device)
        file, _, function = self.place.partition(":")
        try:
            module = importlib.import_module(f"attncheck.kernels.adapters.{file}")
        except Exception as error:
            why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            why = "; ".join(filter(None, [why, library.hint]))
            raise Unavailable(f"cannot import {library.module}: {why}") from None
        if needs := getattr(module, "NEEDS", {}).get(function):
            raise Unavailable(f"needs {needs}")
        found: Kernel = getattr(module, function)
        return dataclasses.replace(found, source=f"{module.__file__}:{function}")


# For each library: an adapter's name, its file:function in the library's folder, and what it is.
Table = dict[Library, list[tuple[str, str, str]]]


def _is_installed(module: str) -> bool:
    """Return whether the module exists, without importing its parents as `find_spec` would."""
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
