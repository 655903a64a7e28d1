"""A pin is the name of the trial that holds one Triton kernel to one configuration.

It reads `autotune:forward:BLOCK=64:num_warps=4`, so it means the same in any process and on any
card, and it says all that is known of a worker that died in the trial.
"""

import re
import zlib
from collections.abc import Iterable

from attncheck.reference.errors import InputError, brief
from attncheck.reference.wording import count

PROPERTY = "autotune"
NUMBER = ":same.settings="  # it tells apart configurations that differ only in their `pre_hook`


# A reproducer holds a copy of this function, so it uses nothing else of ours.
def pin_of(kernel: str, settings: dict[str, object]) -> str:
    """Return the name of a kernel's configuration."""
    parts = [kernel]
    for name, value in settings.items():
        if (name, str(value)) != ("num_ctas", "1"):
            text = re.sub(r" at 0x\w+", "", str(getattr(value, "__name__", value)))
            parts.append(f"{name}={text}")
    whole = ":".join(re.sub(r"[^\w.=+-]+", "_", each) for each in parts).encode()
    if len(whole) > 400:  # a worker has only so much room for it
        whole = whole[:380] + b"...%08x" % zlib.crc32(whole)
    return "autotune:" + whole.decode(errors="ignore")


def is_pin(trial: str | None) -> bool:
    return trial is not None and trial.startswith(f"{PROPERTY}:")


def require_form(pin: str) -> None:
    if not re.fullmatch(r"autotune:[\w.]+(:[\w.=+-]+)+", pin) or len(pin.encode()) > 450:
        wanted = "autotune:KERNEL:NAME=VALUE:..., as a failure's replay command gives it"
        raise InputError(f"expected {wanted}, got {brief(pin)}")


def kernel_of(pin: str) -> str:
    return pin.split(":")[1]


def settings_of(pin: str) -> list[str]:
    return pin.split(":")[2:]


def described(pin: str) -> str:
    return f"the Triton kernel {kernel_of(pin)} in the configuration {', '.join(settings_of(pin))}"


def by_kernel(trials: Iterable[str]) -> dict[str, list[str]]:
    """Return the pins among the trials, each once, for each Triton kernel."""
    found: dict[str, list[str]] = {}
    for pin in filter(is_pin, dict.fromkeys(trials)):
        found.setdefault(kernel_of(pin), []).append(pin)
    return found


def summary(trials: Iterable[str]) -> str:
    """Say how many configurations these trials pinned, or nothing if they pinned none."""
    kernels = sorted(by_kernel(trials).items())
    return ", ".join(f"{count(len(pins), 'configuration')} of {name}" for name, pins in kernels)
