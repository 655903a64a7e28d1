"""Fuzz attention kernels against a float64 reference.

The names here are the public interface. They load on first use, so that importing the package
does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attncheck import strategies
    from attncheck.api import CheckFailed, as_tests, check, check_case
    from attncheck.compare import assert_attention_close
    from attncheck.kernels.contract import kernel
    from attncheck.reference.arithmetic import Arithmetic
    from attncheck.reference.case import Case
    from attncheck.reference.errors import InputError, Unsupported

__all__ = [
    "Arithmetic",
    "Case",
    "CheckFailed",
    "InputError",
    "Unsupported",
    "as_tests",
    "assert_attention_close",
    "check",
    "check_case",
    "kernel",
    "strategies",
]

_HOMES = {
    "Arithmetic": "reference.arithmetic",
    "Case": "reference.case",
    "CheckFailed": "api",
    "InputError": "reference.errors",
    "Unsupported": "reference.errors",
    "as_tests": "api",
    "assert_attention_close": "compare",
    "check": "api",
    "check_case": "api",
    "kernel": "kernels.contract",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "strategies":
            return importlib.import_module("attncheck.strategies")
        if name not in _HOMES:
            raise AttributeError(f"module 'attncheck' has no attribute {name!r}")
        return getattr(importlib.import_module(f"attncheck.{_HOMES[name]}"), name)
