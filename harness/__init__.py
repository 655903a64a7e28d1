"""Fuzz attention kernels against a float64 reference.

The names here are the public interface. They load on first use, so that importing the package
does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `as` tells a type checker that a name is exported
    from attncheck import strategies as strategies
    from attncheck.api import CheckFailed as CheckFailed
    from attncheck.api import as_tests as as_tests
    from attncheck.api import check as check
    from attncheck.api import check_case as check_case
    from attncheck.compare import assert_attention_close as assert_attention_close
    from attncheck.kernels.contract import kernel as kernel
    from attncheck.kernels.merging import merge_kernel as merge_kernel
    from attncheck.reference.arithmetic import Arithmetic as Arithmetic
    from attncheck.reference.case import Case as Case
    from attncheck.reference.errors import InputError as InputError
    from attncheck.reference.errors import Unsupported as Unsupported
    from attncheck.reference.quantisation.record import Quantised as Quantised
    from attncheck.watching.own import watched as watched
    from attncheck.watching.watch import watch as watch

_HOMES = {
    "Arithmetic": "reference.arithmetic",
    "Case": "reference.case",
    "CheckFailed": "api",
    "InputError": "reference.errors",
    "Quantised": "reference.quantisation.record",
    "Unsupported": "reference.errors",
    "as_tests": "api",
    "assert_attention_close": "compare",
    "check": "api",
    "check_case": "api",
    "kernel": "kernels.contract",
    "merge_kernel": "kernels.merging",
    "watch": "watching.watch",
    "watched": "watching.own",
}

if not TYPE_CHECKING:
    __all__ = [*_HOMES, "strategies"]

    def __getattr__(name: str) -> Any:
        if name == "strategies":
            return importlib.import_module("attncheck.strategies")
        if name not in _HOMES:
            raise AttributeError(f"module 'attncheck' has no attribute {name!r}")
        return getattr(importlib.import_module(f"attncheck.{_HOMES[name]}"), name)
