"""What `attncheck list` prints."""

import textwrap

import torch

from attncheck.kernels import registry
from attncheck.kernels.architecture import architecture
from attncheck.properties.scope import GROUPS, PROPERTIES
from attncheck.reference.errors import Unavailable
from attncheck.reference.wording import table
from attncheck.suites import devices, suite


def listing(given_device: str | None) -> str:
    device = devices.resolve(given_device)
    sections: dict[str, list[tuple[str, ...]]] = {
        f"Kernels on {device}": [
            (name, description, _availability(name, device))
            for name, (description, _) in registry.REGISTERED.items()
        ],
        "Suites": [(name, suite.load(name).description) for name in suite.shipped()],
        "Properties": [
            (name, next((x for x, each in GROUPS.items() if name in each and x != "all"), ""), text)
            for name, text in PROPERTIES.items()
        ],
        "Devices": [
            (str(each), devices.name(each), architecture(each)) for each in devices.available()
        ],
    }
    parts = (f"{title}\n{textwrap.indent(table(rows), '  ')}" for title, rows in sections.items())
    return "\n\n".join(parts)


def _availability(name: str, device: torch.device) -> str:
    try:
        registry.require_device(registry.resolve(name, device), device)
    except Unavailable as error:
        return f"unavailable: {error}"
    return "default" if name in registry.defaults(device) else "available"
