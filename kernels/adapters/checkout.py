"""Loading a library's kernel files from a folder, without the rest of its package."""

import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Triton's interpreter gets bf16 products wrong, and does not round to nearest in bf16 or FP8.
TRITON_DTYPES = ("fp16",) if INTERPRETED else ("bf16", "fp16")
TRITON_DEVICES = ("cpu", "cuda") if INTERPRETED else ("cuda",)


def named_folder(variable: str, file: str, *inside: str) -> Path | None:
    """Return the folder that holds `file`: the variable's own, or one of those `inside` it."""
    if not (given := os.environ.get(variable)):
        return None
    for folder in (Path(given).expanduser().resolve() / each for each in (".", *inside)):
        if (folder / file).is_file():
            return folder
    raise ImportError(f"{variable} is {given}, which does not hold {file}")


def bare_package(name: str, folder: Path) -> ModuleType:
    """Make the folder's files importable as a package, without running its `__init__.py`."""
    if loaded := sys.modules.get(name):
        if [*getattr(loaded, "__path__", ())] != [str(folder)]:
            raise ImportError(f"{name} is already imported, and not from {folder}")
        return loaded
    return stand_in(name, __path__=[str(folder)])


def stand_in(name: str, **attributes: object) -> ModuleType:
    """Put a module with these attributes in the place of one that a kernel's file imports."""
    spec = importlib.machinery.ModuleSpec(name, None, is_package="__path__" in attributes)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(attributes)
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)
    return module


def release_of(distribution: str, package: Path) -> str:
    """Return the version of a package's folder, if it is installed or an unpacked wheel."""
    found = importlib.metadata.distributions(name=distribution, path=[str(package.parent)])
    return next((each.version for each in found), "unknown")


def digest_of(*files: Path) -> str:
    """Return a digest of source files, by which a run tells one checkout from another."""
    text = b"".join(each.read_bytes().replace(b"\r\n", b"\n") for each in sorted(files))
    return hashlib.sha256(text).hexdigest()[:12]
