"""Reading numbers from a GPU without waiting for it each time.

Processes that share a GPU take turns on it, so each wait costs a round of all their turns.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def read_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host, and return what waits for it."""
    if tensor.is_cpu:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Tensor:
        arrival.synchronize()
        return copy

    return read
