"""The devices of this machine, and what a run records about the one it used."""

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from attncheck.kernels.architecture import architecture
from attncheck.reference.errors import InputError, Unavailable, brief


def available() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [*(gpus if torch.cuda.is_available() else []), torch.device("cpu")]


def resolve(given: str | torch.device | None) -> torch.device:
    """Read `cpu`, `cuda` or `cuda:N`. None is the first GPU, else the CPU. ROCm's are `cuda`."""
    if given is None:
        return available()[0]
    match = re.fullmatch(r"(cpu)(?::0)?|cuda(?::(\d{1,2}))?", str(given).strip().lower())
    if not match:
        remedy = "write cpu, cuda, cuda:N or, for a run, all"
        raise InputError(f"unknown device {brief(given)}; {remedy}")
    device = torch.device("cpu") if match[1] else torch.device("cuda", int(match[2] or 0))
    if device not in available():
        here = ", ".join(map(str, available()))
        raise Unavailable(f"there is no device {device}; torch {torch.__version__} sees {here}")
    return device


def resolve_all(given: str | torch.device | None) -> list[list[torch.device]]:
    """Return the devices by architecture. `all` is every GPU, else the CPU. Commas make a list."""
    if str(given).strip().lower() == "all":
        chosen = [each for each in available() if each.type == "cuda"] or available()
    else:
        chosen = [*map(resolve, given.split(",") if isinstance(given, str) else [given])]
    groups: dict[str, list[torch.device]] = {}
    for device in dict.fromkeys(chosen):
        groups.setdefault(architecture(device), []).append(device)
    return list(groups.values())


def pinning(gpus: Sequence[torch.device], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under which a new process sees only these, as `cuda:0` and so on."""
    if not gpus:
        return {}
    # ROCm reads both, and prefers the first. Both count within ROCR_VISIBLE_DEVICES, which stays.
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")[0 if torch.version.hip else 1 :]
    listed = next((environment[each] for each in names if environment.get(each)), None)
    numbers = (listed.split(",")[x.index].strip() if listed else str(x.index) for x in gpus)
    return dict.fromkeys(names, ",".join(numbers))


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def versions(device: torch.device) -> dict[str, str]:
    found: dict[str, Any] = {"python": platform.python_version(), "torch": torch.__version__}
    for names in (["attncheck"], ["hypothesis"], ["triton", "triton-rocm", "pytorch-triton-rocm"]):
        installed = (each for name in names for each in metadata.distributions(name=name))
        found[names[0]] = next((each.version for each in installed), None)
    if device.type == "cuda":
        found |= {"cuda": torch.version.cuda, "rocm": torch.version.hip}
        found["miopen" if torch.version.hip else "cudnn"] = torch.backends.cudnn.version()
        found["driver"] = _driver()
    return {package: str(version) for package, version in found.items() if version}


def _driver() -> str | None:
    file = "/sys/module/amdgpu/version" if torch.version.hip else "/proc/driver/nvidia/version"
    try:
        match = re.search(r"\d+\.\d+(\.\d+)*", Path(file).read_text())
    except OSError:
        return None
    return match[0] if match else None


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that makes it current. Kernels launch there, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
