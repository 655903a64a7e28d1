"""Taking a kernel to another process, by its address or as a pickle."""

import contextlib
import sys
from collections.abc import Sequence

import cloudpickle
import torch

from attncheck.kernels import registry
from attncheck.kernels.contract import Kernel
from attncheck.reference.errors import InputError

Form = str | bytes


def forms_of(kernel: Kernel) -> list[Form]:
    """Return the forms to try. A second serves a module that cannot be imported, as a test's."""
    home = sys.modules.get(getattr(kernel.function, "__module__", ""))
    is_in_a_script = home is sys.modules["__main__"]  # which would run again if it were imported
    if kernel.address and not is_in_a_script:
        module, _, name = kernel.address.rpartition(":")
        file = getattr(sys.modules.get(module), "__file__", None)
        return [kernel.address, *([f"{file}:{name}"] if file else [])]
    try:
        forms: list[Form] = [cloudpickle.dumps(kernel)]
    except Exception as error:
        raise InputError(
            f"{kernel.name} cannot be sent to a worker ({error}); define it at the top level of a "
            "module, or run it in this process"
        ) from None
    if home and not is_in_a_script:
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
            forms.append(cloudpickle.dumps(kernel))
    return forms


def load(forms: Sequence[Form], device: torch.device) -> Kernel:
    """Load the kernel from the first form that serves. If none does, raise the first error."""
    first, *others = forms
    try:
        given = first if isinstance(first, str) else cloudpickle.loads(first)
        return registry.resolve(given, device)
    except (InputError, ImportError):
        if others:
            with contextlib.suppress(InputError, ImportError):
                return load(others, device)
        raise
