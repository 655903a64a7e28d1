"""What `attncheck list` prints."""

import textwrap

import torch

from attncheck.kernels import registry
from attncheck.kernels.adapters.library import NOT_YET_RUN
from attncheck.kernels.architecture import architecture
from attncheck.kernels.libraries import ADAPTERS
from attncheck.properties.selection import GROUPS, PROPERTIES
from attncheck.reference.errors import InputError, Unavailable
from attncheck.reference.wording import table
from attncheck.suites import suite
from attncheck.suites.workers import devices


def listing(given_device: str | None) -> str:
    device = devices.resolve(given_device)
    sections: dict[str, list[tuple[str, ...]]] = {
        f"Kernels on {device}": [
            (name, description, _availability(name, device))
            for name, (description, _) in registry.registered().items()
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
    """Say if the kernel can run. A library is only looked for, as importing all takes a minute."""
    adapter = ADAPTERS.get(name)
    try:
        if adapter:
            adapter.library.require(device)
        else:
            registry.require_device(registry.resolve(name, device), device)
        state = "default" if name in registry.defaults(device) else "available"
    except (Unavailable, InputError) as error:
        state = f"unavailable: {str(error).removeprefix(f'{name} ')}"
    return state + f" ({NOT_YET_RUN})" * bool(adapter and not adapter.library.has_run)
