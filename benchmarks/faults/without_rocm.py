"""What the scripts for AMD's Triton kernels need where there is no AMD GPU.

The kernels then run on an NVIDIA GPU, or with TRITON_INTERPRET=1, with the tiles for gfx950.
"""

import builtins
import contextlib
import functools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKEND = "the interpreter" if INTERPRETED else "ROCm" if torch.version.hip else "NVIDIA's back end"
WHERE = f"Triton {triton.__version__} with {BACKEND}"
os.environ["TRITON_F32_DEFAULT"] = "ieee"


def package(name, folder):
    """Makes a folder importable without its __init__.py."""
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [str(folder)]


@contextlib.contextmanager
def importing():
    """Answers a library's questions about the GPU while it is imported."""
    target = SimpleNamespace(backend="hip", arch="gfx950")
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: target))
    card = SimpleNamespace(gcnArchName="gfx950", multi_processor_count=4)
    with contextlib.ExitStack() as stack:
        if BACKEND != "ROCm":
            stack.enter_context(mock.patch("triton.runtime.driver", driver))
            stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=card))
            stack.enter_context(mock.patch("torch.cuda.is_available", return_value=True))
        yield


def _run(jitted, *arguments, run=triton.JITFunction.run, **options):
    for name in {"waves_per_eu", "matrix_instr_nonkdim", "kpack"} - {*jitted.arg_names}:
        options.pop(name, None)
    return run(jitted, *arguments, **options)


# Triton 3.6 takes these two, and Triton 3.9 does not.
def _autotune(configs, key, autotune=triton.autotune, **options):
    return lambda x: autotune(configs, [y for y in key if y in x.arg_names], **options)(x)


@functools.wraps(tl.tensor.__getitem__)
def _index(tensor, slices, _semantic=None, index=tl.tensor.__getitem__):
    tensor = tensor if len(tensor.shape) else _semantic.expand_dims(tensor, 0)
    return index(tensor, slices, _semantic=_semantic)


triton.autotune, tl.tensor.__getitem__ = _autotune, _index
if INTERPRETED:
    from triton.runtime import interpreter

    def _argument(x, convert=interpreter._implicit_cvt):
        return interpreter.interpreter_semantic.to_tensor(x) if type(x) is float else convert(x)

    interpreter._implicit_cvt = _argument
    libdevice.isnan = lambda x: x != x
    numpy.seterr(all="ignore")
    # Each interpreted function gets the names of this module that its own lacks.
    interpreter.range = lambda *bounds, **_: builtins.range(*bounds)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=4)
elif BACKEND != "ROCm":
    triton.JITFunction.run = _run


def written_past(call):
    """Makes the call with a band after each tensor that it allocates, and checks the bands."""
    bands = []

    def banded(real, *arguments, **options):
        plain = real(*arguments, **options)
        if not (plain.is_floating_point() and plain.is_contiguous() and plain.numel()):
            return plain
        memory = plain.new_full((plain.numel() + 4096,), 7)
        bands.append(memory[plain.numel() :])
        return memory[: plain.numel()].view_as(plain).copy_(plain)

    names = "empty", "empty_like", "zeros", "zeros_like"
    patches = {name: functools.partial(banded, getattr(torch, name)) for name in names}
    with mock.patch.multiple(torch, **patches):
        call()
    count = sum(int((each != 7).sum()) for each in bands)
    return f"it writes {count} elements past a tensor" if count else None
