"""How much memory checking a case takes, and how much there is."""

from pathlib import Path

import psutil
import torch

from attncheck.reference.attention.blocks import BLOCK_SCORES, MIN_BLOCK_ROWS
from attncheck.reference.attention.heads import heads_at_once
from attncheck.reference.case import Case
from attncheck.reference.features import FEATURES

# Cases under this size are not worth a look at the free memory.
_SMALL = 2**28


def needed_bytes(case: Case, device: torch.device) -> int:
    """Estimate the harness's peak. The factors count the float64 tensors alive at once."""
    backward, scores = case.has_gradients, case.scores
    dims, heads_kv = case.head_dim + case.value_dim, case.batch * heads_at_once(case)
    heads = heads_kv * case.group
    block = max(BLOCK_SCORES[device.type], MIN_BLOCK_ROWS * heads * case.max_k)
    elements = min(block, scores) * (45 if backward else 25)
    elements += heads * case.max_q * dims * 8
    elements += heads_kv * case.max_k * dims * (18 if backward else 5)
    elements += heads * case.max_k * dims * 4 * backward
    waiting = case.batch * case.heads_kv - heads_kv  # these hold only inputs and results
    elements += waiting * (case.group * case.max_q + case.max_k) * dims * (6 if backward else 4)
    elements += sum(feature.elements(case) for feature in FEATURES if feature.is_on(case))
    return 8 * elements


def shortage(case: Case, device: torch.device) -> str | None:
    """Return why the case does not fit, or None if it does."""
    return lack_of(needed_bytes(case, device), device)


def lack_of(needed: int, device: torch.device) -> str | None:
    if needed < _SMALL or (device.type == "cuda" and needed <= torch.cuda.mem_get_info(device)[0]):
        return None
    if needed <= (free := free_bytes(device)):
        return None
    return (
        f"the case is too large for memory: the harness needs about {needed / 2**30:,.1f} GiB, "
        f"and {device} has {free / 2**30:,.1f} GiB free"
    )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:  # a container's limit, which psutil does not see
            free = min(free, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):
            continue
    return free


def is_out_of_memory(error: BaseException) -> bool:
    kinds = MemoryError | torch.cuda.OutOfMemoryError
    phrases = ("can't allocate memory", "not enough memory", "error: out of memory")
    return isinstance(error, kinds) or any(phrase in str(error) for phrase in phrases)
