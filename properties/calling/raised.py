"""What an exception from a kernel's call means for the case."""

import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from attncheck.properties.calling.call import Malformed
from attncheck.properties.expectations import memory
from attncheck.properties.verdict.result import Result
from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import Unsupported

_MOST_CHARACTERS = 400


def result_of_raising(kernel: str, case: BaseCase, error: BaseException) -> Result:
    result = partial(Result, kernel=kernel, case=case)
    if isinstance(error, Unsupported):
        reason = " ".join(str(error).split())[:_MOST_CHARACTERS]
        return result(status="declined", message=reason or "the kernel raised Unsupported")
    if isinstance(error, Malformed):
        return result(status="fail", kind=error.kind, tensor=error.tensor, message=str(error))
    if memory.is_out_of_memory(error):
        message = f"the kernel ran out of memory: {headline(error)}"
        return result(status="oom", ran_out="kernel", message=message)
    return result(status="fail", kind="error", message=_describe(error))


def device_fault(device: torch.device) -> str | None:
    """Return the error that every call on a GPU gives after an illegal access, if there is one."""
    try:
        if device.type == "cuda":
            # A launch that failed in another library leaves its error for torch's next one.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def is_from_a_call(error: BaseException) -> bool:
    """Return whether a kernel's call raised it. Any other error is the harness's own fault."""
    frames = traceback.extract_tb(error.__traceback__)
    calls = {str(Path(__file__).parents[1] / each / "call.py") for each in ("calling", "operators")}
    return any(frame.filename in calls for frame in frames)


def headline(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:_MOST_CHARACTERS]}".removesuffix(": ")


def _describe(error: BaseException) -> str:
    """Return the exception, and the last line that it crossed outside torch and our checks."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))
    frames = traceback.extract_tb(error.__traceback__)
    outside = [f"{x.filename}:{x.lineno}" for x in frames if not x.filename.startswith(ours)]
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    lines = [headline(error), *(f"Caused by {headline(x)}" for x in causes[1:][-1:])]
    return "\n".join([*lines, *(f"Raised at {x}." for x in outside[-1:])])
