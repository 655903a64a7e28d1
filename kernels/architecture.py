"""The name of a device's architecture."""

import torch


def architecture(device: torch.device) -> str:
    """Return the device's architecture as a name such as `sm90`, `gfx942` or `cpu-avx2`."""
    if device.type == "cpu":
        return f"cpu-{torch.backends.cpu.get_cpu_capability().lower().replace(' ', '-')}"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm{properties.major}{properties.minor}"
