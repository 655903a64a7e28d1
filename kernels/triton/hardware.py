"""What the kernels need to know about a device."""

import functools
from dataclasses import dataclass

import torch

from attncheck.kernels.architecture import architecture
from attncheck.reference.formats import FP8_FORMATS

# Triton has e4m3fn from sm89 on. Each AMD generation has one kind of e4m3, or none.
_FP8_FORMATS = {
    "cpu": FP8_FORMATS,
    "gfx942": ("e4m3fnuz",),
    "gfx950": ("e4m3fn", "e5m2"),
    "gfx1200": ("e4m3fn", "e5m2"),
    "gfx1201": ("e4m3fn", "e5m2"),
}


@dataclass(frozen=True)
class Hardware:
    architecture: str  # such as sm90 or gfx942; cpu for Triton's interpreter
    processors: int

    @property
    def fp8_formats(self) -> tuple[str, ...]:
        if self.architecture.startswith("sm") and int(self.architecture[2:]) >= 89:
            return ("e4m3fn", "e5m2")
        return _FP8_FORMATS.get(self.architecture, ())


@functools.cache
def of(device: torch.device) -> Hardware:
    if device.type == "cpu":
        return Hardware("cpu", 1)
    properties = torch.cuda.get_device_properties(device)
    return Hardware(architecture(device), properties.multi_processor_count)
